"""The report over many runs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from truthshift.comparison.digest import Digest, Entry, disambiguate_names
from truthshift.comparison.evaluations import ITI_GUIDE, create_evaluation_overviews, is_iti_evaluation, number_iti_item
from truthshift.comparison.figures import create_paper_figures
from truthshift.comparison.findings import create_headline, list_findings
from truthshift.comparison.options import View
from truthshift.comparison.pooling import POOLED_SEEDS
from truthshift.comparison.tables import create_paper_tables
from truthshift.errors import Option
from truthshift.features.geometry.result import Run
from truthshift.features.probe.result import ProbeRun
from truthshift.jobs.result import Result
from truthshift.reports.formatting import format_count
from truthshift.reports.items import ReportItem
from truthshift.reports.page import ReportPage, arrange_sections

# Heading -> its items, in the order of the paper's argument.
_SECTIONS = {
    "The data": ("table-1",),
    "Direction": (
        "figure-4",
        "theta-by-depth",
        "theta",
        "phases",
        "answer-share",
        "pairs",
        "length",
        "length-correlation",
    ),
    "Magnitude": ("table-2", "figure-5", "magnitude-by-depth", "figure-6", "table-6"),
    "Relevant against random context": (
        "table-3",
        "table-4",
        "table-5",
        "table-7",
        "table-8",
        "table-9",
        "figure-7",
        "figure-8",
    ),
    "Probes and the logit lens": ("figure-9", "figure-10"),
    "Steering": ("steered-geometry", "steering", "iti-table-2"),
    "Run by run": ("figure-11", "figure-12", "table-10"),
}
_GUIDE = (
    "Figures and tables are numbered as in “How Context Shapes Truth” (arXiv 2601.06599). Brackets are 95% "
    "intervals with the claim as the unit."
)
_POOLING_GUIDE = "Runs that differ only in their seed are pooled, and count as one run."
# The charts that are the same for every pairing and selection of rows.
_ITEMS_WITHOUT_VIEW = ("figure-8", "figure-9")
# An item that may be missing -> what it needs.
_MISSING_ITEM_HINTS = {
    "table-3": "Tables 3–5 and 7–9 and Figures 7 and 8 need a geometry run with {controls}.",
    "table-6": "Table 6 and Figure 6 need a geometry run on labelled claims.",
    "figure-9": "Figure 9 needs a probe run.",
    "figure-10": "Figure 10 needs a geometry run with {lens}.",
}


def create_comparison_page(runs: Iterable[Result], view: View) -> ReportPage:
    """Geometry and probe runs are laid out as in the paper. Each other run contributes the items of its own page."""
    directory_names: dict[Result, str] = {}

    def iterate_entries() -> Iterator[Entry]:
        for index, run in enumerate(runs, 1):
            name = run.path.name if run.path else f"run {index}"
            if isinstance(run, Run):
                yield Entry(name, run.manifest, run.analysis(view.pairing, view.followed_only))
            elif isinstance(run, ProbeRun):
                yield Entry(name, run.manifest, run.accuracy)
            else:
                directory_names[run] = name

    digest = Digest(iterate_entries())
    other_runs = _assign_titles(directory_names)
    view_name = f"{view.pairing} pairing, {'followed rows only' if view.followed_only else 'all rows'}"
    items = [
        _add_subtitles(replace(item, has_view=True), view_name)
        for item in (*create_paper_figures(digest.tables, view.bands), *create_paper_tables(digest.tables))
    ]
    items += create_evaluation_overviews(other_runs)
    sections = arrange_sections(items, _SECTIONS) | dict(_create_run_sections(other_runs))
    headline, findings = create_headline(digest.tables, other_runs), list_findings(digest.tables, other_runs)
    manifests = digest.manifests | {title: run.manifest for title, run in other_runs.items()}

    heading, title, guides = "Runs side by side", format_count(len(manifests), "run"), []
    if digest.manifests:
        heading, title, names = "How context shapes truth", f"{title}, {view_name}", {item.name for item in items}
        hints = [hint for name, hint in _MISSING_ITEM_HINTS.items() if name not in names]
        guides += [_GUIDE, *(hint.format(controls=Option("controls"), lens=Option("lens", True)) for hint in hints)]
    if any(map(is_iti_evaluation, other_runs.values())):
        guides.append(ITI_GUIDE)
    if any(POOLED_SEEDS in manifest["settings"] for manifest in manifests.values()):
        guides.append(_POOLING_GUIDE)
        view_name += ", seeds pooled"
    return ReportPage(heading, title, manifests, headline, findings, " ".join(guides), sections, view=view_name)


def _assign_titles(directory_names: Mapping[Result, str]) -> dict[str, Result]:
    entries = []
    for run, directory_name in directory_names.items():
        settings = run.manifest["settings"]
        seeds = f", {len(settings[POOLED_SEEDS])} seeds" if POOLED_SEEDS in settings else ""
        entries.append((f"{Path(settings['model']).name} on {run.manifest['data']}{seeds}", "", run, directory_name))
    return dict(zip(disambiguate_names(entries), directory_names, strict=True))


def _create_run_sections(runs: Mapping[str, Result]) -> Iterator[tuple[str, list[ReportItem]]]:
    """Yield each run's title and the items of its page, under names that are unique in the report."""
    has_several_iti_runs = sum(map(is_iti_evaluation, runs.values())) > 1
    for index, (title, run) in enumerate(runs.items(), 1):
        items, suffix = [], f"-run-{index}" if has_several_iti_runs else ""
        for item in run.page.items:
            numbered = number_iti_item(item, suffix) if is_iti_evaluation(run) else None
            renamed = numbered or replace(item, name=f"run-{index}-{item.name}")
            items.append(replace(renamed, title=f"{renamed.title} ({title})", subtitles=[title]))
        yield title, items


def _add_subtitles(item: ReportItem, view_name: str) -> ReportItem:
    """Name the models and data sets of a chart over geometry or probe runs."""
    if not item.is_chart:
        return item
    lines = [
        f"{noun}{'s' if len(names) > 1 else ''}: {'; '.join(names)}"
        for noun, column in (("Model", "model"), ("Data set", "data"))
        if (names := list(item.data.get(column, pd.Series()).unique()))
    ]
    return replace(item, subtitles=lines if item.name in _ITEMS_WITHOUT_VIEW else [*lines, view_name])
