"""The command `probe`."""

from typing import Annotated

import typer

import truthshift
from truthshift.flags import ClaimsArgument, ModelFlags, OutFlag, PromptFlag, ReadFlags
from truthshift.formats import REPORT_FILE


def probe(
    claims: ClaimsArgument,
    options: ReadFlags,
    lm: ModelFlags,
    out: OutFlag,
    test: Annotated[
        str | None, typer.Option(metavar="CLAIMS", help="A second data set on which to test the trained probes.")
    ] = None,
    probes: Annotated[
        str,
        typer.Option(
            metavar="KINDS",
            help="The classifiers to train, comma-separated: logistic, svm, mass-mean (the nearer class mean), mlp; "
            "or all.",
        ),
    ] = "all",
    prompt: PromptFlag = None,
) -> None:
    """Train a true/false classifier on each layer's activations.

    Reports each classifier's held-out accuracy by layer, with a shuffled-label control. CLAIMS needs a label column,
    and its context column is optional.
    """
    from truthshift.features.probe.page import create_best_layer_table
    from truthshift.reports.terminal import print_table
    from truthshift.runs.manifest import get_run_title

    run = truthshift.probe(lm, claims, out, test=test, probes=probes, prompt=prompt, progress=True, **options)
    title = f"{get_run_title(run.manifest)}\nAccuracy at each probe's best layer (95% interval)"
    note = "Shuffled is the control's accuracy at its own best layer."
    print_table(title, create_best_layer_table(run.accuracy), note, f"Report: {out / REPORT_FILE}")


COMMANDS = (probe,)
