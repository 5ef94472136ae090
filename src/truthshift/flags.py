"""The arguments and options that several commands share."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import truthshift
from truthshift.errors import InputError
from truthshift.flag_groups import FlagGroup
from truthshift.options import DATA_VARIABLE, LABEL_MEANINGS, LANGUAGE, PRECISION, SEED, Language, Precision

ClaimsArgument = Annotated[
    str,
    typer.Argument(
        metavar="CLAIMS",
        help="A file (CSV, TSV, JSON, JSON Lines, Parquet, xlsx) with the columns claim and context, "
        "a hub data set as OWNER/NAME[:CONFIG[:SPLIT]], or a built-in name such as example or druid-politifact.",
    ),
]
ModelFlag = Annotated[str, typer.Option(metavar="M", help="The model: a Hugging Face hub name or a local directory.")]
OutFlag = Annotated[
    Path,
    typer.Option(
        metavar="RUN", help="The run directory, for the tables and report.html. Repeat the command to resume the run."
    ),
]
LimitFlag = Annotated[int | None, typer.Option(metavar="N", help="Read only the first N rows.")]
SampleFlag = Annotated[int | None, typer.Option(metavar="N", help="Read only a random sample of N rows.")]
ColumnFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ROLE=NAME",
        help="Read a role from another column, as in claim=Statement. An empty NAME disables the role. Repeatable.",
    ),
]
LabelFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="TEXT=true|false|none",
        help="Map a label value to true, false or unlabelled, as in 'Half True=none'. Repeatable.",
    ),
]
SkipBadRowsFlag = Annotated[
    bool, typer.Option("--skip-bad-rows", help="Skip and list invalid rows, instead of exiting with an error.")
]
SteeringFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Apply the steering in this file, which the fit command wrote.")
]
SeedFlag = Annotated[int, typer.Option(metavar="N", help="The seed of every random choice.")]
DeviceFlag = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="cpu, cuda, cuda:N, mps, or spread (split the model over several GPUs). auto selects the "
        "accelerator if there is one.",
    ),
]
PrecisionFlag = Annotated[
    Precision,
    typer.Option(
        help="auto computes in the checkpoint's dtype, and in float32 where activations are subtracted. float32 "
        "computes everything in float32."
    ),
]
MemoryFlag = Annotated[
    float | None,
    typer.Option(
        metavar="GB",
        help="The memory limit for the key-value cache and one forward pass, excluding the weights.",
        show_default="by device; 2 on a CPU",
    ),
]
RevisionFlag = Annotated[str | None, typer.Option(metavar="REV", help="The model's branch, tag or commit on the hub.")]
TrustRemoteCodeFlag = Annotated[
    bool, typer.Option("--trust-remote-code", help="Allow the model's repository to run its own Python code.")
]
DataDirFlag = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Read the built-in data sets' source files from this directory, instead of downloading them.",
        show_default=f"${DATA_VARIABLE}",
    ),
]


def _collect_read_options(
    limit: LimitFlag = None,
    sample: SampleFlag = None,
    column: ColumnFlag = None,
    label: LabelFlag = None,
    skip_bad_rows: SkipBadRowsFlag = False,
    data_dir: DataDirFlag = None,
    seed: SeedFlag = SEED,
) -> dict[str, Any]:
    options = {"limit": limit, "sample": sample, "skip_bad_rows": skip_bad_rows, "data_dir": data_dir, "seed": seed}
    return parse_mappings(column, label) | options


def _collect_prompt_options(
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|TEXT",
            help="A template that replaces the built-in prompt, with the placeholders {claim}, {context}, and "
            "either {choices} and {letter}, or {answer_word}.",
        ),
    ] = None,
    language: Annotated[
        Language | None,
        typer.Option(help="The language of the built-in prompt and of the answer words.", show_default=LANGUAGE),
    ] = None,
    answer_words: Annotated[
        str | None,
        typer.Option(
            metavar="TRUE,FALSE", help="The words that replace True and False as the two choices, such as Yes,No."
        ),
    ] = None,
    missing_context: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text that fills {context} in the prompts without context.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each prompt as a user message, through the model's chat template.")
    ] = False,
    system_prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message for --chat.")] = None,
) -> dict[str, Any] | str | None:
    options = {"template": prompt, "language": language, "answer_words": answer_words}
    keywords = options | {"missing_context": missing_context, "chat": chat or None, "system_prompt": system_prompt}
    keywords = {name: value for name, value in keywords.items() if value is not None}
    return keywords if keywords.keys() - {"template"} else prompt


def parse_mappings(columns: list[str] | None, labels: list[str] | None) -> dict[str, Any]:
    """Return the keywords `columns` and `labels`."""
    for pair in columns or ():
        if "=" not in pair:
            raise InputError(f"--column takes ROLE=NAME, such as claim=Statement, not {pair!r}.")
    label_parts = [pair.rpartition("=") for pair in labels or ()]
    for text, separator, meaning in label_parts:
        if not separator or meaning.lower() not in LABEL_MEANINGS:
            raise InputError(f"--label takes TEXT=true, TEXT=false or TEXT=none, not {text + separator + meaning!r}.")
    return {"columns": dict(pair.split("=", 1) for pair in columns or ()), "labels": {t: m for t, _, m in label_parts}}


def open_model(
    model: ModelFlag,
    device: DeviceFlag = "auto",
    precision: PrecisionFlag = PRECISION,
    memory: MemoryFlag = None,
    revision: RevisionFlag = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
) -> "truthshift.LanguageModel":
    """The weights stay on disk until the input has been checked."""
    hide_loading_progress()
    return truthshift.LanguageModel(
        model, device=device, precision=precision, memory=memory, revision=revision, trust_remote_code=trust_remote_code
    )


def hide_loading_progress() -> None:
    from transformers.utils import logging as transformers_logging

    if not sys.stderr.isatty():
        transformers_logging.disable_progress_bar()


#: The keywords of `ReadOptions`, and the seed.
ReadFlags = Annotated[dict[str, Any], FlagGroup(_collect_read_options)]
#: The `prompt` keyword.
PromptFlag = Annotated[Any, FlagGroup(_collect_prompt_options)]
ModelFlags = Annotated["truthshift.LanguageModel", FlagGroup(open_model)]
