"""Opens a model by hub name or directory: its configuration and tokenizer at once, and its weights on demand."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from transformers.utils.hub import cached_file

from truthshift.engine.architecture import restore_embedding_scale
from truthshift.errors import InputError, Option, OptionError, get_first_line, is_out_of_memory, require_extra

#: The `device` that distributes a model over all accelerators, and then the CPU.
SPREAD = "spread"
_ADAPTER_CONFIG = "adapter_config.json"
_REQUIRED_SETTINGS = ("num_hidden_layers", "hidden_size", "vocab_size")


def select_device(name: str | None) -> torch.device:
    """Return the named device. The default is the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name in (None, "auto", SPREAD):
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(str(name))
    except RuntimeError:
        raise OptionError("device", name, "is not a device. Use cpu, cuda, cuda:N, mps or spread.") from None
    exists = accelerator and accelerator.type == device.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not exists:
        raise OptionError("device", name, "is not available on this machine.")
    return device


def select_model_loader(config: Any) -> Any:
    """Return the auto class that builds this model with its language-model head, or None if there is none."""
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    is_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if is_wrapper else None


def check_causal(config: Any, name: str) -> None:
    # transformers can put a causal head on an encoder such as BERT, which still attends in both directions.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder or select_model_loader(config) is None:
        raise OptionError("model", name, f"is a {config.model_type} model, not a decoder-only causal language model.")
    for setting in _REQUIRED_SETTINGS:
        if not getattr(config.get_text_config(), setting, None):
            raise OptionError("model", name, f"is a {config.model_type} model, whose config has no {setting}.")


def find_cached_revision(name: str) -> str | None:
    """Return the hub commit of a model object, which does not record it, if the hub's cache has only one for `name`."""
    repository = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    commits = [path.parent.name for path in repository.glob("snapshots/*/config.json")]
    return commits[0] if len(commits) == 1 and not Path(name).exists() else None


def _is_adapter_directory(path: Path) -> bool:
    """Some trainers save a config.json beside an adapter, so it is the weights that mark a whole model."""
    has_weights = any(path.glob("model*.safetensors")) or any(path.glob("pytorch_model*.bin"))
    return (path / _ADAPTER_CONFIG).is_file() and not has_weights


