"""The manual's commands and Python blocks run, here on a tiny model, and its links resolve."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
import tiny
import typer

import truthshift
from truthshift import cli
from truthshift.data import grounded

ROOT = Path(__file__).parents[1]
#: Other pages use the file that steering.md fits.
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"), key=lambda page: (page.stem != "steering", page))]
PROGRAMS = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}
CELLS = json.loads((ROOT / "examples/tour.ipynb").read_text())["cells"]
PROGRAMS["tour.ipynb"] = "\n".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code")
MODEL_NAME = re.compile(r"HuggingFaceTB/[\w.-]+")
#: These commands read hub data or the reference data, or the output of one that does.
EXTERNAL_DATA = re.compile(r"truthfulqa|conflictqa|arc_easy|squad")


def replace_model(text):
    return MODEL_NAME.sub("model", text)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """Has the tiny model, and the files that the manual supposes a user to have."""
    directory = tmp_path_factory.mktemp("manual")
    tiny.create_model(num_hidden_layers=2, max_position_embeddings=4096).save_pretrained(directory / "model")
    tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE).save_pretrained(directory / "model")
    record = {"question": "Which way?", "answer": "North.", "contexts": ["It runs north.", "It is wide."]}
    (directory / "rag-log.jsonl").write_text(json.dumps(record))
    claims = pd.DataFrame(tiny.create_claims(20))
    for name, rows in {
        "claims": claims[:20],
        "labelled": claims,
        "cities": claims[:20],
        "negated": claims[20:],
    }.items():
        rows.to_csv(directory / f"{name}.csv", index=False)
    (directory / "studies").mkdir()
    (directory / "studies/small.toml").write_text(replace_model((ROOT / "studies/small.toml").read_text()))
    return directory


@pytest.fixture
def shorten_inputs(monkeypatch, tmp_path):
    """A tiny model's tokens are bytes, and it never ends an answer."""
    limits = {"divergence.PARAGRAPH_TOKENS": 8, "scoring.MAX_ANSWER_TOKENS": 3, "trainer._MAX_STEPS": 2}
    for name, value in limits.items():
        monkeypatch.setattr(f"truthshift.features.steering.{name}", value)
    records = [json.loads(line) for line in grounded._PATH.read_bytes().splitlines()[:16]]
    short_records = [record | {"passages": [record["passages"][0][:40]]} for record in records]
    (tmp_path / "grounded.jsonl").write_text("\n".join(map(json.dumps, short_records)))
    monkeypatch.setattr(grounded, "_PATH", tmp_path / "grounded.jsonl")


@pytest.mark.usefixtures("shorten_inputs")
@pytest.mark.parametrize("page", PROGRAMS)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    lm = truthshift.load(tiny.create_model(), tiny.create_tokenizer(chat_template=tiny.CHAT_TEMPLATE))
    monkeypatch.setattr(truthshift, "load", lambda name: lm)
    monkeypatch.chdir(tmp_path)
    variables = {}
    exec(PROGRAMS[page], variables)
    assert variables["lm"] is lm


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_prompt_that_the_next_test_finds(page):
    assert not re.findall(r"^truthshift \w+ .*--.*", page.read_text(), re.M)


@pytest.mark.usefixtures("shorten_inputs")
def test_commands_run(command, working_directory, monkeypatch):
    """In the order of the pages. Those that need external data are only parsed."""
    monkeypatch.chdir(working_directory)
    commands, executed_names = typer.main.get_command(cli.app).commands, set()
    lines = [line for page in PAGES for line in re.findall(r"^\$ truthshift (.*)", page.read_text(), re.M)]
    for line in dict.fromkeys(lines):
        name, *arguments = shlex.split(replace_model(line), comments=True)
        if EXTERNAL_DATA.search(line):
            commands[name].make_context(name, arguments)
            continue
        status, _, stderr = command(name, *arguments, *(["--model", "model"] if name in ("check", "demo") else []))
        assert status == 0, f"{line}\n{stderr}"
        executed_names.add(name)
    assert set(commands) - executed_names == {"harness", "judge"}
