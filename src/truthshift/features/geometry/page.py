"""The report of one geometry run."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from truthshift.features.geometry.analysis import GEOMETRY_MEASURES, PAIRINGS, Analysis
from truthshift.features.geometry.charts import create_geometry_charts, get_subset_name
from truthshift.features.geometry.findings import (
    create_headline,
    has_option_letters,
    list_findings,
    select_included_rows,
)
from truthshift.features.geometry.tables import create_final_table, create_follow_table, create_pair_table
from truthshift.reports.formatting import format_count
from truthshift.reports.listing import IDENTIFIER, LONG_TEXT, Listing, select_id_columns
from truthshift.reports.page import ReportPage
from truthshift.runs.manifest import Manifest

# The page shows this much of a context. The run's rows.parquet has all of it.
_MAX_DISPLAYED_CHARACTERS = 1200
_GUIDE = (
    "A truth vector is the model's activation when it is told to answer True, minus that when it is told to answer "
    "False. θ is the angle between the vectors with and without context, and the magnitude is the ratio of their "
    "lengths. Values are means over rows. Brackets and bands are 95% bootstrap intervals over claims."
)


def create_geometry_page(analyses: list[Analysis], manifest: Manifest) -> ReportPage:
    """Each of `analyses` is a view that the page's menus can select. The page opens with the first."""
    main = analyses[0]
    followed_count = int(main.values("followed")[:, 0, 0].sum())
    analyses = [analysis for analysis in analyses if followed_count or not analysis.followed_only]
    has_labels = main.rows["label"].notna().any()
    measures = tuple(name for name in GEOMETRY_MEASURES if has_labels or name not in ("tc_fnc", "tnc_fc"))
    measures += tuple(main.user_measures)
    views: dict[str, dict[str, Any]] = {
        _get_view_key(analysis): {
            "headline": create_headline(analysis),
            "findings": list_findings(analysis),
            "final_table": create_final_table(analysis, measures),
            "pair_table": create_pair_table(analysis) if analysis.has_user_comparisons else None,
        }
        for analysis in analyses
    }
    heading, view = "How context moves the truth vector", views[_get_view_key(main)]
    page = ReportPage.create(heading, manifest, view["headline"], view["findings"], _GUIDE, {})
    figures = {item.name: replace(item, subtitles=[page.title]) for item in create_geometry_charts(analyses, measures)}
    variables = {
        "pairings": PAIRINGS,
        "has_letters": has_option_letters(main),
        "views": views,
        "user_measures": main.user_measures,
        "follow_table": create_follow_table(main),
        "followed_count": followed_count,
        "figures": figures,
        "charts": {name: item.create_figure() for name, item in figures.items()},
    }
    sizes = {"row": len(main.rows), "claim": len(np.unique(main.claims)), "block": main.layers - 1}
    return replace(
        page,
        title=f"{page.title} · {', '.join(format_count(size, noun) for noun, size in sizes.items())}",
        listings=[_create_claim_listing(analyses)],
        template="features/geometry/page.html",
        variables=variables,
    )


def _get_view_key(analysis: Analysis) -> str:
    return f"{analysis.pairing}/{get_subset_name(analysis)}"


def _create_claim_listing(analyses: list[Analysis]) -> Listing:
    rows, measures = analyses[0].rows, _create_final_measures(analyses[0])
    text, ids = rows["given_text"], select_id_columns(rows)
    columns = {
        "Claim": rows["claim"],
        "Context": text.where(text.str.len() <= _MAX_DISPLAYED_CHARACTERS, text.str[:_MAX_DISPLAYED_CHARACTERS] + "…"),
        "Label": rows["label"].map({True: "true", False: "false"}),
        "Stance": rows["stance"],
    }
    table = pd.concat([rows["row"].rename("Row"), ids, pd.DataFrame(columns), measures], axis=1)
    table["Followed"] = np.where(analyses[0].values("followed")[:, 0, 0], "yes", "no")
    guide = "At the final layer, for the selected pairing and rows. Select a column's heading to sort by it."
    styles = {"Claim": LONG_TEXT, "Context": LONG_TEXT} | dict.fromkeys(ids.columns, IDENTIFIER)
    digits = {name: 1 if name.startswith("θ") else 2 for name in measures.columns}
    views = {_get_view_key(analysis): _create_final_measures(analysis) for analysis in analyses}
    return Listing("claims", "Claims", guide, table, styles, digits, views=views)


def _create_final_measures(analysis: Analysis) -> pd.DataFrame:
    """Return the measures at the final layer, for the rows that `analysis` includes."""
    names = ["θ", *(f"θ {context}" for context in analysis.contexts[1:])]
    table = pd.DataFrame(analysis.values("theta")[..., -1], analysis.rows.index, names)
    table["Magnitude"] = analysis.values("magnitude")[:, 0, -1]
    table["Answer share"] = analysis.values("answer_share")[:, 0, -1]
    return table[select_included_rows(analysis)]
