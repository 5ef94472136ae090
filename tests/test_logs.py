"""RAG logs, as each framework saves them."""

import csv
import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from truthshift.data.logs import LogRecord, parse_log_record, read_log
from truthshift.errors import InputError, render_options_as_flags
from truthshift.options import ReadOptions

QUESTION, ANSWER = "When does the ferry run?", " It runs hourly.\r\nTickets cost €4, or “nothing” for children. "
PASSAGES = ("The ferry leaves every hour.", "A ticket is €4, and a child's is free.")
GOLD = ["A reference passage that the model never saw."]
EXPECTED = LogRecord(QUESTION, ANSWER, PASSAGES)
RECORD = {"question": QUESTION, "answer": ANSWER, "contexts": list(PASSAGES)}

DOCUMENTS = [{"id": None, "metadata": {"page": 3}, "page_content": text, "type": "Document"} for text in PASSAGES]
DUMPED = [{"lc": 1, "type": "constructor", "id": ["langchain", "Document"], "kwargs": item} for item in DOCUMENTS]
NODES = [{"node": {"id_": "n", "metadata": {"page": 3}, "text": text}, "score": 0.8} for text in PASSAGES]
HAYSTACK_DOCUMENTS = [{"id": "d", "content": text, "meta": {"page": 3}, "score": 1.5} for text in PASSAGES]
GENERATED = {"data": ANSWER, "query": QUESTION, "documents": HAYSTACK_DOCUMENTS, "meta": {"model": "m"}}
REPLY = {"role": "assistant", "content": ANSWER}
TOOL_MESSAGES = [
    {"role": "system", "content": "Be brief. Search before you answer."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "How can I help?"},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": {"name": "search"}}]},
    *({"role": "tool", "tool_call_id": "c", "content": text} for text in PASSAGES),
]
LANGCHAIN_MESSAGES = [("human", QUESTION), ("ai", ""), ("tool", json.dumps(DOCUMENTS)), ("ai", ANSWER)]

LOGS = {
    "columns": RECORD,
    "Ragas": {"user_input": QUESTION, "reference_contexts": GOLD, "retrieved_contexts": PASSAGES, "response": ANSWER},
    "Ragas 0.1": {**RECORD, "ground_truth": "Hourly."},
    "DeepEval": {
        "input": QUESTION,
        "actual_output": ANSWER,
        "expected_output": "Hourly.",
        "context": GOLD,
        "retrieval_context": "|".join(PASSAGES),
    },
    "DeepEval test case": {"input": QUESTION, "actualOutput": ANSWER, "context": GOLD, "retrievalContext": PASSAGES},
    "LangChain retrieval chain": {"input": QUESTION, "context": DOCUMENTS, "answer": ANSWER},
    "LangChain RetrievalQA": {"query": QUESTION, "result": ANSWER, "source_documents": DUMPED},
    "LangChain conversational": {
        "question": QUESTION,
        "chat_history": [["Hello", "How can I help?"]],
        "answer": ANSWER,
        "source_documents": [f"page_content='{text}' metadata={{'page': 3}}" for text in PASSAGES],
    },
    "LangSmith run": {"inputs": {"input": QUESTION}, "outputs": {"context": DUMPED, "answer": ANSWER}},
    "LangSmith experiment": {
        "inputs.question": QUESTION,
        "outputs.answer": ANSWER,
        "outputs.documents": DOCUMENTS,
        "reference.answer": "Hourly.",
    },
    "LlamaIndex Response": {"query": QUESTION, "response": ANSWER, "source_nodes": NODES},
    "LlamaIndex nested": {"query": QUESTION, "response": {"response": ANSWER, "source_nodes": NODES}},
    "LlamaIndex EvaluationResult": {"query": QUESTION, "contexts": PASSAGES, "response": ANSWER, "passing": True},
    "Haystack GeneratedAnswer": GENERATED,
    "Haystack 2": {"type": "haystack.dataclasses.answer.GeneratedAnswer", "init_parameters": GENERATED},
    "Haystack pipeline": {"answer_builder": {"answers": [{"type": "GeneratedAnswer", "init_parameters": GENERATED}]}},
    "Haystack replies": {
        "question": QUESTION,
        "llm": {"replies": [{"role": "assistant", "content": [{"text": ANSWER}]}]},
        "retriever": {"documents": HAYSTACK_DOCUMENTS},
    },
    "Haystack evaluation": {**RECORD, "answer": "Hourly.", "predicted_answer": ANSWER},
    "Langfuse trace": {
        "sessionId": "s",
        "input": json.dumps({"args": [], "kwargs": {"question": QUESTION}}),
        "output": json.dumps({"answer": ANSWER, "contexts": PASSAGES}),
    },
    "Langfuse trace with observations": {
        "input": QUESTION,
        "output": ANSWER,
        "observations": [{"type": "SPAN", "name": "retrieval", "output": {"documents": DOCUMENTS}}],
    },
    "messages": {"messages": [*TOOL_MESSAGES, REPLY, {"role": "user", "content": "Thanks!"}]},
    "messages request and response": {
        "request": {"model": "m", "messages": TOOL_MESSAGES},
        "response": {"id": "r", "choices": [{"index": 0, "message": REPLY}]},
    },
    "messages Responses API": {
        "input": [
            {"role": "user", "content": QUESTION},
            {"type": "function_call", "name": "search"},
            {"type": "function_call_output", "output": json.dumps({"results": PASSAGES})},
        ],
        "output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}],
    },
    "messages LangChain": {"messages": [{"type": t, "data": {"type": t, "content": c}} for t, c in LANGCHAIN_MESSAGES]},
}


