"""One browser, and one tiny run of each command. A run is computed when a test first needs it."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tiny
from browser import launch_browser

import truthshift

MARKUP = '=1+1 😀 </script><img src=x onerror="alert(1)"><!-- {{ 7*7 }}'
LONG_TEXT = " ".join(f"Sentence {index} of a long passage about the café." for index in range(40))


@pytest.fixture(scope="module")
def tab():
    with launch_browser() as tab:
        yield tab


@pytest.fixture(autouse=True)
def assert_no_browser_errors(tab):
    yield
    errors, tab.errors = tab.errors, []
    assert errors == []


@pytest.fixture(scope="module")
def markup():
    return MARKUP


@pytest.fixture(scope="module")
def get_run(tmp_path_factory, prompt, prose, primer):
    directory = tmp_path_factory.mktemp("runs")
    lm = truthshift.load(
        tiny.create_model(num_hidden_layers=2), tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    )
    lm.name = "owner/tiny-model"

    def write_rows(name, rows):
        (directory / name).write_text(json.dumps(rows))
        return directory / name

    def create_claims(count):
        rows = [{"claim": MARKUP, "context": MARKUP, "label": True}, *tiny.create_claims(count)]
        return write_rows("claims.json", [row | {"id": f"claim-{index}"} for index, row in enumerate(rows)])

    def create_check():
        records = [{key: record[key] for key in record if key != "spans"} for record in tiny.create_log(6)]
        fact = records[0]["contexts"][1]
        records += [
            {"id": "refusal", "question": "River 0?", "answer": "I don't know.", "contexts": [fact]},
            {
                "id": MARKUP,
                "question": MARKUP,
                "answer": f"{MARKUP}\n{fact}",
                "contexts": [f"{MARKUP} {fact}", "Rain."],
            },
        ]
        rows = [record | {"system": "ab"[index % 2]} for index, record in enumerate(records)]
        return truthshift.check_answers(lm, write_rows("log.json", rows))

    def create_geometry():
        run = truthshift.geometry(lm, create_claims(7), prompt=prompt, lens=True)
        is_followed = run.measures["row"] % 3 == 0  # a random model follows no prompt
        columns = dict.fromkeys(("followed", "followed_with", "followed_without"), is_followed)
        return replace(run, measures=run.measures.assign(**columns))

    def create_audit():
        run = truthshift.audit(lm, create_claims(20), joint=False)
        passages = run.passages.assign(shift=np.resize([-3.0, -1.5, 1.2, 2.0, 1.1], len(run.passages)))
        passages["verdict"] = np.where(passages["shift"] < 0, "conflicts", "informs")
        for column in ("claim", "context"):
            passages[column] = passages[column].where(passages["row"] == 0, passages[column] + f" {LONG_TEXT}")
        return replace(run, passages=passages)

    def create_evaluation(rows, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("truthshift.features.steering.scoring.MAX_ANSWER_TOKENS", 3)
            return truthshift.evaluate(lm, rows, corpus=prose[1], **options)

    def create_choice_evaluation():
        rows = [*tiny.create_questions(7), tiny.create_questions(1)[0] | {"question": MARKUP}]
        return create_evaluation(write_rows("questions.json", rows), steering=tiny.create_steering(lm), primer=primer)

    def create_written_evaluation():
        steering = tiny.create_steering(lm)
        steering.info.update(prompt_format="chat", tried=[])
        run = create_evaluation(write_rows("chats.json", tiny.create_conversations(6)), steering=steering)
        answers = run.tables["answers"]
        is_correct = (answers["arm"] == "steered") == (answers["set"] == "main")  # a gain, and a loss on other sets
        return replace(run, tables=run.tables | {"answers": answers.assign(correct=is_correct)})

    factories = {
        "check": create_check,
        "geometry": create_geometry,
        "probe": lambda: truthshift.probe(lm, create_claims(10), prompt=prompt, probes="mass-mean"),
        "causal": lambda: truthshift.causal(lm, create_claims(2), prompt=prompt),
        "audit": create_audit,
        "evaluate": create_choice_evaluation,
        "evaluate-written": create_written_evaluation,
    }

    @cache
    def get_cached_run(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("truthshift.jobs.result.Result.list_files", lambda self: {})  # the fixture `page` renders it
            return factories[name]()

    return get_cached_run


@pytest.fixture(scope="class")
def page(request, tab, get_run, tmp_path_factory):
    """The page of the test class's `PAGE`: the name of a run, or `report` for the page over several runs."""
    path = tmp_path_factory.mktemp("page") / f"{request.cls.PAGE}.html"
    if request.cls.PAGE == "report":
        truthshift.report([get_run(name) for name in ("geometry", "probe", "evaluate-written")], path)
    else:
        path.write_text(get_run(request.cls.PAGE).html(), "utf-8")
    return tab.open_file(path)
