import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import transformers

import truthshift


@pytest.fixture
def claims(tmp_path):
    path = tmp_path / "claims.json"
    path.write_text(json.dumps(tiny.create_claims()))
    return path


def test_geometry_shows_time_left_and_ends_with_a_table(command, claims, model_directory, tmp_path):
    status, out, err = command("geometry", claims, "--model", model_directory, "--out", tmp_path / "run", "--limit", 4)
    final = truthshift.Run.open(tmp_path / "run").measures.query(
        "layer == 5 and pairing == 'balanced' and context == 'given'"
    )
    assert (status, len(final)) == (0, 4)
    assert f"{final['theta'].mean():.1f}°" in out
    assert str(tmp_path / "run" / "report.html") in out
    assert "100%" in err
    assert "left" in err


def test_prompts_prints_what_python_lists_without_weights(command, claims, model_directory, no_weights):
    status, out, _ = command("prompts", claims, "--model", model_directory, "--json", "--limit", 2)
    lines = list(map(json.loads, out.splitlines()))
    assert (status, len(lines)) == (0, 2 * 12)
    assert list(lines[0]) == ["row", "context", "order", "selected", "text", "ids"]
    assert lines == truthshift.prompts(model_directory, claims, limit=2).to_dict("records")


def test_prompts_keeps_a_terminal_escape_as_text(command, claims, model_directory):
    claims.write_text(json.dumps({"claim": "[bold]\x1b[2J", "context": "B"}))
    _, out, err = command("prompts", claims, "--model", model_directory)
    assert "<[bold]\\x1b[2J>" in out
    assert err.startswith("Note: The shuffle control can't be made")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (None, [], "no file"),
        ([{"claim": "A"}], [], "no context column"),
        ([{"claim": "A", "context": "B"}, {"claim": " ", "context": "B"}], [], "row 1 of claims.json"),
        ([{"claim": "A", "context": "x" * 2000}], [], "too long"),
        (tiny.create_claims(), ["--model", "./no/such/model"], "--model ./no/such/model"),
        (tiny.create_claims(), ["--model", "."], "no config.json"),
        (tiny.create_claims(), ["--controls", "nonsense"], "--controls"),
        (tiny.create_claims(), ["--column", "claim"], "--column takes"),
        (tiny.create_claims(), ["--column", "claim=missing"], "--column claim=missing"),
        (tiny.create_claims(), ["--label", "a=b"], "--label takes"),
        (tiny.create_claims(), ["--limit", "0"], "--limit"),
        (tiny.create_claims(), ["--seed", "-1"], "--seed"),
        (tiny.create_claims(), ["--device", "cuda:99"], "--device"),
        (tiny.create_claims(), ["--device", "toaster"], "--device"),
        (tiny.create_claims(), ["--precision", "int4"], "--precision"),
        (tiny.create_claims(), ["--memory", "0"], "--memory"),
        (tiny.create_claims(), ["--prompt", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_input_exits_2_before_any_weights_load(
    command, model_directory, no_weights, tmp_path, content, options, message
):
    path = tmp_path / "claims.json"
    if content:
        path.write_text(json.dumps(content))
    status, _, err = command("geometry", path, "--model", model_directory, "--out", tmp_path / "run", *options)
    assert status == 2
    assert message in err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "config", [transformers.BertConfig(), transformers.T5Config(), transformers.ViTConfig()], ids=type
)
def test_model_that_is_not_causal_is_refused(config, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(truthshift.InputError, match="not a decoder-only causal"):
        truthshift.load(tmp_path)


def test_checkpoint_without_its_head_is_refused(tmp_path):
    tiny.create_model().model.save_pretrained(tmp_path)
    with pytest.raises(truthshift.InputError, match=r"no weights for lm_head\.weight"):
        truthshift.load(tmp_path, tiny.create_tokenizer())


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "truthshift", "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "geometry" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "pandas", "numpy", "altair"}


@pytest.mark.parametrize("change", [{"vocab_size": 401}, {"hidden_size": "wide"}, None])
def test_damaged_model_directory_is_named(change, model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    (directory / "config.json").write_text(
        json.dumps(json.loads((directory / "config.json").read_text()) | (change or {}))
    )
    if not change:
        (directory / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(truthshift.InputError, match=r"Can't load the \w+ of model="):
        truthshift.load(directory)


def test_row_that_is_too_long_is_skipped_when_asked(lm, prompt):
    rows = [*tiny.create_claims(2), {"claim": "Long.", "context": "x " * 2000}]
    run = truthshift.geometry(lm, rows, prompt=prompt, skip_bad_rows=True)
    assert (run.rows["row"].tolist(), "row 4" in run.manifest["notes"][0]) == ([0, 1, 2, 3], True)
    assert run.rows["shuffle_text"].str.len().max() < 99


def test_message_names_a_flag_in_the_cli_and_a_keyword_in_python(command, model_directory, tmp_path):
    assert (
        "--max-kl -1.0 must"
        in command("fit", "example", "--model", model_directory, "--out", tmp_path / "s", "--max-kl", -1)[2]
    )
    with pytest.raises(truthshift.OptionError, match=r"^max_kl=-1.0 must"):
        truthshift.fit(model_directory, "example", max_kl=-1)


def test_only_commands_spell_flags():
    """A model card has the flags of other programs."""
    for path in Path(truthshift.__file__).parent.rglob("*.py"):
        if path.name not in ("command.py", "flags.py") and path.parent.name not in ("cli", "exports"):
            assert not re.findall(r"[\"' ]--[a-z]", path.read_text("utf-8")), path