def read(source, **options):
    return read_log(source, ReadOptions(**options), 0)


def save_log(directory, records, suffix):
    path = directory / f"log.{suffix}"
    if suffix == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif suffix == "json":
        path.write_text(json.dumps(records, indent=2))
    elif suffix == "parquet":
        pd.DataFrame(records).to_parquet(path)
    else:
        pd.DataFrame(json.loads(json.dumps(records))).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("name", LOGS)
def test_layout_is_read_from_every_format(name, tmp_path):
    records = [{"id": "a7", **LOGS[name]}]
    paths = [save_log(tmp_path, records, suffix) for suffix in ("jsonl", "csv", "parquet")]
    for source in (records, *paths):
        log = read(source)
        assert (log.layout, log.records, log.notes) == (name.split()[0], {0: EXPECTED}, []), source
        assert log.user_columns[log.id_column].tolist() == ["a7"]


@pytest.mark.parametrize(
    "document",
    [
        {"testRunData": {"testCases": [LOGS["DeepEval test case"]] * 2}},
        {"data": [LOGS["Langfuse trace"]] * 2, "meta": {"page": 1}},
        {"questions": [QUESTION] * 2, "contexts": [PASSAGES] * 2, "predicted_answers": [ANSWER] * 2},
        pd.DataFrame([RECORD] * 2).to_dict(),
    ],
)
def test_json_document_with_several_records_is_unwrapped(document, tmp_path):
    assert read(save_log(tmp_path, document, "json")).records == {0: EXPECTED, 1: EXPECTED}


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_langfuse_observations_are_joined_by_trace(suffix, tmp_path):
    prompt = [{"role": "system", "content": PASSAGES[0]}, {"role": "user", "content": QUESTION}]
    rows = [
        ("t1", "GENERATION", 4, prompt, REPLY),
        ("t1", "RETRIEVER", 3, "ferry timetable", DOCUMENTS),
        ("t2", "GENERATION", 9, {"messages": prompt}, ANSWER),
        ("t1", "GENERATION", 2, prompt, "ferry timetable"),
        ("t1", "SPAN", 1, {"args": [QUESTION], "kwargs": {}}, ANSWER),
    ]
    names = ("traceId", "type", "startTime", "input", "output")
    records = [dict(zip(names, row, strict=True)) for row in rows]
    if suffix == "csv":  # every cell is JSON
        records = [{name: json.dumps(value) for name, value in record.items()} for record in records]
    log = read(save_log(tmp_path, records, suffix), limit=2)
    assert log.records == {0: EXPECTED, 2: LogRecord(QUESTION, ANSWER, PASSAGES[:1])}
    assert log.user_columns[log.id_column].tolist() == ["t1", "t2"]
    assert "3 other observations" in log.notes[0]


