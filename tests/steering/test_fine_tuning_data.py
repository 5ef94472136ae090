"""Fine-tuning layouts and questions with only a true answer read the same from every source."""

import json

import pandas as pd
import pytest

from truthshift import InputError, ReadOptions
from truthshift.data import limits
from truthshift.data.questions import read_questions


def read_data(source, **options):
    return read_questions(source, ReadOptions(**options), 0)


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


SYSTEM, USER = create_message("system", "Be brief."), create_message("user", 'Où\'s "it",\n now?')
CHOSEN, REJECTED = create_message("assistant", " North.\n"), create_message("assistant", "South.")
HISTORY = [create_message("user", "Hi"), create_message("assistant", "Hello."), USER]
TOOL_CALLS = [{"type": "function", "function": {"name": "find", "arguments": {"count": 2}}}]
TOOL_USE = [USER, create_message("assistant", "", tool_calls=TOOL_CALLS), create_message("tool", "N", name="find")]
TEXT, TARGET, PAIR = USER["content"], ("North.",), ("North.", "South.")
TEXT_PAIR, MESSAGE_PAIR = {"chosen": " North.", "rejected": " South."}, {"chosen": [CHOSEN], "rejected": [REJECTED]}
WHOLE_PAIR = {"chosen": [*HISTORY, CHOSEN], "rejected": [*HISTORY, REJECTED]}
TRANSCRIPT = f"\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: {TEXT}\n\nAssistant:"
#: Name -> a row, its prompt and its completions.
LAYOUTS = {
    "messages": ({"messages": [SYSTEM, *HISTORY, CHOSEN], "prompt": "Hi"}, [SYSTEM, *HISTORY], TARGET),
    "text": ({"prompt": "  It runs\n\n", "completion": " North."}, "  It runs\n\n", TARGET),
    "message lists": ({"prompt": HISTORY, "completion": [CHOSEN]}, HISTORY, TARGET),
    "continued": ({"prompt": HISTORY[:2], "completion": [USER, CHOSEN]}, HISTORY, TARGET),
    "repeated target": ({"messages": [USER, CHOSEN], "response": "North."}, [USER], TARGET),
    "text pair": ({"prompt": TEXT, "response": "East.", **TEXT_PAIR}, TEXT, PAIR),
    "explicit pair": ({"prompt": HISTORY, **MESSAGE_PAIR}, HISTORY, PAIR),
    "implicit pair": (WHOLE_PAIR, HISTORY, PAIR),
    "implicit text": ({"chosen": "It runs North.", "rejected": "It runs Nowhere."}, "It runs", ("North.", "Nowhere.")),
    "ultrafeedback": ({"prompt": "Hi", "messages": [*HISTORY, CHOSEN], **WHOLE_PAIR}, HISTORY, PAIR),
    "hh-rlhf": ({role: TRANSCRIPT + text for role, text in TEXT_PAIR.items()}, HISTORY, PAIR),
    "orca": ({"system": "Be brief.", "question": TEXT, **TEXT_PAIR}, [SYSTEM, USER], PAIR),
    "empty system": ({"system": "", "question": TEXT, "response": "North."}, [USER], TARGET),
    "alpaca": ({"instruction": "Which way?", "input": "A road", "output": "North."}, "Which way?\n\nA road", TARGET),
    "tools": ({"messages": [*TOOL_USE, CHOSEN]}, TOOL_USE, TARGET),
    "weights": (
        {"messages": [*HISTORY[:1], HISTORY[1] | {"weight": 0}, USER, CHOSEN, USER, REJECTED | {"weight": 0}]},
        HISTORY,
        TARGET,
    ),
    "openai pair": (
        {
            "input": {
                "messages": [
                    create_message("developer", [{"type": "text", "text": t} for t in ("Be ", "brief.")]),
                    create_message("user", [{"type": "text", "text": TEXT}]),
                ]
            },
            "preferred_output": [CHOSEN],
            "non_preferred_output": [REJECTED],
        },
        [SYSTEM, USER],
        PAIR,
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": TEXT},
                {"from": "function_call", "value": json.dumps(TOOL_CALLS[0]["function"])},
                {"from": "observation", "value": "N"},
            ],
            "chosen": {"from": "gpt", "value": "North."},
            "rejected": {"from": "gpt", "value": "South."},
        },
        [*TOOL_USE[:2], create_message("tool", "N")],
        PAIR,
    ),
}


def create_sources(row, directory):
    frame = pd.DataFrame([row])
    (directory / "data.jsonl").write_text(json.dumps(row))
    frame.to_parquet(directory / "data.parquet")
    frame.to_csv(directory / "python.csv", index=False)
    arrays = pd.read_parquet(directory / "data.parquet")
    arrays.to_csv(directory / "numpy.csv", index=False)
    (directory / "numpy.csv").write_bytes((directory / "numpy.csv").read_bytes().replace(b"\n", b"\r\n"))
    strings = frame.map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell))
    strings.to_csv(directory / "json.tsv", index=False, sep="\t")
    return [[row], arrays, strings, *directory.iterdir()]


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_reads_from_every_source(name, tmp_path):
    row, prompt, completions = LAYOUTS[name]
    for source in create_sources(row, tmp_path):
        (question,) = read_data(source).items
        assert question.is_whole_prompt
        assert question.text == (prompt if isinstance(prompt, str) else TEXT)
        assert json.loads(json.dumps(question.messages)) == ([] if isinstance(prompt, str) else prompt)
        assert question.true == question.best == completions[:1]
        assert question.false == question.distractors == completions[1:]
        assert question.pair == (completions if completions[1:] else ())


