"""The public functions over several runs. They need no model."""

from collections.abc import Sequence
from pathlib import Path

import altair as alt
import pandas as pd

from truthshift.comparison.options import BANDS, Bands, View
from truthshift.comparison.page import create_comparison_page
from truthshift.comparison.saved_files import replace_saved_files
from truthshift.comparison.significance import compare_paired
from truthshift.comparison.sources import Runs, open_runs
from truthshift.errors import InputError, OptionError
from truthshift.features.geometry.result import Run
from truthshift.formats import REPORT_MARKER
from truthshift.options import PAIRING, AnyPath, Pairing, parse_names
from truthshift.reports.items import SAVE_FORMATS
from truthshift.runs.files import write_atomically


def compare(
    first: Run | AnyPath, second: Run | AnyPath, *, pairing: Pairing = PAIRING, followed_only: bool = False
) -> pd.DataFrame:
    """Test the difference between two geometry runs at the final layer, paired by claim.

    Returns a row each for θ and the magnitude, with the mean of `first` − `second`, its 95% confidence interval and a
    two-sided Wilcoxon `p`. `pairing` and `followed_only` are as in `Run.analysis`. Raises `InputError` if the runs have
    no claim in common.
    """
    runs = (run if isinstance(run, Run) else Run.open(run) for run in (first, second))
    analyses = [run.analysis(pairing, followed_only) for run in runs]
    if analyses[0].by_claim.index.intersection(analyses[1].by_claim.index).empty:
        raise InputError("The two runs have no claim in common.")
    return compare_paired(analyses[0].by_claim, analyses[1].by_claim, analyses[0].seed)


def report(
    runs: Runs,
    out: AnyPath,
    *,
    pairing: Pairing = PAIRING,
    followed_only: bool = False,
    bands: Bands = BANDS,
    save: str | Sequence[str] = (),
) -> list[Path]:
    """Combine finished runs into one HTML report at `out`. Return the paths written, with `out` first.

    - `runs`: result objects, run directories or study directories.
    - `pairing`, `followed_only`: as in `Run.analysis`.
    - `bands`: the error bands of the curves by layer: 95% confidence intervals, or one standard error.
    - `save`: formats in which to also write each chart (`svg`, `pdf`, `png`) and table (`csv`, `md`, `tex`), or `all`.
      For `paper.html` they go into the directory `paper-files`.

    Raises `OptionError` if `out` exists and is not a truthshift report.
    """
    path, save_formats = Path(out).expanduser(), parse_names("save", save, SAVE_FORMATS)
    if path.suffix.lower() not in (".html", ".htm"):
        raise OptionError("out", path, "must end in .html.")
    if path.exists() and (path.is_dir() or REPORT_MARKER not in path.read_bytes()[:1000]):
        raise OptionError("out", path, "exists, and this command did not write it. Choose another name.")
    page = create_comparison_page(open_runs(runs), View(pairing, followed_only, bands))
    directory = path.with_name(f"{path.stem}-files")
    files = {
        name: content for item in page.items for name, content in item.create_files(save_formats, page.view).items()
    }
    if files:
        replace_saved_files(directory, files)
    write_atomically(path, page.render_html())
    return [path, *(directory / name for name in files)]


def create_chart(
    runs: Runs, name: str = "figure-4", *, pairing: Pairing = PAIRING, followed_only: bool = False, bands: Bands = BANDS
) -> alt.Chart | alt.LayerChart | alt.FacetChart:
    """Return one chart of `report` as an Altair chart, to display, restyle or save.

    `name` is the stem of the chart's saved file, such as `theta-by-depth`. An unknown `name` raises an `OptionError`
    that lists the available ones. The other parameters are as in `report`.
    """
    page = create_comparison_page(open_runs(runs), View(pairing, followed_only, bands))
    specs = {item.name: item.create_figure() for item in page.items if item.is_chart}
    if name not in specs:
        raise OptionError("name", name, f"is not a chart of these runs. They have: {', '.join(specs) or 'none'}.")
    spec = specs[name]
    chart_type = alt.FacetChart if "facet" in spec else alt.LayerChart if "layer" in spec else alt.Chart
    return chart_type.from_dict(spec, validate=False)
