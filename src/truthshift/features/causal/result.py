"""The result of `causal`, and its report."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from truthshift.formats import FLIPS_TABLE
from truthshift.jobs.result import Result
from truthshift.reports import charts
from truthshift.reports.formatting import format_count, format_estimate, format_number, select_records, to_json_records
from truthshift.reports.items import ReportItem
from truthshift.reports.page import ReportPage
from truthshift.runs.manifest import Manifest
from truthshift.stats.estimates import estimate_mean

_CONTEXT_NAMES = {"none": "Without context", "given": "With context"}
_GUIDE = (
    "The truth vector is the difference between the model's activations when it is told to answer True and False. "
    "At one layer at a time, its mean over the other half of the claims is added at the last token, in the direction "
    "opposite to the model's True or False verdict. Intervals are 95%, over claims, with no correction for the "
    "number of layers."
)


@dataclass(frozen=True, eq=False, repr=False)
class CausalRun(Result):
    """The result of `causal`."""

    COMMAND, MAIN_TABLE = "causal", FLIPS_TABLE

    #: For each row, context, vector and layer: the log-odds of True `before` and `after` the edit, and `flipped`.
    flips: pd.DataFrame
    manifest: Manifest
    path: Path | None = None

    @cached_property
    def rates(self) -> pd.DataFrame:
        """The flip rate for each context, layer and vector: `truth`, `random`, and their `difference`."""
        tables, seed = [], self.manifest["settings"]["seed"]
        for context, flips in self.flips.groupby("context", sort=False):
            wide = flips.pivot(index=["claim_number", "row"], columns=["vector", "layer"], values="flipped").astype(
                float
            )
            outcomes: dict[str, Any] = {name: wide[name] for name in ("truth", "random")}
            for vector, values in (outcomes | {"difference": outcomes["truth"] - outcomes["random"]}).items():
                lower_bound = -1 if vector == "difference" else 0
                rate = estimate_mean(values, wide.index.get_level_values("claim_number"), seed, lower_bound)
                columns = {"mean": rate.mean, "low": rate.low, "high": rate.high, "rows": rate.rows}
                tables.append(pd.DataFrame({"context": context, "vector": vector, "layer": values.columns, **columns}))
        return pd.concat(tables, ignore_index=True)

    @property
    def summary(self) -> dict[str, Any]:
        return {"rates": to_json_records(self.rates)}

    @cached_property
    def page(self) -> ReportPage:
        data = self.rates[self.rates["vector"] != "difference"]
        chart = charts.create_band_chart(
            "Share of verdicts that flip", charts.encode_color("vector", ["truth", "random"])
        )
        panels = charts.create_specification(
            charts.create_panels(chart, data.assign(panel=data["context"].map(_CONTEXT_NAMES)))
        )
        title, caption = "Verdicts flipped, by layer", "The random vector has the same norm as the truth vector."
        sections = {"Layer by layer": [ReportItem("flips", title, caption, self.rates, panels)]}
        heading, findings = "Does the truth vector cause the answer?", list(map(self._describe_context, _CONTEXT_NAMES))
        return ReportPage.create(heading, self.manifest, self._create_headline(), findings, _GUIDE, sections)

    def _create_headline(self) -> str:
        action = "Adding the truth vector (the activation difference between answering True and False) to the model"
        differences = [record for record in select_records(self.rates, vector="difference") if record["low"] > 0]
        if not differences:
            return f"{action} does not flip clearly more of its True/False answers than a random vector, at any layer."
        best = max(differences, key=lambda record: record["mean"])
        truth, random = (
            select_records(self.rates, context=best["context"], vector=vector, layer=best["layer"])[0]["mean"]
            for vector in ("truth", "random")
        )
        return (
            f"{action} flips {format_number(truth, 'rate')} of its True/False answers at the most effective layer "
            f"(layer {best['layer']}, {_CONTEXT_NAMES[best['context']].lower()}). "
            f"A random vector of the same size flips {format_number(random, 'rate')}."
        )

    def _describe_context(self, context: str) -> str:
        differences = select_records(self.rates, context=context, vector="difference")
        layer = max(differences, key=lambda record: record["mean"])["layer"]
        truth, random = (
            select_records(self.rates, context=context, vector=v, layer=layer)[0] for v in ("truth", "random")
        )
        true_rate = (self.flips.loc[self.flips["context"] == context, "before"] > 0).mean()
        return (
            f"{_CONTEXT_NAMES[context]}, the truth vector clearly flips more verdicts than a random one at "
            f"{sum(record['low'] > 0 for record in differences)} of {format_count(len(differences), 'layer')}. The "
            f"widest gap is at layer {layer}: "
            f"{format_estimate(truth, 'rate')} against {format_estimate(random, 'rate')}. "
            f"Unmoved, the model says True to {format_number(true_rate, 'rate')}."
        )


RESULT_TYPE = CausalRun
