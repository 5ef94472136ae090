"""The commands `geometry`, `prompts` and `describe`."""

import json
from typing import Annotated, Any

import typer

import truthshift
from truthshift.errors import log_notes
from truthshift.flags import (
    ClaimsArgument,
    ColumnFlag,
    DataDirFlag,
    LabelFlag,
    ModelFlag,
    ModelFlags,
    OutFlag,
    PromptFlag,
    ReadFlags,
    RevisionFlag,
    SkipBadRowsFlag,
    SteeringFlag,
    TrustRemoteCodeFlag,
    open_model,
    parse_mappings,
)
from truthshift.options import DEFAULT_CONTROL, ReadOptions

ControlsFlag = Annotated[
    str | None,
    typer.Option(
        metavar="KINDS",
        help="Irrelevant contexts to compare with, comma-separated: char (random letters), word (random words), "
        "salad (grammatical nonsense), wiki (unrelated prose), shuffle (another claim's context); or all, "
        "or none.",
        show_default=DEFAULT_CONTROL,
    ),
]
ExtraContextsFlag = Annotated[
    str | None,
    typer.Option(metavar="COLUMNS", help="Additional context columns to measure and compare, comma-separated."),
]
CorpusFlag = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="The text file or hub data set that the wiki control is sampled from.",
        show_default="WikiText-2",
    ),
]


def geometry(
    claims: ClaimsArgument,
    options: ReadFlags,
    lm: ModelFlags,
    out: OutFlag,
    controls: ControlsFlag = None,
    extra_contexts: ExtraContextsFlag = None,
    corpus: CorpusFlag = None,
    lens: Annotated[
        bool,
        typer.Option(
            "--lens",
            help="Also decode each layer with the output head (the logit lens), and correlate the result with θ and "
            "the magnitude.",
        ),
    ] = False,
    keep_vectors: Annotated[
        bool, typer.Option("--keep-vectors", help="Also store the truth vectors in the run directory.")
    ] = False,
    steering: SteeringFlag = None,
    prompt: PromptFlag = None,
) -> None:
    """Measure how context changes truth vectors, layer by layer.

    A claim's truth vector is the model's activation when it is prompted to argue True, minus that when it is prompted
    to argue False. The report gives the angle θ between the vectors with and without context, and the ratio of their
    norms (the magnitude), for each row's context and for irrelevant controls.
    """
    from truthshift.features.geometry.tables import print_analysis

    options |= {"controls": controls, "corpus": corpus, "lens": lens, "steering": steering, "prompt": prompt}
    options |= {"extra_contexts": extra_contexts or (), "keep_vectors": keep_vectors}
    run = truthshift.geometry(lm, claims, out, progress=True, **options)
    print_analysis(run.analysis(), run.manifest, out)


def prompts(
    claims: ClaimsArgument,
    model: ModelFlag,
    options: ReadFlags,
    controls: ControlsFlag = None,
    extra_contexts: ExtraContextsFlag = None,
    corpus: CorpusFlag = None,
    prompt: PromptFlag = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON line per prompt, with its token ids.")
    ] = False,
    revision: RevisionFlag = None,
    trust_remote_code: TrustRemoteCodeFlag = False,
) -> None:
    """Print the prompts that geometry would run. Loads no weights."""
    from truthshift.features.geometry.api import create_plan_encoder
    from truthshift.reports.console import escape_controls

    lm, seed = open_model(model, revision=revision, trust_remote_code=trust_remote_code), options.pop("seed")
    encoder = create_plan_encoder(
        lm, claims, controls, prompt, corpus, seed, ReadOptions(**options), extra_contexts or ()
    )
    log_notes(encoder.plan.claims.notes)
    layout = "--- row {row}, context {context}, {order}, {selected} selected, {tokens} tokens ---\n{text}\n"
    for record in encoder.iterate_prompts():
        print(json.dumps(record) if as_json else escape_controls(layout.format(tokens=len(record["ids"]), **record)))


def describe(
    claims: ClaimsArgument,
    column: ColumnFlag = None,
    label: LabelFlag = None,
    skip_bad_rows: SkipBadRowsFlag = False,
    data_dir: DataDirFlag = None,
) -> None:
    """Print a data set's size, context length and reading ease.

    The context length is the mean word count, and the reading ease is the mean Flesch score.
    """
    options: dict[str, Any] = parse_mappings(column, label) | {"skip_bad_rows": skip_bad_rows, "data_dir": data_dir}
    for name, value in truthshift.describe(claims, **options).items():
        print(f"{name.replace('_', ' '):14}{round(value, 1)}")


COMMANDS = (geometry, prompts, describe)