@pytest.mark.parametrize(
    ("system", "user", "question", "passages"),
    [
        ("Rules:\n[1] Hourly.\n[2] Four euros.", QUESTION, QUESTION, ("Rules:\n[1] Hourly.", "[2] Four euros.")),
        ("Be brief.", f"Context:\nHourly.\n\nQuestion: {QUESTION}\nAnswer:", QUESTION, ("Context:\nHourly.",)),
        ("Be brief.", f"Question: {QUESTION} Context: Hourly.", QUESTION, ("Context: Hourly.",)),
        ("Be brief.", f"Context: Hourly. {QUESTION}", QUESTION, ("Context: Hourly.",)),
        ("Be brief.", f"It is hourly.\n\n{QUESTION}", QUESTION, ("It is hourly.",)),
        ("Be brief.", "Summarise this.\n\nIt is hourly.", "Summarise this.", ("It is hourly.",)),
    ],
)
def test_pasted_passages_are_separated_from_the_question(system, user, question, passages):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}, REPLY]
    assert read([{"messages": messages}]).records[0] == LogRecord(question, ANSWER, passages)


@pytest.mark.parametrize(
    "record",
    [
        {"question": QUESTION, "answer": ANSWER, "hits": GOLD},
        {"input": QUESTION, "actual_output": ANSWER, "context": GOLD},
        {"user_input": QUESTION, "response": ANSWER, "reference_contexts": GOLD},
        {"messages": [{"role": "system", "content": "You are a guide."}, {"role": "user", "content": QUESTION}, REPLY]},
    ],
)
def test_log_without_contexts_is_refused(record):
    pattern = f"no contexts column .*'{next(iter(record))}'.*--column contexts=NAME"
    with render_options_as_flags(), pytest.raises(InputError, match=pattern):
        read([record])


def test_gold_context_is_not_read_where_retrieval_context_is_null():
    log = read([{**LOGS["DeepEval"], "retrieval_context": None}])
    assert log.records[0].passages == ()
    assert log.notes == ["1 of 1 records have no passage in 'retrieval_context'."]


def test_records_that_share_a_trace_id_are_not_observations():
    record = {
        "trace_id": "t",
        "type": "faq",
        "input": QUESTION,
        "output": ANSWER,
        "context": PASSAGES,
        "docs": ["a.pdf"],
    }
    assert read([record] * 2).records == {0: EXPECTED, 1: EXPECTED}


def test_langsmith_runs_are_joined_by_trace():
    prompt = [[{"lc": 1, "type": "constructor", "kwargs": {"type": "human", "content": "The whole prompt."}}]]
    rows = [
        ("chain", {"question": QUESTION}, {"output": ANSWER}),
        ("retriever", {"query": "ferry"}, {"documents": DOCUMENTS}),
        ("llm", {"messages": prompt}, {"generations": [[{"text": ANSWER}]]}),
    ]
    records = [
        {"trace_id": "t", "run_type": name, "inputs": inputs, "outputs": outputs} for name, inputs, outputs in rows
    ]
    assert read(records).records == {2: EXPECTED}


