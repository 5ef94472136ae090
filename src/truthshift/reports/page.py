"""The model of every report page: a headline, findings, sections of charts and tables, listings, and settings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import pandas as pd

from truthshift.reports import charts
from truthshift.reports.items import ReportItem
from truthshift.reports.listing import Listing
from truthshift.reports.rendering import render_template
from truthshift.runs.manifest import Manifest, get_public_name, get_run_title


@dataclass(frozen=True)
class ReportPage:
    heading: str
    title: str
    #: Run title -> its manifest.
    manifests: Mapping[str, Manifest]
    #: The main finding, in one or two sentences that need no knowledge of truthshift. The page opens with it.
    headline: str
    #: The findings with their intervals, which the terminal prints too.
    findings: Sequence[str]
    guide: str
    sections: Mapping[str, Sequence[ReportItem]]
    listings: Sequence[Listing] = ()
    #: Notes in addition to the manifests'.
    notes: Sequence[str] = ()
    #: The names of the items that the terminal shows too.
    printed_items: Sequence[str] = ()
    #: For a page over several runs: the pairing and the rows that its items show.
    view: str = ""
    #: A template that extends page.html, by its path in the package, and its variables.
    template: str = "page.html"
    variables: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def create(
        cls,
        heading: str,
        manifest: Manifest,
        headline: str,
        findings: Sequence[str],
        guide: str,
        sections: Mapping[str, Sequence[ReportItem]],
    ) -> "ReportPage":
        """Return the page of one run."""
        title = get_run_title(manifest)
        sections = {name: [replace(item, subtitles=[title]) for item in items] for name, items in sections.items()}
        return cls(heading, title, {title: manifest}, headline, findings, guide, sections)

    @property
    def items(self) -> list[ReportItem]:
        return list(chain(*self.sections.values()))

    def render_html(self) -> str:
        notes = [note for manifest in self.manifests.values() for note in manifest["notes"]]
        variables = {
            "charts": {item.name: item.create_figure() for item in self.items if item.is_chart},
            "notes": list(dict.fromkeys([*notes, *self.notes])),
            "settings": {title: _format_settings(manifest) for title, manifest in self.manifests.items()},
        }
        return render_template(self.template, {"page": self, **variables, **self.variables})


def arrange_sections(items: Iterable[ReportItem], layout: Mapping[str, Sequence[str]]) -> dict[str, list[ReportItem]]:
    """`layout` maps a heading to item names. Missing items and empty sections are omitted."""
    by_name = {item.name: item for item in items}
    sections = {heading: [by_name[name] for name in names if name in by_name] for heading, names in layout.items()}
    return {heading: section for heading, section in sections.items() if section}


def create_chart_item(name: str, title: str, caption: str, data: pd.DataFrame, chart: Any, **size: int) -> ReportItem:
    chart = chart.properties(data=charts.create_inline_data(data), **(charts.FIGURE_SIZE | size))
    return ReportItem(name, title, caption, data, charts.create_specification(chart))


def _format_settings(manifest: Manifest) -> dict[str, str]:
    values = {"data": manifest["data"], **manifest["settings"], "model revision": manifest["model_revision"]}
    values |= {"model": get_public_name(manifest["settings"]["model"]), **manifest["engine"]}
    values["seconds"] = [f"{phase} {seconds:.1f}" for phase, seconds in manifest["seconds"].items()]
    values["versions"] = [f"{name} {number}" for name, number in manifest["versions"].items()]
    return {
        name.replace("_", " "): (", ".join(map(str, value)) or "none") if isinstance(value, list) else str(value)
        for name, value in values.items()
        if value is not None
    }
