"""What the machine or the hub can do to a run, for every command that it can happen to."""

import errno
import json
from importlib import import_module

import pytest
import tiny
import transformers
from huggingface_hub import get_session

from truthshift.runs.directory import RunDirectory

DIRECTORY_COMMANDS = ("geometry", "probe", "causal", "audit", "evaluate")
MODEL_COMMANDS = (*DIRECTORY_COMMANDS, "fit", "generate", "export", "prompts")
# The hub's client is of httpx or of httpx2, by its release.
httpx = import_module(type(get_session()).__module__.partition(".")[0])

pytestmark = pytest.mark.usefixtures("shorten_verdict_prompt", "shorten_audit_examples")


@pytest.fixture
def run(command, lm, model_directory, prose, primer, prompt, tmp_path, monkeypatch):
    """Runs a command on small inputs of the kind that it takes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "claims.json").write_text(json.dumps(tiny.create_claims(10)))
    (tmp_path / "questions.json").write_text(json.dumps(tiny.create_questions(10)))
    tiny.create_steering(lm).save("steering")
    prompted = ["questions.json", "--corpus", prose[0], "--primer", primer, "--out", "out"]
    element = {
        "geometry": ["claims.json", "--prompt", prompt, "--out", "out"],
        "probe": ["claims.json", "--prompt", prompt, "--out", "out"],
        "evaluate": prompted,
        "fit": [*prompted, "--heads", 2, "--alpha", 1],
        "generate": ["Hello"],
        "export": ["steering", "--format", "hf", "--out", "out"],
        "prompts": ["claims.json"],
    }
    return lambda name, model=model_directory: command(
        name, *element.get(name, ["claims.json", "--out", "out"]), "--model", model
    )


def respond_gated(request, **_):
    return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"}, request=request)


def raise_connect_error(request, **_):
    raise httpx.ConnectError("Network is unreachable")


@pytest.mark.parametrize("name", MODEL_COMMANDS)
@pytest.mark.parametrize(
    ("hub", "message"), [(respond_gated, "hf auth login"), (raise_connect_error, "hub can't be reached")]
)
def test_model_that_the_hub_does_not_give(name, hub, message, run, tmp_path, monkeypatch):
    monkeypatch.setattr(httpx.Client, "send", staticmethod(hub))
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    status, _, err = run(name, "some-lab/some-model")
    assert (status, message in err, (tmp_path / "out").exists()) == (2, True, False), err


@pytest.mark.parametrize("name", MODEL_COMMANDS)
def test_model_that_is_not_causal(name, run):
    transformers.BertConfig().save_pretrained("bert")
    status, _, err = run(name, "bert")
    assert (status, "not a decoder-only causal" in err) == (2, True)


@pytest.mark.parametrize("name", DIRECTORY_COMMANDS)
def test_directory_that_another_run_has(name, run, tmp_path, no_weights):
    with RunDirectory.lock(tmp_path / "out", name, {}):
        status, _, err = run(name)
    assert (status, "nother" in err) == (2, True), err


@pytest.mark.parametrize("name", DIRECTORY_COMMANDS)
def test_after_each_stop_the_same_command_resumes(name, run, tmp_path, monkeypatch):
    stops = [
        (KeyboardInterrupt(), 130, "Stopped"),
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
        (OSError(errno.EROFS, "Read-only file system"), 1, "Read-only"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 1, "Out of memory"),
    ]
    for error, status, message in stops:

        def fail(*_, error=error):
            raise error

        with monkeypatch.context() as patch:
            patch.setattr("truthshift.jobs.runner.write_atomically", fail)
            actual, _, err = run(name)
        assert (actual, message in err, "Finished work is kept" in err) == (status, True, True), err
    assert (run(name)[0], (tmp_path / "out/report.html").exists()) == (0, True)
