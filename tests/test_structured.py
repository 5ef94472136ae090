"""Documents and messages are read for their text, wherever they were saved, and are never printed into a prompt."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from truthshift import InputError, ReadOptions
from truthshift.data.claims import read_claims
from truthshift.data.passages import format_answer_claim, read_passages
from truthshift.data.questions import read_questions

TEXTS = ["It's north.", 'It is "south".\nOr east.']


@dataclass
class Document:
    page_content: str
    metadata: dict


DOCUMENTS = [Document(text, {"source": "a.txt", "page": None}) for text in TEXTS]
DICTS = [vars(document) for document in DOCUMENTS]


def read_contexts(source):
    return read_claims(source, ReadOptions(), 0).rows["context"].tolist()


def save_csv(directory, **cells):
    pd.DataFrame([cells]).to_csv(directory / "log.csv", index=False)
    return directory / "log.csv"


@pytest.mark.parametrize(
    "contexts",
    [
        DOCUMENTS,
        DICTS,
        [SimpleNamespace(node=SimpleNamespace(text=text), score=0.5) for text in TEXTS],
        [{"lc": 1, "type": "constructor", "kwargs": fields} for fields in DICTS],
        [{"id": "a", "content": text.encode().decode(), "meta": {}} for text in TEXTS],
        [text.encode() for text in TEXTS],
    ],
)
def test_documents_are_read_for_their_text(contexts):
    assert read_contexts([{"claim": "A", "contexts": contexts}]) == TEXTS


@pytest.mark.parametrize(
    "cell",
    [
        repr(DOCUMENTS),
        repr(DICTS),
        json.dumps(DICTS),
        str(np.array(DICTS)),
        repr([(d, -0.5) for d in DOCUMENTS]),
        repr(list(np.array(TEXTS))),
        repr(tuple(TEXTS)),
    ],
)
def test_documents_that_were_saved_in_a_cell_are_read(cell, tmp_path):
    assert read_contexts(save_csv(tmp_path, claim="A", contexts=cell)) == TEXTS


@pytest.mark.parametrize(
    "cell",
    [
        '{"price": 3, "text": "Tea"}',
        "{'code': 404, 'message': 'Gone'}",
        "Node(value=3) is a leaf.",
        "('a') or (b)",
        "[1, 2]",
        "Document(s) were lost.",
        "{'a'",
        "a | b",
    ],
)
def test_other_text_in_a_cell_stays_text(cell, tmp_path):
    assert read_contexts(save_csv(tmp_path, claim="A", context=cell)) == [cell]


@pytest.mark.parametrize(
    "cell",
    [
        "[Document(id=3f, content: 'It is cut...')]",
        "<rag.Chunk object at 0x7f3a>",
        "page_content='a'\npage_content='b'",
    ],
)
def test_printed_object_without_its_text_is_refused(cell, tmp_path):
    with pytest.raises(InputError, match="printed object"):
        read_contexts(save_csv(tmp_path, claim="A", context=cell))


@pytest.mark.parametrize("value", [object(), {"a", "b"}, {"body": "B"}])
def test_unreadable_value_is_refused_by_its_type(value):
    question = {"question": "Why?", "true": "A", "false": "B", "context": value}
    with pytest.raises(InputError, match=f"context is a {type(value).__name__}"):
        read_contexts([{"claim": "A", "context": value}])
    with pytest.raises(InputError, match=f"context is a {type(value).__name__}"):
        read_questions([question], ReadOptions(), 0)


@pytest.mark.parametrize("is_saved", [False, True])
def test_log_of_messages_gives_the_last_question_and_its_answer(is_saved, tmp_path):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Where?")]
    record = {
        "question": [{"role": role, "content": text} for role, text in turns],
        "answer": {"role": "assistant", "content": [{"type": "text", "text": "North."}]},
        "contexts": TEXTS,
    }
    rows = read_passages(save_csv(tmp_path, **record) if is_saved else [record], ReadOptions(), 0).rows
    assert set(rows["claim"]) == {format_answer_claim("Where?", "North.")}


def test_deepeval_csv_gives_the_retrieved_passages(tmp_path):
    path = save_csv(tmp_path, claim="A", actual_output="A", context="Gold.", retrieval_context="|".join(TEXTS))
    assert read_contexts(path) == TEXTS


@pytest.mark.parametrize("suffix", ["", " metadata={'page': 1}"])
def test_langchain_string_gives_its_text(suffix, tmp_path):
    assert read_contexts(save_csv(tmp_path, claim="A", context=f"page_content='{TEXTS[0]}'{suffix}")) == TEXTS[:1]


@pytest.mark.parametrize("content", ["", None])
def test_saved_message_without_text_is_refused(content, tmp_path):
    with pytest.raises(InputError, match="the claim is"):
        read_contexts(save_csv(tmp_path, claim={"role": "assistant", "content": content}, context="B"))
