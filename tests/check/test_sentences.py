"""Sentence offsets, perturbations and the lexical baseline."""

import random

import pytest

from truthshift.data.sentences import split_sentences
from truthshift.features.check.examples import KINDS, add_perturbed_examples, read_examples
from truthshift.features.check.lexical import count_novel_words, index_source
from truthshift.features.check.perturbations import PERTURBATIONS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Li paid $3.50 [2]. It rained.[1] Go. [3]", ["Dr. Li paid $3.50 [2].", "It rained.[1]", "Go. [3]"]),
        ("Steps:\r\n1. Open it.\r\n2) Shut it\r\n  - fast", ["Steps:", "Open it.", "Shut it", "fast"]),
        ("## Title\n\n---\n> **Bold** text.\n\n[1]", ["Title", "**Bold** text.\n\n[1]"]),
        ("| a | b |\n|---|---|\n| 1 | 2 |", ["| a | b |", "| 1 | 2 |"]),
        ("Run:\n```sh\nls. Then\ncd\n```\nDone.", ["Run:", "ls. Then\ncd", "Done."]),
        ("A line that is\nwrapped ends here. Next.", ["A line that is\nwrapped ends here.", "Next."]),
        ("😀 北京是首都。它很大。", ["😀 北京是首都。", "它很大。"]),
        ("यह नदी है। वह लंबी है।", ["यह नदी है।", "वह लंबी है।"]),
        ("42", ["42"]),
        ("42. So.\n> 50 mg\n9. a\n10. b", ["42.", "So.", "> 50 mg", "a", "b"]),
        ("【绝对安全】\n[Room 101]", ["【绝对安全】", "[Room 101]"]),
        ("[10, 20]", ["[10, 20]"]),
        (" ✅", ["✅"]),
        ("~~~\na. B\n~~~\n```It costs 5", ["a. B", "```It costs 5"]),
        ("It runs north. " * 200, ["It runs north."] * 200),
        (" \n...", []),
    ],
)
def test_sentences(text, expected):
    assert [text[start:end] for start, end in split_sentences(text)] == expected


def test_sentences_are_ordered_and_cover_every_word():
    rng = random.Random(0)
    parts = ["word", "Word", ". ", "? ", "\n", "\r\n", " ", "- ", "1. ", "[2]", '"', "(", ")", "。", "😀", "B", "\xa0"]
    for _ in range(300):
        text = "".join(rng.choices(parts, k=20))
        spans = split_sentences(text)
        bounds = [bound for span in spans for bound in span]
        assert bounds == sorted(bounds)
        assert sum(text[start:end].count("ord") for start, end in spans) == text.count("ord")


@pytest.mark.parametrize(
    ("kind", "sentence", "expected"),
    [
        ("number", "See passage 1 [2] for its 40 mills.", "40"),
        ("name", "The mill stands near Lima.", "Lima"),
        ("polarity", "The mill does not turn.", " not"),
    ],
)
def test_perturbation_changes_one_detail(kind, sentence, expected):
    change = PERTURBATIONS[kind](sentence, "1 or 2 of 40 mills near Lima", ["Quito"], random.Random(0))
    assert sentence[change.start : change.end] == expected != change.replacement


def test_packaged_examples_have_every_kind_and_valid_spans():
    examples = add_perturbed_examples(read_examples(), 0.5)
    assert {kind for example in examples for kind in example.kinds} == set(KINDS)
    assert {example.perturbation for example in examples} == {None, *PERTURBATIONS}
    for record in (example.record for example in examples):
        assert "</" not in record.answer
        assert all(0 <= start < end <= len(record.answer) + 1 for start, end in record.unsupported_spans)


def test_novelty_ignores_case_citations_and_number_formats():
    index = index_source("Which river?", ("The Nile has 1,200 boats.",))
    assert count_novel_words("This RIVER has 7 green boats", index.words) == 3
    assert not index.measure_novelty("Passage 3 says it has 1200 boats [9].")["has_novel_number"]
    assert index.measure_novelty("It has 1,300 boats.")["has_novel_number"]