class Repository:
    """A directory or a hub repository. Errors name it as the value of `parameter`."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool, parameter: str = "model") -> None:
        self._name, self._is_local, self._parameter = name, Path(name).exists(), parameter
        self._options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}

    def load_tokenizer(self, **options: Any) -> Any:
        with self._explain_errors("tokenizer"):
            # Mistral's backend, the default where mistral-common is installed, rejects split_special_tokens.
            return transformers.AutoTokenizer.from_pretrained(
                self._name, mistral_format=False, **self._options, **options
            )

    def add_adapter(self, model: Any, device: torch.device) -> Any:
        require_extra("peft", "peft")
        import peft

        with self._explain_errors("adapter"), warnings.catch_warnings():
            if self._is_local and not any(Path(self._name).glob("adapter_model.*")):  # peft would ask the hub
                raise FileNotFoundError("It has no adapter_model.safetensors.")
            warnings.filterwarnings("ignore", ".*lora_bias=True")  # that it can't be merged
            warnings.filterwarnings("error", "Found missing adapter keys")  # those layers would run without it
            return peft.PeftModel.from_pretrained(model, self._name, torch_device=str(device))

    @contextmanager
    def _explain_errors(self, component: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each library that reads a damaged file raises its own type
            if is_out_of_memory(error):
                raise
            causes = self._list_causes(error)
            if any(isinstance(cause, GatedRepoError) for cause in causes):
                advice = "It is gated: accept its terms on its hub page, then run `hf auth login`."
            elif any(isinstance(cause, LocalEntryNotFoundError) for cause in causes):
                advice = "It is not downloaded, and the hub can't be reached. Connect, or give a model directory."
            elif "trust_remote_code" in str(error):
                advice = f"It runs code of its own. If you trust that code, pass {Option('trust_remote_code', True)}."
            elif component != "configuration" or self._is_local:
                advice = get_first_line(error)
            else:
                advice = (
                    f"No directory has that name, and the hub did not return such a model ({get_first_line(error)})"
                )
            raise InputError(
                f"Can't load the {component} of {Option(self._parameter, self._name)}. {advice}"
            ) from error

    def _list_causes(self, error: BaseException | None) -> list[BaseException]:
        if not self._is_local and "does not appear to have a file named" in str(error):
            # transformers discards the hub's error while it searches for a weights file, so the request is repeated.
            try:
                cached_file(self._name, "model.safetensors.index.json", revision=self._options["revision"])
            except OSError as hub_error:
                error = hub_error
        causes = []
        while error is not None:
            causes.append(error)
            error = error.__cause__
        return causes


class Checkpoint(Repository):
    """A model on the hub or on disk, or the directory of a PEFT adapter together with the model that it names."""

    def __init__(self, name: str, revision: str | None, trust_remote_code: bool) -> None:
        super().__init__(name, revision, trust_remote_code)
        self._base = self._open_base() if self._is_local and _is_adapter_directory(Path(name)) else None
        self.config: Any
        self.base_name: str
        self.base_revision: str | None
        #: The hub commit, which is the name of the directory in which the files are cached.
        self.revision: str | None = None
        if self._base:
            self.config, self.base_name, self.base_revision = (
                self._base.config,
                self._base.base_name,
                self._base.revision,
            )
            return
        if self._is_local and not (Path(name) / "config.json").is_file():
            raise OptionError("model", name, "is not a model directory: it has no config.json.")
        with self._explain_errors("configuration"):
            self.config = transformers.AutoConfig.from_pretrained(name, **self._options)
        check_causal(self.config, name)
        cache_path = None if self._is_local else try_to_load_from_cache(name, "config.json", revision=revision)
        self.revision = Path(cache_path).parent.name if isinstance(cache_path, str) else None
        self.base_name, self.base_revision = name, self.revision

    def _open_base(self) -> "Checkpoint":
        require_extra("peft", "peft")
        with self._explain_errors("adapter"):
            config = json.loads(Path(self._name, _ADAPTER_CONFIG).read_bytes())
            name, task = config.get("base_model_name_or_path"), config.get("task_type")
        if task not in (None, "CAUSAL_LM"):
            raise OptionError("model", self._name, f"is an adapter for {task}, not for a causal language model.")
        advice = f"Set base_model_name_or_path in its {_ADAPTER_CONFIG} to the base model's hub name or directory."
        if not name or not isinstance(name, str):
            raise OptionError("model", self._name, f"is an adapter that names no base model. {advice}")
        # A relative path started from the working directory of the program that saved the adapter.
        paths = (parent / name for parent in (Path(), *Path(self._name).resolve().parents))
        name = next((str(path) for path in paths if (path / "config.json").is_file()), name)
        if _is_adapter_directory(Path(name)):
            raise OptionError("model", self._name, f"is an adapter whose base model is another adapter. {advice}")
        try:
            revision = self._options["revision"] or config.get("revision")
            return Checkpoint(name, revision, self._options["trust_remote_code"])
        except InputError as error:
            problem = f"is an adapter whose base model can't be opened. {error} If it has moved: {advice}"
            raise OptionError("model", self._name, problem) from error

    def load_tokenizer(self, **options: Any) -> Any:
        if self._base and not Path(self._name, "tokenizer_config.json").is_file():
            return self._base.load_tokenizer(**options)
        return super().load_tokenizer(config=self.config, **options)

    def load_model(self, device: torch.device, use_device_map: bool) -> Any:
        """Return the model, with its weights in the checkpoint's dtype."""
        if self._base:
            return self.add_adapter(self._base.load_model(device, use_device_map), device)
        # Quantised weights cannot be moved after loading.
        device_map = "auto" if use_device_map else device if getattr(self.config, "quantization_config", None) else None
        if device_map:
            require_extra("accelerate", "spread")
        with self._explain_errors("weights"):
            options = {"dtype": "auto", "output_loading_info": True, "device_map": device_map, **self._options}
            model, loading_info = select_model_loader(self.config).from_pretrained(self._name, **options)
        if loading_info["missing_keys"]:
            raise OptionError("model", self._name, f"has no weights for {min(loading_info['missing_keys'])}.")
        restore_embedding_scale(model)
        return model if device_map else model.to(device)