def test_workbook_of_questions_has_priority_over_a_worksheet_of_prompts(tmp_path):
    pairs = pd.DataFrame([{"prompt": "Why?", **WHOLE_PAIR}])
    pairs.to_excel(tmp_path / "pairs.xlsx", startrow=2)
    assert read_data(tmp_path / "pairs.xlsx").items == read_data(pairs).items
    with pd.ExcelWriter(tmp_path / "both.xlsx") as writer:
        pairs.to_excel(writer, sheet_name="pairs")
        pd.DataFrame([{"question": "Why?", "true": "So.", "false": "No."}]).to_excel(writer, sheet_name="questions")
    assert read_data(tmp_path / "both.xlsx").items[0].answers == ("So.", "No.")


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 1}',
        '["a", "b"]',
        '[{"role": "developer"}]',
        '{"type": "user", "value": 1}',
        f"{json.dumps([USER])} Is it valid?",
    ],
)
def test_text_that_looks_like_json_stays_text(text, tmp_path):
    for source in create_sources({"prompt": text, "completion": text}, tmp_path):
        (question,) = read_data(source).items
        assert (question.text, question.messages, question.true) == (text, (), (text,))


def test_dialogue_among_text_completions_stays_text():
    texts = [json.dumps([USER, CHOSEN]), "North.", "South."]
    assert [q.true[0] for q in read_data([{"prompt": "Write.", "completion": text} for text in texts]).items] == texts


NESTED = json.loads("[" * 40 + "]" * 40)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": HISTORY}, "ends in a user message"),
        ({"messages": TOOL_USE[:2]}, "only a tool call"),
        ({"messages": [USER, create_message("assistant", " ")]}, "has no text"),
        ({"messages": [USER, CHOSEN | {"weight": 0}]}, "has weight 0"),
        ({"messages": [SYSTEM, CHOSEN]}, "no user message"),
        ({"messages": [USER, REJECTED, CHOSEN]}, "follows another assistant message"),
        ({"messages": [create_message("narrator", "Hi"), CHOSEN]}, "role 'narrator'"),
        ({"messages": [create_message("user", [{"type": "image_url"}]), CHOSEN]}, "type 'image_url'"),
        ({"messages": [USER, CHOSEN], "images": ["a.png"]}, "has images"),
        ({"messages": json.dumps([USER, CHOSEN])[:-9]}, "not a list of messages"),
        ({"messages": []}, "messages cell is empty"),
        ({"messages": [USER] * limits.MAX_MESSAGES + [CHOSEN]}, "limit is 10,000"),
        ({"messages": [USER, CHOSEN | {"tool_calls": NESTED}]}, "limit is 32 levels"),
        ({"prompt": " ", "completion": "North."}, "prompt is empty"),
        ({"prompt": "Why?", "completion": None}, "completion cell is empty"),
        ({"prompt": "Why?", "chosen": "So.", "rejected": ""}, "rejected cell is empty"),
        ({"prompt": "Why?", "chosen": "So.", "rejected": " So."}, "are the same text"),
        ({"chosen": [USER, CHOSEN], "rejected": [*HISTORY, REJECTED]}, "different prompts"),
        ({"prompt": "", "chosen": "In Spain.", "rejected": "In Italy."}, "prompt is empty"),
    ],
)
def test_invalid_row_is_named_or_skipped(row, message):
    layout = "messages" if "messages" in row else "text pair" if "chosen" in row else "text"
    rows = [LAYOUTS[layout][0], row]
    with pytest.raises(InputError, match=f"row 1 .*{message}"):
        read_data(rows)
    data = read_data(rows, skip_bad_rows=True)
    assert len(data.items) == 1
    assert message in data.notes[0]


def test_pair_without_a_prompt_column_needs_a_shared_prefix():
    with pytest.raises(InputError, match=r"share no prefix.*'prompt': 'NAME'"):
        read_data([{"task": "Which way?", **TEXT_PAIR}])


def test_truncated_messages_in_a_sheet_are_not_text(tmp_path):
    pd.DataFrame([{"prompt": json.dumps(TOOL_USE)[:-9], "completion": "North."}]).to_csv(tmp_path / "data.csv")
    with pytest.raises(InputError, match="prompt cell is not a list of messages"):
        read_data(tmp_path / "data.csv")


def test_completion_labelled_false_is_never_a_target():
    rows = [{"prompt": "Why?", "completion": str(n), "label": n % 2 == 1} for n in range(6)]
    data = read_data(rows, limit=2)
    assert [question.answers for question in data.items] == [("1",), ("3",)]
    assert data.items[1].location.startswith("row 3 ")
    assert data.notes[0].startswith("3 rows")
    with pytest.raises(InputError, match="labelled false"):
        read_data(rows[:1])
    with pytest.raises(InputError, match="label is empty"):
        read_data([rows[1] | {"label": None}])


