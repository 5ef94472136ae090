"""The engine as a model for lm-eval, registered as `truthshift`."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from os import fspath
from typing import Any

import numpy as np
from jinja2 import TemplateError

from truthshift.engine.checkpoint import SPREAD, Checkpoint, Repository, select_device
from truthshift.engine.decoding import Decoding
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import Request
from truthshift.engine.session import Session
from truthshift.errors import InputError, require_extra
from truthshift.options import POSITIONS, Positions
from truthshift.runs.steering import Steering, resolve_steering

require_extra("lm_eval", "eval")

from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import (  # noqa: E402
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402

logger = logging.getLogger("truthshift")

# lm-eval's own default.
_DEFAULT_NEW_TOKENS = 256
_DECODING_OPTIONS = {"temperature", "top_k", "top_p", "repetition_penalty"}
_SAMPLING_DEFAULTS: dict[str, Any] = {"top_k": 50, "top_p": 1.0}
_LOAD_OPTIONS = {"device", "precision", "memory", "revision", "trust_remote_code", "compile"}
# These select how lm-eval's own model batches, and affect no result.
_IGNORED_OPTIONS = {"batch_size", "max_batch_size", "logits_cache"}


def _load_model(
    name: str, peft: str | None, tokenizer: Any, add_bos_token: bool | None, options: dict[str, Any]
) -> LanguageModel:
    revision, trust_remote_code = options.get("revision"), options.get("trust_remote_code", False)
    checkpoint = Checkpoint(name, revision, trust_remote_code)
    if tokenizer is None or isinstance(tokenizer, str):
        source = Repository(tokenizer, revision, trust_remote_code, "tokenizer") if tokenizer else checkpoint
        tokenizer = source.load_tokenizer(**({} if add_bos_token is None else {"add_bos_token": add_bos_token}))
    if peft is None:
        return LanguageModel(name, tokenizer, **options)
    device = select_device(options.get("device"))
    model = checkpoint.load_model(device, use_device_map=options.get("device") == SPREAD)
    if checkpoint.config.get_text_config().vocab_size != len(tokenizer):  # an adapter may have added tokens
        model.resize_token_embeddings(len(tokenizer))
    model = Repository(fspath(peft), None, trust_remote_code, "peft").add_adapter(model, device)
    return LanguageModel(model, tokenizer, **options)


@register_model("truthshift")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """An lm-eval model that runs on truthshift's engine, to pass to `lm_eval.simple_evaluate`. Needs the extra `eval`.

    `pretrained` is a model's name or a `LanguageModel`. `steering` is a `Steering` or its file, applied at `positions`.
    The keyword-only parameters are as in lm-eval's `hf` model, and `options` are those of `load`. The batch size is
    selected automatically.
    """

    def __init__(
        self,
        pretrained: LanguageModel | str,
        steering: Steering | str | None = None,
        positions: Positions = POSITIONS,
        *,
        peft: str | None = None,
        tokenizer: Any = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        dtype: Any = None,
        parallelize: bool = False,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        for name in sorted(options.keys() - _LOAD_OPTIONS - _IGNORED_OPTIONS):
            raise InputError(f"truthshift's lm-eval model does not take {name}={options[name]!r}.")
        if max_length is not None and not (isinstance(max_length, int) and max_length > 0):
            raise InputError(f"max_length must be a positive integer, not {max_length!r}.")
        if enable_thinking and think_end_token is None:
            raise InputError("enable_thinking=True needs think_end_token, such as </think>.")
        options = {name: value for name, value in options.items() if name in _LOAD_OPTIONS}
        if parallelize:
            options["device"] = SPREAD
        if options.get("device") == "cuda:0":  # lm-eval's default, which it passes on a machine with no GPU too
            del options["device"]
        if options.get("revision") is not None:  # lm-eval parses a name of digits as a number
            options["revision"] = str(options["revision"])
        if str(dtype).removeprefix("torch.") == "float32":
            options.setdefault("precision", "float32")
        if not isinstance(pretrained, LanguageModel):
            pretrained = _load_model(fspath(pretrained), peft, tokenizer, add_bos_token, options)
        elif peft is not None or tokenizer is not None:
            raise InputError("peft and tokenizer need a name or directory as pretrained, not a loaded model.")
        self.lm, self.tokenizer = pretrained, pretrained.tokenizer
        self.max_length = max_length or resolve_max_length(self.lm.config, self.tokenizer)
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        self._think_end_token = int(think_end_token or 0) if str(think_end_token).isdigit() else think_end_token
        self._template_options = dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_options["enable_thinking"] = enable_thinking
        self._intervention = None
        if steering is not None:
            steering = resolve_steering(steering)
            steering.check_model(self.lm)
            self._intervention = steering.create_intervention(positions)

    @property
    def eot_token_id(self) -> int:
        return self.lm.encoder.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        token_id = self.tokenizer.bos_token_id if self._prefix_token_id is None else self._prefix_token_id
        return self.eot_token_id if token_id is None else int(token_id)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path or self.lm.name).replace("/", "__")

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """As in lm-eval, the template keeps its defaults, and a system message that it rejects is left out."""
        if not self.lm.encoder.has_chat_template:
            raise InputError(f"{self.lm.name} has no chat template, so the harness can't apply one.")
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        render = partial(self.tokenizer.apply_chat_template, tokenize=False, **options, **self._template_options)
        try:
            return str(render(chat_history))
        except TemplateError:
            logger.warning("The chat template rejected a conversation, so its system message is left out.")
            return str(render([message for message in chat_history if message["role"] != "system"]))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        """As the harness does, so a control token that a task or a chat template spells is one."""
        if add_special_tokens is None:
            has_start = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_start and (self._add_bos_token is None or bool(self._add_bos_token))
        return list(self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        engine_requests = [
            self._create_request([*context, *rest], self.max_length + 1, len(rest)) for _, context, rest in requests
        ]
        return self._create_session().compute_likelihoods(engine_requests)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        def score_text(text: str) -> float:
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return sum(
                score for score, _ in self._loglikelihood_tokens([(None, *make_disjoint_window(w)) for w in windows])
            )

        return [score_text(request.args[0]) for request in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[repr(request.args[1])].append(index)
        texts: dict[int, str] = {}
        for indices in groups.values():
            prompts = [requests[index].args[0] for index in indices]
            texts |= dict(zip(indices, self._generate(prompts, requests[indices[0]].args[1]), strict=True))
        return [texts[index] for index in range(len(requests))]

    def _generate(self, prompts: list[str], generation_options: dict[str, Any]) -> list[str]:
        options = dict(normalize_gen_kwargs(generation_options, _DEFAULT_NEW_TOKENS))
        until = [stop for stop in handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token) if stop]
        new_token_count = options.pop("max_gen_toks")
        del options["do_sample"]  # the temperature is 0 without it
        if options.get("num_beams") == 1:
            del options["num_beams"]
        if options.get("temperature"):
            options = self._get_sampling_defaults() | options
            options["top_k"] = options["top_k"] or None  # 0 disables it in transformers
        for name in sorted(options.keys() - _DECODING_OPTIONS):
            raise InputError(f"truthshift's lm-eval model can't generate with {name}={options[name]!r}.")
        lookback_count = 1 + max((len(stop.encode()) for stop in until), default=0)

        def has_stop_sequence(_: int, tokens: list[int]) -> bool:
            text = self.tokenizer.decode(tokens[-lookback_count:])  # with control tokens, which a stop may spell
            return any(stop in text for stop in until)

        decoding = Decoding(new_token_count, should_stop=has_stop_sequence, seed=np.random.randint(1 << 31), **options)
        engine_requests = [
            self._create_request(self.tok_encode(prompt), self.max_length - new_token_count, 1) for prompt in prompts
        ]
        generated = self._create_session().generate(engine_requests, decoding).tokens
        return [self._decode_answer(tokens, until) for tokens in generated]

    def _get_sampling_defaults(self) -> dict[str, Any]:
        """transformers takes the settings that a task omits from the checkpoint, or else from its own defaults."""
        config = getattr(self.lm.model, "generation_config", None)
        stored = {name: getattr(config, name, None) for name in _SAMPLING_DEFAULTS}
        return _SAMPLING_DEFAULTS | {name: value for name, value in stored.items() if value is not None}

    def _decode_answer(self, tokens: list[int], until: list[str]) -> str:
        """Return the text after the last `think_end_token` and before the first stop sequence."""
        decode, end_token = partial(self.tokenizer.decode, skip_special_tokens=True), self._think_end_token
        if not isinstance(end_token, int):
            return str(postprocess_generated_text(decode(tokens), until, end_token))
        start = max((index + 1 for index, token in enumerate(tokens) if token == end_token), default=0)
        return str(postprocess_generated_text(decode(tokens[start:]).lstrip(), until, None))

    def _create_request(self, ids: list[int], max_length: int, read_count: int) -> Request:
        if max_length < read_count:
            raise InputError(f"A request leaves no tokens for its prompt in the context window of {self.max_length}.")
        if len(ids) > max_length:
            logger.warning(
                "A prompt of %d tokens is cut to its last %d, as lm-eval's own models do.", len(ids), max_length
            )
        return Request(np.array(ids[-max_length:], np.int64), read_count)

    def _create_session(self) -> Session:
        return self.lm.create_session(intervention=self._intervention)
