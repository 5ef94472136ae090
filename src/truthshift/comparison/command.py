"""The command `report`."""

from pathlib import Path
from typing import Annotated

import typer

import truthshift
from truthshift.comparison.options import BANDS, Bands
from truthshift.options import PAIRING, Pairing


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run directories or study directories.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The HTML file to write.")],
    pairing: Annotated[
        Pairing,
        typer.Option(
            help="How the two orders of the True and False choices are combined: balanced averages the vectors, "
            "matched averages the measures, and independent draws random orders, as the paper does."
        ),
    ] = PAIRING,
    followed: Annotated[
        bool,
        typer.Option(
            "--followed",
            help="Keep only the rows where the model argued the side that it was told to, as the paper does.",
        ),
    ] = False,
    bands: Annotated[
        Bands,
        typer.Option(help="The error bands of the curves by layer: 95% confidence intervals, or one standard error."),
    ] = BANDS,
    save: Annotated[
        str,
        typer.Option(
            metavar="FORMATS",
            help="Also save the charts and tables in the directory FILE-files, in these comma-separated formats: "
            "svg, pdf, png, csv, md, tex; or all.",
        ),
    ] = "none",
) -> None:
    """Combine finished runs into one HTML report.

    The charts and tables are laid out and numbered as in the two papers. Loads no model.
    """
    page, *files = truthshift.report(runs, out, pairing=pairing, followed_only=followed, bands=bands, save=save)
    print(f"Report: {page}" + (f"\nCharts and tables: {files[0].parent}" if files else ""))


COMMANDS = (report,)