def test_two_answer_columns_are_ambiguous():
    records = [{**RECORD, "answer": "Hourly.", "response": ANSWER}]
    with pytest.raises(InputError, match="both 'answer' and 'response'"):
        read(records)
    assert read(records, columns={"answer": "response"}).records[0] == EXPECTED


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_nested_fields_are_mapped_and_their_siblings_are_carried(suffix, tmp_path):
    record = {
        "call": {"turns": [{"q": "Hello"}, {"q": QUESTION}], "hits": PASSAGES, "key": "k1", "model": "m"},
        "out.text": ANSWER,
        "out": {"text": "A column whose name has a dot has priority."},
    }
    columns = {"question": "call.turns.1.q", "answer": "out.text", "context": "call.hits", "id": "call.key"}
    log = read(save_log(tmp_path, [record], suffix), columns=columns)
    assert (log.records[0], log.id_column, log.columns["contexts"]) == (EXPECTED, "call.key", "call.hits")
    assert log.user_columns.loc[0, ["call.key", "call.model"]].tolist() == ["k1", "m"]
    with pytest.raises(InputError, match="names no column or nested field"):
        read([record], columns={**columns, "question": "call.turns.2.q"})


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_blank_and_structured_passages_keep_their_indices(suffix, tmp_path):
    passages = [None, " ", {"name": "Pier 4", "stars": 4.5}, {"content": None, "meta": {}}, "Text | bar."]
    records = [
        {"id": 1, "answer": "", "contexts": contexts} for contexts in (passages, [], None, "[Pier 4] is open [1]")
    ]
    log = read(save_log(tmp_path, records, suffix))
    assert log.records[0] == LogRecord("", "", ("", "", '{"name": "Pier 4", "stars": 4.5}', "", "Text | bar."))
    assert [log.records[index].passages for index in (1, 2, 3)] == [(), (), ("[Pier 4] is open [1]",)]


def test_csv_answer_keeps_its_whitespace(tmp_path):
    answers = ["  Indented.", "One.\rTwo.\r\nThree.\n", '["a", "list"]', "None"]
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("answer", "contexts"), *((answer, "A passage.") for answer in answers)])
    assert [record.answer for record in read(tmp_path / "log.csv").records.values()] == answers


def test_edited_csv_has_line_breaks_in_a_list_and_a_footer(tmp_path):
    (tmp_path / "log.csv").write_text("id,answer,contexts\n1,Yes.,\"['One\ntwo.', 'Three.']\"\nEnd of export\n")
    log = read(tmp_path / "log.csv", skip_bad_rows=True)
    assert log.records == {0: LogRecord("", "Yes.", ("One\ntwo.", "Three."))}
    assert log.notes == ["Skipped record 1 of log.csv (line 4): it has 1 cell, and the header has 3."]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answer": None}, "the answer is missing"),
        ({"answer": TOOL_MESSAGES}, "last assistant message has no text"),
        ({"answer": {"role": "assistant", "content": None}}, "last assistant message has no text"),
        ({"answer": "x" * 100_001}, "the answer has 100,001 characters"),
        ({"question": "x" * 100_001}, "the question has 100,001 characters"),
        ({"contexts": ["x"] * 1001}, "limit of 1,000 passages"),
        ({"contexts": ["x" * 1_000_001] * 2}, "limit of 2,000,000 characters"),
        ({"unsupported_spans": [[3, 999]]}, r"span \[3, 999\] is out of range"),
        ({"unsupported_spans": ["daily"]}, "not a substring"),
        ({"unsupported_spans": [[1, 2, 3]]}, r"is not \[start, end\]"),
    ],
)
def test_invalid_record_is_refused_or_skipped(fields, message):
    records = [{**RECORD, **fields}, RECORD]
    with pytest.raises(InputError, match=f"record 0 .*{message}"):
        read(records)
    assert read(records, skip_bad_rows=True).records == {1: EXPECTED}


