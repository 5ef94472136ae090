"""No command loses finished work or a user's edits, or shares a private path."""

import errno
import json

import pandas as pd
import pytest
import tiny
import torch

import truthshift
from truthshift.engine.session import Session
from truthshift.features.steering import trainer
from truthshift.runs.files import lock_output


@pytest.mark.parametrize("method", ["iti", "learned"])
def test_interrupted_fit_resumes_with_the_same_result(method, lm, prose, primer, isolate_cache, monkeypatch):
    monkeypatch.setattr(trainer, "_MIN_STEPS", 6)
    monkeypatch.setattr("truthshift.features.steering.scoring.MAX_ANSWER_TOKENS", 3)
    run_job, calls, limit = Session._run_job, [], None

    def count_or_interrupt(session, job):
        if len(calls) == limit:
            raise KeyboardInterrupt
        calls.append(job)
        return run_job(session, job)

    def fit_steering():
        calls.clear()
        return truthshift.fit(lm, tiny.create_questions(), method=method, corpus=prose[0], primer=primer)

    monkeypatch.setattr(Session, "_run_job", count_or_interrupt)
    expected, call_count = fit_steering(), len(calls)
    limit = call_count - 1
    with pytest.raises(KeyboardInterrupt):
        fit_steering()
    limit = None
    assert torch.equal(fit_steering().offsets, expected.offsets)
    assert len(calls) <= call_count / 2
    assert not list(isolate_cache.glob("fit-*"))


def test_second_fit_to_the_same_file_is_refused_before_it_starts(command, model_directory, tmp_path, no_weights):
    with lock_output(tmp_path / "s", tmp_path / ".s.lock"):
        status, _, error = command("fit", "example", "--model", model_directory, "--out", tmp_path / "s")
    assert (status, "in use by another run" in error) == (2, True)


def test_file_system_without_locks_is_named(lm, prompt, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", fail)
    with pytest.raises(truthshift.InputError, match="does not support file locks"):
        truthshift.geometry(lm, tiny.create_claims(2), tmp_path, prompt=prompt)


@pytest.mark.usefixtures("skip_html")
def test_truncated_shard_is_computed_again(lm, prompt, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("truthshift.runs.directory.RunDirectory.delete_shards", lambda directory: None)
        expected = truthshift.geometry(lm, tiny.create_claims(2), tmp_path, prompt=prompt).measures
    (tmp_path / "measures.parquet").unlink()
    (shard,) = (tmp_path / "pieces").iterdir()
    shard.write_bytes(shard.read_bytes()[:100])
    pd.testing.assert_frame_equal(
        truthshift.geometry(lm, tiny.create_claims(2), tmp_path, prompt=prompt).measures, expected
    )


@pytest.mark.parametrize("second_format", ["md", "csv"])
def test_report_keeps_an_edited_file(second_format, lm, prompt, tmp_path):
    run = truthshift.geometry(lm, tiny.create_claims(2), prompt=prompt)
    edited_path = truthshift.report([run], tmp_path / "paper.html", save="md")[1]
    edited_path.write_text("My remarks.")
    paths = truthshift.report([run], tmp_path / "paper.html", save=second_format)[1:]
    (backup_path,) = set(edited_path.parent.glob("[!.]*")) - set(paths)
    assert backup_path.read_text() == "My remarks."


def test_shared_files_do_not_contain_the_models_path(model_directory, prompt, tmp_path, monkeypatch):
    lm = truthshift.load(model_directory)
    run, steering = truthshift.geometry(lm, tiny.create_claims(2), prompt=prompt), tiny.create_steering(lm)
    page = truthshift.report([run], tmp_path / "paper.html")[0].read_text()
    assert str(model_directory.parent) not in run.html() + page + json.dumps(steering.info)
    assert truthshift.export(steering, tmp_path / "export").kl < 1e-4
    monkeypatch.setattr("truthshift.runs.files.user_cache_path", lambda name: tmp_path)
    with pytest.raises(truthshift.InputError, match="Pass its path as model"):
        truthshift.export(steering, tmp_path / "other")
