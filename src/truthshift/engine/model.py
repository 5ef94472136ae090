"""A language model with its tokenizer, ready for the engine."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from os import PathLike, fspath
from threading import RLock
from typing import Any, Unpack, overload

import torch
from torch import Tensor

from truthshift.engine.architecture import (
    Architecture,
    count_heads,
    get_context_window,
    get_decoder,
    get_execution_device,
    unwrap_compiled,
)
from truthshift.engine.budget import release_memory
from truthshift.engine.capture import (
    CaptureSite,
    PooledPositions,
    UnpooledPositions,
    capture_tokens,
    find_span,
    is_scalar,
    select_positions,
)
from truthshift.engine.checkpoint import SPREAD, Checkpoint, check_causal, find_cached_revision, select_device
from truthshift.engine.decoding import Decoding, DecodingOptions
from truthshift.engine.encoder import Encoder, Prompt, Segments
from truthshift.engine.external_calls import get_applied_intervention
from truthshift.engine.fingerprint import Fingerprint, compute_fingerprint, hash_samples
from truthshift.engine.head import Head
from truthshift.engine.intervention import Intervention
from truthshift.engine.precision import Accuracy
from truthshift.engine.requests import IntArray, OnPass, Request, ignore_pass
from truthshift.engine.runtime import Runtime
from truthshift.engine.scope import InterventionScope
from truthshift.engine.session import Session, check_prompts
from truthshift.errors import InputError, OptionError
from truthshift.options import PRECISION, Precision, check_choice

_TOKENIZER_SAMPLE = "Q: Is 1,024 true?\nA: Yes."
_REPLACEMENT_CHARACTER = "\ufffd"


class LanguageModel:
    """A decoder-only model with its tokenizer, for scoring, generating and capturing activations. It is thread-safe.

    `load` returns one. The constructor takes the same arguments, but defers loading the weights until they are needed.
    The attributes `name`, `revision`, `config` and `device` describe the model. In every method, a prompt is a string
    or a list of chat messages.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        *,
        precision: Precision = PRECISION,
        device: str | None = None,
        memory: float | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        compile: bool | None = None,
    ) -> None:
        check_choice("precision", precision, Precision)
        if memory is not None and not (isinstance(memory, Real) and 0 < memory < math.inf):
            raise OptionError("memory", memory, "must be a finite number of gigabytes above 0.")
        self.precision, self.memory, self.trust_remote_code, self._compile = (
            precision,
            memory,
            trust_remote_code,
            compile,
        )
        self.scope = InterventionScope()
        self._loading_lock = RLock()
        self._model: Any = None
        self._runtime: Runtime | None = None
        #: The arguments with which another process opens this model.
        self._arguments: tuple[tuple[str, Any], ...] | None = None
        self._load_model: Callable[[], Any]
        if isinstance(model, str | PathLike):
            self.name, self.device = fspath(model), select_device(device)
            checkpoint = Checkpoint(self.name, revision, trust_remote_code)
            self.config, self.revision = checkpoint.config, checkpoint.revision
            #: The model itself, or for an adapter directory the model that it is applied to.
            self.base_name, self.base_revision = checkpoint.base_name, checkpoint.base_revision
            self._load_model = lambda: checkpoint.load_model(self.device, use_device_map=device == SPREAD)
            if tokenizer is None:
                tokenizer = checkpoint.load_tokenizer()
                options = {"precision": precision, "device": device, "memory": memory, "compile": compile}
                options |= {"revision": self.revision or revision, "trust_remote_code": trust_remote_code}
                self._arguments = (("model", self.name), *options.items())
        else:
            _check_model_object(unwrap_compiled(model), tokenizer, device)
            self.name, self.device = (
                model.name_or_path or type(unwrap_compiled(model)).__name__,
                get_execution_device(model),
            )
            self.config, self.revision = model.config, find_cached_revision(self.name)
            self.base_name, self.base_revision = self.name, self.revision
            self._model = model
        self.window = get_context_window(self.config)
        self.encoder = Encoder(tokenizer, is_shared=self._arguments is None, window=self.window)

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r}, device={str(self.device)!r}, precision={self.precision!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process receives the model's name and steering and not its weights, and opens it once."""
        if not self._arguments:
            raise TypeError("Only a model that was loaded by name or directory can be sent to another process.")
        return _reopen_model, (self._arguments, self.get_intervention())

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self.encoder.share_tokenizer()

    @property
    def model(self) -> Any:
        """The transformers model. The first access loads the weights."""
        with self._loading_lock:
            if self._model is None:
                with torch.inference_mode(False):  # weights must be usable in a gradient
                    self._model = self._load_model()
            return self._model

    @property
    def runtime(self) -> Runtime:
        with self._loading_lock:
            self._runtime = self._runtime or Runtime(self.model, self.precision, self.memory, self._compile)
            return self._runtime

    @property
    def architecture(self) -> Architecture:
        with self.runtime.activate() as architecture:
            return architecture

    @property
    def uses_tree(self) -> bool:
        """Whether prompts share the computation of common prefixes (the token tree). If not, each runs whole."""
        with self.runtime.activate():
            return self.runtime.select_path() in ("fused", "modules")

    def get_prefix_dtype(self, accuracy: Accuracy) -> str:
        """Return the name of the dtype in which a job of this accuracy multiplies its prefixes."""
        with self.runtime.activate():
            backend = self.runtime.select_backend(self.runtime.create_plan(accuracy), allows_triton=False)
        return str(backend.plan.prefix.effective_dtype).removeprefix("torch.")

    def get_external_intervention(self) -> Intervention | None:
        """Return the intervention that is applied to the transformers model itself. It loads no weights."""
        return None if self._model is None else get_applied_intervention(get_decoder(self._model))

    def get_intervention(self) -> Intervention:
        """Return what `apply` blocks apply to the caller, which may be empty. The transformers model's come first."""
        return (self.get_external_intervention() or Intervention()) + (self.scope.get_intervention() or Intervention())

    def check_no_external_intervention(self) -> None:
        if self.get_external_intervention() is not None:
            raise InputError("Steering on the stock model can't be recorded. Use `with steering.apply(lm)` instead.")

    def find_length_errors(self, prompts: Sequence[Segments], reserved_counts: Iterable[int]) -> list[str | None]:
        """Return why each prompt is too long, or None if it fits with its number of reserved tokens.

        A prompt is not encoded if it is far too long, or if it would fit with one token per byte.
        """
        errors: list[str | None] = [None] * len(prompts)
        window, uncertain = self.window or math.inf, {}
        for index, (segments, reserved_count) in enumerate(zip(prompts, reserved_counts, strict=False)):
            text = "".join(segment for segment in segments if isinstance(segment, str))
            if len(text) > self.encoder.max_characters:
                errors[index] = f"{len(text):,} characters, where the limit is {self.encoder.max_characters:,}"
            elif len(text.encode(errors="replace")) + 2 * len(segments) + reserved_count > window:
                uncertain[index] = reserved_count
        encoded = self.encoder.encode_texts([prompts[index] for index in uncertain])
        for (index, reserved_count), ids in zip(uncertain.items(), encoded, strict=True):
            if len(ids) + reserved_count > window:
                errors[index] = f"{len(ids) + reserved_count:,} tokens, where the context window is {window:,}"
        return [error and f"its prompt is too long, at {error}" for error in errors]

    def count_heads(self) -> int:
        return count_heads(self.config)

    def compute_fingerprint(self, intervention: Intervention | None = None) -> Fingerprint:
        """`intervention` defaults to the caller's active one. This reads every weight."""
        intervention = self.get_intervention() if intervention is None else intervention
        with self.runtime.activate() as architecture:
            fingerprint = compute_fingerprint(architecture, intervention)
        token_ids = self.encoder.encode_texts([[_TOKENIZER_SAMPLE]])[0].tolist()
        return replace(fingerprint, settings={**fingerprint.settings, "tokenizer": token_ids})

    def get_state_key(self) -> object:
        """Return a value that compares equal in this process until the model or the caller's steering changes."""
        with self.runtime.activate() as architecture:
            return hash_samples(architecture, self.get_intervention()), self.runtime.snapshot

    def create_session(
        self,
        accuracy: Accuracy = "checkpoint",
        *,
        intervention: Intervention | None = None,
        prefix: IntArray | None = None,
        on_pass: OnPass = ignore_pass,
        keep_on_device: bool = False,
    ) -> Session:
        """Return the engine's interface on token ids. `intervention` defaults to the caller's active one."""
        intervention = self.get_intervention() if intervention is None else intervention
        output_device = self.runtime.architecture.device if keep_on_device else torch.device("cpu")
        return Session(self.runtime, accuracy, intervention, prefix, on_pass, output_device)

    def create_head(self, accuracy: Accuracy = "checkpoint") -> Head:
        return Head(self.runtime, accuracy)

    def score(self, pairs: Iterable[tuple[Prompt, str]]) -> list[float]:
        """Return the summed log-probability of the continuation in each (prompt, continuation).

        A prompt is a string or a list of messages.
        """
        pairs = list(pairs)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise InputError("score takes a list of (prompt, continuation) pairs.")
        requests = self.encoder.encode_prompt_pairs(pairs)
        return self.create_session().score(requests)

    @overload
    def capture(
        self,
        prompts: Iterable[Prompt],
        site: CaptureSite = "blocks",
        *,
        layers: int | Iterable[int] | None = None,
        positions: PooledPositions = "last",
        span: str | Sequence[str] | None = None,
    ) -> Tensor: ...

    @overload
    def capture(
        self,
        prompts: Iterable[Prompt],
        site: CaptureSite = "blocks",
        *,
        layers: int | Iterable[int] | None = None,
        positions: UnpooledPositions,
        span: str | Sequence[str] | None = None,
    ) -> list[Tensor]: ...

    def capture(
        self,
        prompts: Iterable[Prompt],
        site: CaptureSite = "blocks",
        *,
        layers: int | Iterable[int] | None = None,
        positions: PooledPositions | UnpooledPositions = "last",
        span: str | Sequence[str] | None = None,
    ) -> Tensor | list[Tensor]:
        """Return the prompts' activations, computed in float32.

        - `site`: `blocks` gives the residual stream as [prompts, layers + 1, hidden], with the final norm's output
          last. `heads` gives the attention heads' outputs as [prompts, layers, heads, width], with zeros for a layer
          that has no attention. Heads that are narrower than the widest are padded with zeros.
        - `layers`: the layer numbers to keep, from 1. An integer drops that axis.
        - `positions`: `last`, `mean` or an index gives one tensor. `all`, a list of indices or a slice gives a tensor
          for each prompt, whose first axis is its tokens.
        - `span`: a text, or one for each prompt. `positions` then refers to the tokens of its last occurrence.
        """
        check_choice("site", site, CaptureSite)
        requests = self._create_requests(prompts)
        check_prompts(requests)
        selected = select_positions(self.encoder, requests, positions, span)
        is_pooled = positions != "all" if isinstance(positions, str) else is_scalar(positions)
        average = isinstance(positions, str) and positions == "mean"
        session = self.create_session("float32")
        values = capture_tokens(session, self.runtime.architecture, requests, site, layers, selected, average)
        return values if is_pooled else list(values.split(list(map(len, selected))))

    def find_positions(self, prompt: Prompt, span: str) -> list[int]:
        """Return the positions of the tokens of the last occurrence of `span`, for an `Intervention`."""
        (request,) = self._create_requests([prompt])
        return list(find_span(self.encoder, request.ids, span, "the prompt"))

    def lens(self, blocks: Tensor, tokens: Sequence[int]) -> Tensor:
        """Apply the logit lens: decode the `blocks` from `capture` with the final norm and the output head.

        Returns the probabilities of the token ids `tokens`, as [prompts, layers + 1, tokens].
        """
        return self.create_head("float32").apply_lens(blocks, tokens)

    def generate(
        self, prompts: Iterable[Prompt], *, chat: bool = False, **options: Unpack[DecodingOptions]
    ) -> list[str]:
        """Return each prompt's continuation. With `chat`, a string is sent as a user message."""
        requests, decoding = self._create_requests(prompts, chat), Decoding(**options)
        return list(map(self.encoder.decode, self.create_session().generate(requests, decoding).tokens))

    def stream(self, prompt: Prompt, *, chat: bool = False, **options: Unpack[DecodingOptions]) -> Iterator[str]:
        """Return an iterator over the text fragments of one prompt's continuation. The options are as in `generate`.

        It uses the steering that is active at this call, even if it is consumed after the `apply` block.
        """
        (request,), decoding = self._create_requests([prompt], chat), Decoding(**options)
        return self._iterate_fragments(self.create_session().stream(request, decoding))

    def _iterate_fragments(self, steps: Iterator[list[int]]) -> Iterator[str]:
        text, emitted_length = "", 0
        for tokens in steps:
            text = self.encoder.decode(tokens)
            # A character whose bytes span several tokens decodes as a replacement character until it is complete.
            if fragment := text.rstrip(_REPLACEMENT_CHARACTER)[emitted_length:]:
                emitted_length += len(fragment)
                yield fragment
        if text[emitted_length:]:
            yield text[emitted_length:]

    def _create_requests(self, prompts: Iterable[Prompt], chat: bool = False) -> list[Request]:
        if isinstance(prompts, str):
            raise InputError("Give a list of prompts, not one string.")
        prompts = list(prompts)
        if any(isinstance(prompt, Mapping) for prompt in prompts):
            raise InputError("Each prompt is a string or a list of messages, so one conversation is [[message, ...]].")
        if chat:
            prompts = [
                [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt for prompt in prompts
            ]
        return list(map(Request, self.encoder.encode_prompts(prompts)))


_reopened_models: dict[tuple[tuple[str, Any], ...], LanguageModel] = {}


def _reopen_model(arguments: tuple[tuple[str, Any], ...], intervention: Intervention) -> LanguageModel:
    if arguments not in _reopened_models:
        _reopened_models.clear()
        release_memory()
        _reopened_models[arguments] = LanguageModel(**dict(arguments))
    lm = _reopened_models[arguments]
    if not intervention.edits:
        return lm
    steered_lm = object.__new__(LanguageModel)  # shares the weights, and is steered for its whole lifetime
    vars(steered_lm).update(vars(lm), _runtime=lm.runtime, _model=lm.model, scope=InterventionScope(intervention))
    return steered_lm


def _check_model_object(model: Any, tokenizer: Any, device: str | None) -> None:
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise InputError(f"A {type(model).__name__} is not a causal language model. Use AutoModelForCausalLM.")
    check_causal(model.config, type(model).__name__)
    if tokenizer is None:
        raise InputError("A model object needs its tokenizer: truthshift.load(model, tokenizer).")
    model_device = get_execution_device(model)
    if device not in (None, "auto", SPREAD) and select_device(device).type != model_device.type:
        raise InputError(f"The model is on {model_device}, not {device}. Move it with model.to({device!r}) first.")
