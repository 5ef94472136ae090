"""The command of studies."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

import truthshift
from truthshift.errors import TruthshiftError
from truthshift.flags import TrustRemoteCodeFlag, hide_loading_progress


def study(
    file: Annotated[
        Path,
        typer.Argument(metavar="STUDY.toml", help="A TOML file that lists the models and the jobs to run on each."),
    ],
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="The output directory. Repeat the command to resume the study.")
    ],
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run on the Ray cluster at this address. local starts a cluster on this machine."
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="The number of model replicas, with --ray.", show_default="one per GPU"),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option("--dry-run", help="Validate the input, print the estimated tokens, memory and time, and exit."),
    ] = False,
    trust_remote_code: TrustRemoteCodeFlag = False,
) -> None:
    """Run a grid of models, jobs and data sets from a TOML file.

    Each combination (a cell) gets its own run directory, and one report covers them all. Finished cells are skipped. If
    a cell fails, the others still run, and the exit status is 1.
    """
    hide_loading_progress()
    result = truthshift.study(
        file, out, ray=ray, workers=workers, dry_run=dry_run, trust_remote_code=trust_remote_code, progress=True
    )
    _print_cells(result.cells, result.report)
    if failed_count := int((result.cells["status"] == "failed").sum()):
        raise TruthshiftError(
            f"{failed_count} of {len(result.cells)} cells failed. The same command tries only those again."
        )


def _print_cells(cells: Any, report_path: Path | None) -> None:
    from truthshift.reports.formatting import format_count
    from truthshift.reports.terminal import print_table

    table = cells[["folder", "status"]].set_axis(["Cell", "Status"], axis=1)
    footers = [f"Report: {report_path}"] if report_path else []
    if "tokens" in cells:
        columns = {"Tokens": ("tokens", 1, ",.0f"), "GB": ("gigabytes", 1, ".1f"), "Minutes": ("seconds", 60, ",.1f")}
        for heading, (name, unit, spec) in columns.items():
            table[heading] = ["" if math.isnan(value) else format(value / unit, spec) for value in cells[name]]
        minutes = cells["seconds"].sum() / 60
        duration = f"{minutes:.1f} minutes" if minutes < 60 else f"{minutes / 60:,.1f} hours"
        footers.append(f"In all, about {cells['tokens'].sum():,.0f} tokens and {duration} on this machine's device.")
    print_table(format_count(len(cells), "cell"), table, *footers)


COMMANDS = (study,)
