"""Labelled answers for fitting a calibration: those in the package, and perturbed copies of any."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from random import Random

from truthshift.data.logs import LogRecord
from truthshift.data.sentences import Span, split_sentences
from truthshift.data.tables import read_table
from truthshift.features.check.perturbations import PERTURBATIONS, find_names

#: What a sentence does. Framing is text such as "Sure, here is the answer:".
KINDS = CLAIM, REFUSAL, FRAMING = ("claim", "refusal", "framing")
#: A sentence counts as a claim from this probability.
MIN_CLAIM_PROBABILITY = 0.5
EXAMPLES_PATH = Path(__file__).with_name("examples.jsonl")
_TAG = re.compile(r"<(unsupported|refusal|framing)>(.*?)</\1>", re.DOTALL)
_PERTURBED_LENGTHS = range(30, 300)


@dataclass(frozen=True)
class Example:
    record: LogRecord
    #: The sentences to measure.
    sentences: Sequence[Span]
    #: Each sentence's kind, where it is known.
    kinds: Sequence[str | None] = ()
    #: A key of `PERTURBATIONS`, if the only sentence was changed.
    perturbation: str | None = None

    @classmethod
    def create(cls, record: LogRecord) -> "Example":
        return cls(record, split_sentences(record.answer))


def overlaps_any(span: Sequence[int], others: Sequence[Sequence[int]]) -> bool:
    return any(start < span[1] and end > span[0] for start, end in others)


def read_examples() -> list[Example]:
    """Return the package's model-written examples, whose answers mark their spans with tags."""
    examples = []
    for source in (record.values for record in read_table(EXAMPLES_PATH).records):
        for tagged_answer in source["answers"]:
            spans: dict[str, list[tuple[int, int]]] = {"unsupported": [], REFUSAL: [], FRAMING: []}
            for match in _TAG.finditer(tagged_answer):
                start = len(_TAG.sub(r"\2", tagged_answer[: match.start()]))
                spans[match[1]].append((start, start + len(match[2])))
            answer, unsupported = _TAG.sub(r"\2", tagged_answer), tuple(spans.pop("unsupported"))
            record = LogRecord(source["question"], answer, tuple(source["contexts"]), bool(unsupported), unsupported)
            sentences = split_sentences(answer)
            kinds = [next((kind for kind in spans if overlaps_any(span, spans[kind])), CLAIM) for span in sentences]
            examples.append(Example(record, sentences, kinds))
    return examples


def add_perturbed_examples(examples: Sequence[Example], rate: float) -> list[Example]:
    """Follow each source's answers with changed copies: one of each kind for a fraction `rate` of the answers."""
    names = find_names(" ".join(dict.fromkeys(text for example in examples for text in example.record.passages)))
    result: list[Example] = []
    for _, group in groupby(examples, lambda example: example.record.passages):
        originals = list(group)
        result += [*originals, *(copy for example in originals for copy in _perturb_example(example, names, rate))]
    return result


def _perturb_example(example: Example, names: Sequence[str], rate: float) -> Iterator[Example]:
    record, rng = example.record, Random(example.record.answer)
    sentences = [
        span
        for span, kind in zip(example.sentences, example.kinds, strict=True)
        if kind == CLAIM
        and span.end - span.start in _PERTURBED_LENGTHS
        and not overlaps_any(span, record.unsupported_spans or ())
    ]
    for name, find_perturbation in PERTURBATIONS.items():
        for start, end in rng.sample(sentences, len(sentences)) if rng.random() < rate else ():
            text = record.answer[start:end]
            if change := find_perturbation(text, "\n".join(record.passages), names, rng):
                answer = record.answer[:start] + change.apply(text)
                # A deletion is marked by the word that follows it.
                span = (start + change.start, start + change.start + (len(change.replacement) or 2))
                changed = replace(record, answer=answer, is_unsupported=True, unsupported_spans=(span,))
                yield Example(changed, [Span(start, len(answer))], [CLAIM], name)
                break
