"""The command of the audit."""

from typing import Annotated

import typer

import truthshift
from truthshift.flags import ModelFlags, OutFlag, ReadFlags


def audit(
    claims: Annotated[
        str,
        typer.Argument(
            metavar="CLAIMS",
            help="A file or data set with the columns claim and context, or a RAG log with the columns question, "
            "answer (one sentence) and contexts.",
        ),
    ],
    options: ReadFlags,
    lm: ModelFlags,
    out: OutFlag,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The calibration that converts activations to scores: an earlier run's calibration.safetensors, or "
            "default for the one fitted on built-in examples.",
            show_default="fitted on the stance column if each stance has 20 claims, else default",
        ),
    ] = None,
    joint: Annotated[
        bool,
        typer.Option(
            help="Also score each claim's passages together, and with each one left out. Takes several times as long."
        ),
    ] = True,
) -> None:
    """Score how each retrieved passage moves the model's belief.

    Each passage gets a shift, which is positive if it moves the model toward believing the claim, and a verdict:
    agrees, conflicts, informs or no-effect. Needs no labels.
    """
    from truthshift.reports.terminal import print_page

    run = truthshift.audit(lm, claims, out, calibration=calibration, joint=joint, progress=True, **options)
    print_page(run.page, out)


COMMANDS = (audit,)
