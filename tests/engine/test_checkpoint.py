"""A model that cannot be loaded gives an error that names the cause."""

import shutil

import pytest
import tiny
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

import truthshift


def create_hub_error(error_type):
    """Return an instance without the HTTP response that the constructor needs."""
    error = error_type.__new__(error_type)
    error.args = ("from the hub",)
    return error


@pytest.mark.parametrize(
    ("error_type", "cause"), [(GatedRepoError, "gated"), (LocalEntryNotFoundError, "not downloaded")]
)
def test_unavailable_weights_file_names_its_cause(error_type, cause, model_directory, tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--owner--model", "a" * 40
    snapshot = repository / "snapshots" / revision
    shutil.copytree(model_directory, snapshot, ignore=shutil.ignore_patterns("*.safetensors"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)

    def download(repository, filename, **options):
        if (snapshot / filename).exists():
            return str(snapshot / filename)
        raise create_hub_error(error_type)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", download)
    lm = truthshift.LanguageModel("owner/model", tiny.create_tokenizer())
    with pytest.raises(truthshift.InputError, match=f"weights of model='owner/model'. It is {cause}"):
        lm.score([("Hello", " there")])


def test_model_object_has_a_revision_only_if_the_cache_has_one_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model, tokenizer = tiny.create_model(name_or_path="owner/model"), tiny.create_tokenizer()
    assert truthshift.load(model, tokenizer).revision is None
    for commit, expected in (("a" * 40, "a" * 40), ("b" * 40, None)):
        model.config.save_pretrained(tmp_path / "models--owner--model/snapshots" / commit)
        assert truthshift.load(model, tokenizer).revision == expected