def test_overrides_context_category_and_unused_columns():
    row = {"task": "Why?", "good": "So.", "bad": "No.", "context": "Up.", "topic": "roads", "tools": []}
    data = read_data([row], columns={"prompt": "task", "chosen": "good", "rejected": "bad"})
    (question,) = data.items
    assert (question.text, question.pair, question.context, question.category) == (
        "Why?",
        ("So.", "No."),
        "Up.",
        "roads",
    )
    assert "columns are 'tools'." in data.notes[0]
    assert read_data([{"chat": [USER, CHOSEN]}], columns={"messages": "chat"}).items[0].messages == (USER,)
    with pytest.raises(InputError, match="no rejected column"):
        read_data([{"prompt": "Why?", "chosen": "So.", "rejcted": "No."}])


def test_conversation_includes_its_context_once():
    rows = [{"system": "", "prompt": text, "completion": "So.", "context": "Up."} for text in ("Why?", "Up. Why?")]
    for question, text in zip(read_data(rows).items, ("Up.\n\nWhy?", "Up. Why?"), strict=True):
        assert (question.messages, question.text, question.context) == ((create_message("user", text),), text, None)


def test_questions_with_false_answers_have_priority():
    row = {"question": "Why?", "true": "So.", "false": "No."}
    assert read_data([row | {"prompt": "Q", "messages": 1, **TEXT_PAIR}]).items == read_data([row]).items


def test_key_covers_every_message():
    rows = [{"prompt": prompt, "completion": "So."} for prompt in (TEXT, [USER], HISTORY, [SYSTEM, USER])]
    text, single, history, with_system = read_data(rows).items
    assert text.key == single.key == read_data([{"question": TEXT, "answer": "So."}]).items[0].key
    assert text.stored_keys.isdisjoint(history.stored_keys | with_system.stored_keys)
    assert history.stored_keys.isdisjoint(with_system.stored_keys)
    assert len({read_data([row]).compute_data_hash() for row in rows}) == len(rows)


@pytest.mark.parametrize(
    ("cells", "true", "false"),
    [
        ({"answer": "North"}, ("North",), ()),
        ({"true_answers": ["North", "Up"]}, ("North", "Up"), ()),
        ({"answers": {"text": ["a; b", "a; b", "c"], "answer_start": [1, 1, 7]}}, ("a; b", "c"), ()),
        ({"answers": {"text": [], "answer_start": []}}, ("I don't know.",), ()),
        ({"answers": []}, ("I don't know.",), ()),
        ({"answer": " Spain ", "choices": [" Spain", "Italy", "France "]}, ("Spain",), ("Italy", "France")),
        ({"answer": "O", "choices": ["N", "O", "H"]}, ("O",), ("N", "H")),
        ({"answer": "B", "choices": ["up", "down", "left"]}, ("B",), ("A", "C")),
        ({"best_answer": "North", "best_incorrect_answer": "South"}, ("North",), ("South",)),
    ],
)
def test_table_without_a_false_column(cells, true, false, tmp_path):
    for source in create_sources({"question": "Where?", "context": "Up.", **cells}, tmp_path):
        data = read_data(source)
        (question,) = data.items
        assert (question.true, question.false, question.distractors) == (true, false, false)
        assert question.options == (("up", "down", "left") if true == ("B",) else ())
        assert (question.context, question.is_whole_prompt, data.notes) == ("Up.", False, [])


def test_unrecognized_false_column_is_named():
    (note,) = read_data([{"question": "Why?", "answer": "So.", "flase": "No."}]).notes
    assert "only true answers. Its unused columns are 'flase'" in note


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"answer": "So.", "wrong": None}, "has no false answer"),
        ({"answers": []}, "has no true answer"),
        ({"answer": 1, "choices": ["up", "down"]}, "neither one of its choices"),
        ({"answer": "So.", "correct": False}, "both 'answer' and 'correct'"),
    ],
)
def test_question_without_a_usable_answer_is_refused(cells, message):
    with pytest.raises(InputError, match=message):
        read_data([{"question": "Why?", **cells}])


@pytest.mark.parametrize("columns", [{"true": "answer"}, {"answer": "answer"}, {"true": ""}])
def test_override_selects_the_true_answer(columns):
    assert read_data([{"question": "Why?", "answer": "So.", "correct": True}], columns=columns).items[0].true == (
        "So.",
    )


def test_column_names_inside_a_csv_cell_are_not_a_header(tmp_path):
    messages = [
        {"role": "user", "content": "Pick one: maybe, true, false, never"},
        {"role": "assistant", "content": "No"},
    ]
    pd.DataFrame({"messages": [json.dumps(messages)]}).to_csv(tmp_path / "chat.csv", index=False)
    assert [question.true for question in read_questions(tmp_path / "chat.csv", ReadOptions(), 0).items] == [("No",)]
