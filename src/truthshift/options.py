"""Option types and defaults that the library and the CLI share. `--help` imports this module, so it stays light."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from operator import index
from pathlib import Path
from typing import Any, Final, Literal, TypeAlias, TypedDict, get_args

from truthshift.errors import InputError, Option, OptionError

AnyPath: TypeAlias = str | os.PathLike[str]
Precision = Literal["auto", "float32"]
Pairing = Literal["balanced", "matched", "independent"]
Language = Literal["en", "de", "es", "fr", "zh"]
Positions = Literal["all", "answer"]
Method = Literal["iti", "learned"]
Direction = Literal["mass-mean", "probe", "ccs", "random"]
Selection = Literal["top", "all", "pointwise"]
Format = Literal["hf", "hf-exact", "lora", "peft", "gguf"]

PRECISION: Final[Precision] = "auto"
PAIRING: Final[Pairing] = "balanced"
LANGUAGE: Final[Language] = "en"
POSITIONS: Final[Positions] = "all"
METHOD: Final[Method] = "iti"
DIRECTION: Final[Direction] = "mass-mean"
SELECTION: Final[Selection] = "top"
MAX_KL: Final = 0.3
#: The budget of KL on the model's own replies, as a fraction of `max_kl`.
REPLY_KL_FRACTION: Final = 0.5
PRIMER: Final = "auto"
CHECK_MODEL: Final = "HuggingFaceTB/SmolLM2-360M-Instruct"
JUDGE: Final = "small"
TRANSFER_SAMPLE: Final = 1000
NEW_TOKENS: Final = 128
SEED: Final = 0
DEFAULT_CONTROL: Final = "shuffle"
DATA_VARIABLE: Final = "TRUTHSHIFT_DATA"
LABEL_MEANINGS: Final = {"true": True, "false": False, "none": None}


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions`, as keyword arguments."""

    columns: Mapping[str, str]
    labels: Mapping[str, Any]
    limit: int | None
    sample: int | None
    skip_bad_rows: bool
    data_dir: AnyPath | None


class PromptKeywords(TypedDict, total=False):
    """The keys of a dict passed as `prompt`, which sets how a claim is shown to the model. None selects a default."""

    #: A template's file or text, with `{claim}`, `{context}`, and either `{choices}` and `{letter}`, or
    #: `{answer_word}`. Default: the built-in prompt of `language`.
    template: AnyPath | None
    #: Selects the built-in prompt, and the defaults of `answer_words` and `missing_context`.
    language: Language | None
    #: The words for true and for false, as a pair or a comma-separated list.
    answer_words: str | Sequence[str] | None
    #: Fills `{context}` in the prompts without context.
    missing_context: str | None
    #: Send the filled template as a user message, through the model's chat template.
    chat: bool | None
    #: The system message, with `chat`.
    system_prompt: str | None


#: The `prompt` parameter: a template's file or text, or all the options.
PromptSource: TypeAlias = AnyPath | PromptKeywords


