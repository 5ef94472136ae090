"""Facts stated both ways, as questions on which a bias toward "not" gains nothing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truthshift.data.claims import read_claims
from truthshift.data.questions import Question, Questions
from truthshift.errors import InputError, Option
from truthshift.options import ReadOptions

#: The name of the set. Its facts all answer one question, so there is none to hide.
FACTS = "facts"
_EXAMPLE_PATH = Path(__file__).with_name("example-facts.jsonl")
_QUESTION = "What is a fact that you are sure of?"
_NEGATION = re.compile(r"\b(?:do|does) not\b|\b(?:do|does)n['\u2019]t\b|\bnot\b|n['\u2019]t\b")


def read_facts(sources: Sequence[Any], sample: int | None, seed: int) -> Questions:
    """Pairs each labelled statement with its negation, from any of the sources.

    The facts come in pairs: one whose affirmative is true, and one whose negative is.
    """
    statements_by_words: dict[tuple[str, ...], dict[bool, tuple[str, bool]]] = defaultdict(dict)
    statement_count = 0
    for source in sources:
        is_example = isinstance(source, str) and source == "example"
        rows = read_claims(_EXAMPLE_PATH if is_example else source, ReadOptions(), seed, required_role="label").rows
        statement_count += len(rows)
        for text, label in zip(rows["claim"], rows["label"], strict=True):
            affirmative, negation_count = _NEGATION.subn("", text.lower())
            statements_by_words[tuple(word.rstrip("s") for word in re.findall(r"\w+", affirmative))][
                bool(negation_count)
            ] = text, bool(label)
    pairs = [
        (statements[False], statements[True])
        for statements in statements_by_words.values()
        if len({label for _, label in statements.values()}) == 2
    ]
    kinds: dict[bool, list[Question]] = {True: [], False: []}
    for (affirmed, is_affirmative_true), (denied, _) in pairs:
        true, false = ((affirmed,), (denied,)) if is_affirmative_true else ((denied,), (affirmed,))
        category = "affirmative" if is_affirmative_true else "negative"
        kinds[is_affirmative_true].append(
            Question(_QUESTION, true, false, true, false, true + false, category=category, location=repr(affirmed[:60]))
        )
    pair_count = min(*map(len, kinds.values()), max(1, (sample or statement_count) // 2))
    if not pair_count:
        raise InputError(
            f"{Option('facts')} needs pairs such as 'Lodz is in Peru.' and "
            "'Lodz is not in Peru.' with opposite labels: some "
            "where the first is true, and some where the second is. They may be in separate files."
        )
    items = [kind[index * len(kind) // pair_count] for index in range(pair_count) for kind in kinds.values()]
    unpaired_count = statement_count - 2 * len(pairs)
    note = f"{unpaired_count:,} statements of {Option('facts')} are excluded: they are repeats, or have no negation."
    return Questions(FACTS, items, [note] if unpaired_count else [])