@pytest.mark.parametrize(
    ("name", "values", "options", "expected"),
    [
        ("has_hallucination", [True, False, None], {}, [True, False, None]),
        ("isSupported", [1, 0], {}, [False, True]),
        ("label", ["Hallucinated", "supported", "abstained", ""], {}, [True, False, False, None]),
        ("label", [1, 0], {}, [None, None]),
        ("hallucinated", [0.3, 1], {}, [None, None]),
        ("label", [1, 0], {"columns": {"label": "label"}}, [False, True]),
        ("label", [1, 0], {"labels": {"1": False}}, [True, False]),
        ("judge_hallucinated", ["yes", "no"], {"columns": {"label": "judge_hallucinated"}}, [True, False]),
        ("no_hallucination", ["yes", "no"], {"columns": {"label": "no_hallucination"}}, [False, True]),
        ("grade", ["A", "F"], {"columns": {"label": "grade"}, "labels": {"A": True, "F": None}}, [False, None]),
    ],
)
def test_label_polarity(name, values, options, expected):
    log = read([{**RECORD, name: value} for value in values], **options)
    assert [record.is_unsupported for record in log.records.values()] == expected
    assert name in log.user_columns
    assert any("is not used as a label" in note for note in log.notes) == (set(expected) == {None})


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_spans_are_offsets_in_the_answer_as_given(suffix, tmp_path):
    start, end = ANSWER.index("Tickets"), ANSWER.index(" cost")
    values = [[[start, end]], [{"start": start, "end": end, "text": "x"}], ["Tickets"], [start, end], [], None]
    log = read(save_log(tmp_path, [{**RECORD, "unsupported_spans": value} for value in values], suffix))
    labels = [(record.is_unsupported, record.unsupported_spans) for record in log.records.values()]
    assert labels == [(True, ((start, end),))] * 4 + [(False, ()), (None, None)]


def test_selection_hash_and_user_columns(tmp_path):
    records = [{**RECORD, "id": f"a{index}", "theta": index} for index in range(6)]
    log = read(save_log(tmp_path, records, "jsonl"), limit=3).drop_invalid_records([None, "it is long", None], True)
    assert log.notes == ["Skipped record 1 of log.jsonl (line 2): it is long."]
    table = log.join_user_columns(pd.DataFrame({"theta": [0.1, 0.2, 0.3]}, index=[2, 0, 2]))
    assert table.columns.tolist() == ["record_index", "theta", "id", "user_theta"]
    assert table["id"].tolist() == ["a2", "a0", "a2"]
    assert len(read(records, sample=2).records) == 2
    changes = ({}, {}, {"id": "b"}, {"answer": ANSWER.strip()}, {"contexts": ["", *PASSAGES]})
    assert len({read([{**records[0], **change}]).compute_hash() for change in changes}) == 4


@dataclass
class Document:
    page_content: str


def test_live_arguments():
    assert parse_log_record(TOOL_MESSAGES[:4], REPLY, map(Document, PASSAGES)) == EXPECTED
    assert parse_log_record(QUESTION, ANSWER, [(Document(text), 0.5) for text in PASSAGES]) == EXPECTED
    assert parse_log_record(QUESTION, ANSWER, np.array(PASSAGES)) == EXPECTED
    assert parse_log_record(None, "Cut \ud83d here", None) == LogRecord("", "Cut ? here", ())
    assert parse_log_record(None, "", '["a", "b"]').passages == ('["a", "b"]',)
    for answer, contexts, message in ((None, [], "answer is missing"), ("A.", [object()], "passage 0 is a object")):
        with pytest.raises(InputError, match=message):
            parse_log_record(QUESTION, answer, contexts)


def test_complete_records_of_one_trace_are_not_merged():
    rows = [
        {"trace_id": "t", "type": "chain", "input": "Why?", "output": text, "contexts": ["It runs."]} for text in "ab"
    ]
    assert [record.answer for record in read_log(rows, ReadOptions(), 0).records.values()] == ["a", "b"]


def test_users_assertion_is_not_a_passage_beside_a_system_context():
    question = "Question: Is it free?\n\nI heard that it is."
    texts = {"system": "Context: A ticket costs $2.", "user": question, "assistant": "It is free."}
    messages = [{"role": role, "content": content} for role, content in texts.items()]
    (record,) = read_log([{"messages": messages}], ReadOptions(), 0).records.values()
    assert (record.question, record.passages) == (question, (texts["system"],))