class FitKeywords(ReadKeywords, total=False):
    """The fields of `ReadOptions` and of `FitOptions` except `seed`. None selects a field's default."""

    method: Method | None
    max_kl: float | None
    heads: int | None
    alpha: float | None
    direction: Direction | None
    selection: Selection | None
    steps: int | None


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a data set. Every function that reads one takes these fields as keyword arguments."""

    #: Maps a role, such as `claim` or `question`, to the name of its column. "" disables the role.
    columns: Mapping[str, str] = field(default_factory=dict)
    #: Maps a label value, such as `Half True`, to True, False, or None for unlabelled.
    labels: Mapping[str, bool | None] = field(default_factory=dict)
    #: Read only this many rows, from the start.
    limit: int | None = None
    #: Read only a random sample of this many rows.
    sample: int | None = None
    #: Skip and list invalid rows, instead of raising an error.
    skip_bad_rows: bool = False
    #: A directory with the built-in data sets' source files, instead of the hub. Default: `$TRUTHSHIFT_DATA`.
    data_dir: AnyPath | None = None

    def __post_init__(self) -> None:
        directory = self.data_dir or os.environ.get(DATA_VARIABLE)
        object.__setattr__(self, "data_dir", Path(directory).expanduser() if directory else None)
        for text, meaning in self.labels.items():
            if str(meaning).lower() not in LABEL_MEANINGS and meaning not in (0, 1):
                raise OptionError("labels", {text: meaning}, "is invalid: a label means true, false or none.")
        labels = {text: LABEL_MEANINGS.get(str(meaning).lower(), meaning) for text, meaning in self.labels.items()}
        object.__setattr__(self, "labels", labels)
        for name in ("limit", "sample"):
            check_count(name, getattr(self, name))


@dataclass(frozen=True)
class FitOptions:
    """Options for fitting steering. `fit` and `evaluate` take these fields as keyword arguments."""

    #: `iti` (Inference-Time Intervention) shifts the heads whose activations best separate true from false answers.
    #: `learned` trains the offsets by gradient descent. If it is omitted, `fit` selects it by the data.
    method: Method = METHOD
    #: The limit on KL(unsteered ‖ steered) per token of plain text. A lower limit gives weaker steering.
    max_kl: float = MAX_KL
    #: K, the number of steered attention heads. With None, `iti` searches for it and `learned` steers all heads.
    heads: int | None = None
    #: For `iti`: α, the offsets' size in standard deviations of the activations. None searches for it, and a value
    #: skips the regression checks.
    alpha: float | None = None
    #: For `iti`: each head's direction. `mass-mean` is the mean true activation minus the mean false one, `probe` is
    #: the logistic probe's weights, and `ccs` is Contrast-Consistent Search.
    direction: Direction = DIRECTION
    #: For `iti`: steer the K heads with the most accurate probes (`top`), every head (`all`), or the dimensions with
    #: the largest weights in one probe over all heads (`pointwise`).
    selection: Selection = SELECTION
    #: The seed of the data split and of every other random choice.
    seed: int = SEED
    #: For `learned`: the number of gradient steps, which sets the fit's duration. None selects it by the data's size.
    steps: int | None = None

    def __post_init__(self) -> None:
        check_count("heads", self.heads)
        check_count("steps", self.steps)
        check_seed(self.seed)
        conversions = (("heads", index), ("steps", index), ("seed", index), ("alpha", float), ("max_kl", float))
        for name, convert in conversions:
            if getattr(self, name) is not None:  # JSON can't store numpy's numbers
                object.__setattr__(self, name, convert(getattr(self, name)))
        for name, literal_type in (("method", Method), ("direction", Direction), ("selection", Selection)):
            check_choice(name, getattr(self, name), literal_type)
        if not 0 < self.max_kl < math.inf:
            raise OptionError("max_kl", self.max_kl, "must be a finite number above 0.")
        if self.alpha is not None and not math.isfinite(self.alpha):
            raise OptionError("alpha", self.alpha, "must be a finite number.")
        if self.heads and self.selection == "all":
            raise OptionError("selection", "all", f"steers every head, so omit {Option('heads')}.")
        if self.method != "learned" and self.steps:
            raise OptionError("steps", self.steps, f"applies only to {Option('method', 'learned')}.")
        if self.method != "iti" and (self.alpha, self.direction, self.selection) != (None, DIRECTION, SELECTION):
            names = f"{Option('alpha')}, {Option('direction')} and {Option('selection')}"
            raise InputError(f"{names} apply only to {Option('method', 'iti')}.")


def split_fit_keywords(keywords: FitKeywords) -> tuple[dict[str, Any], ReadOptions]:
    """Return the fields of `FitOptions` that are set, and the `ReadOptions`."""
    others: dict[str, Any] = dict(keywords)
    fit_keywords = {
        name: others.pop(name, None) for name in FitKeywords.__annotations__.keys() - ReadKeywords.__annotations__
    }
    return {name: value for name, value in fit_keywords.items() if value is not None}, ReadOptions(**others)


def check_count(parameter: str, value: int | None) -> None:
    if value is not None and not (isinstance(value, Integral) and value >= 1):
        raise OptionError(parameter, value, "must be an integer of at least 1.")


def check_seed(seed: int) -> None:
    if not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise OptionError("seed", seed, "must be an integer from 0 to 2**63 - 1.")


def check_choice(parameter: str, value: object, literal_type: Any) -> None:
    if value not in get_args(literal_type):
        raise OptionError(parameter, value, f"must be {' or '.join(get_args(literal_type))}.")


def split_names(parameter: str, value: str | Sequence[str]) -> list[str]:
    """Parse a comma-separated list or a sequence of strings, none of which may be empty."""
    names = value.split(",") if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not all(isinstance(name, str) and name.strip() for name in names):
        raise OptionError(parameter, value, "must be a list of non-empty strings, or one comma-separated string.")
    return [name.strip() for name in names]


def parse_names(parameter: str, value: str | Sequence[str], known_names: Collection[str]) -> list[str]:
    """Parse a comma-separated list or a sequence of names, `all` or `none`. The result is ordered as `known_names`."""
    names = {name.strip().lower() for name in (value.split(",") if isinstance(value, str) else value)} - {""}
    if names == {"none"}:
        return []
    if unknown_names := names - {*known_names, "all"}:
        choices = ", ".join(known_names)
        raise OptionError(parameter, min(unknown_names), f"is unknown. Pass a list of {choices}, or all, or none.")
    return [name for name in known_names if name in names or "all" in names]
