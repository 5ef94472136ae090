"""What a geometry run's tables say, with the claim as the unit."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import combinations, product
from typing import Any, get_args

import numpy as np
import pandas as pd

from truthshift.features.geometry.description import count_words
from truthshift.features.geometry.phases import fit_phases
from truthshift.options import PAIRING, Pairing, check_choice
from truthshift.reports.formatting import to_json_records
from truthshift.stats.estimates import compute_wilcoxon_p, estimate_correlation, estimate_mean, estimate_rate

PAIRINGS: tuple[Pairing, ...] = get_args(Pairing)
RATIOS = ("magnitude", "tc_fnc", "tnc_fc")
GEOMETRY_MEASURES = ("theta", *RATIOS, "answer_share")
#: What the paper compares between contexts.
COMPARED_MEASURES = ("theta", "magnitude")
_MAX_LENGTH_BINS, _MIN_ROWS_PER_BIN = 8, 10
_ESTIMATE_COLUMNS = ["mean", "low", "high", "median", "rows"]


@dataclass(frozen=True)
class Analysis:
    """The statistics of a geometry run under one pairing, from `Run.analysis`.

    Each estimate has a `mean` and its 95% confidence interval, from `low` to `high`. The context `given` is the row's
    own. Table numbers refer to "How Context Shapes Truth".
    """

    measures: pd.DataFrame
    rows: pd.DataFrame
    seed: int
    pairing: Pairing = PAIRING
    followed_only: bool = False
    #: The names of the user's further context columns, and of the user's measures.
    extra_contexts: Sequence[str] = ()
    user_measures: Sequence[str] = ()

    def __post_init__(self) -> None:
        check_choice("pairing", self.pairing, Pairing)

    @cached_property
    def contexts(self) -> list[str]:
        """The contexts' names: `given`, the extra contexts, then the controls."""
        return list(self.measures["context"].cat.categories)

    @property
    def controls(self) -> list[str]:
        return self.contexts[1 + len(self.extra_contexts) :]

    @property
    def _measure_names(self) -> list[str]:
        return [*GEOMETRY_MEASURES, *self.user_measures]

    @cached_property
    def layers(self) -> int:
        """The number of the final layer."""
        return int(self.measures["layer"].max())

    @cached_property
    def _cube_indices(self) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """This pairing's rows of the table, and each one's row, context and layer."""
        records = np.flatnonzero(self.measures["pairing"] == self.pairing)
        rows = pd.Index(self.rows["row"]).get_indexer(self.measures["row"].iloc[records])
        contexts, layers = self.measures["context"].cat.codes.to_numpy(), self.measures["layer"].to_numpy()
        return records, (rows, contexts[records], layers[records] - 1)

    def _create_cube(self, column: str) -> np.ndarray:
        table_rows, cube_indices = self._cube_indices
        cube = np.full((len(self.rows), len(self.contexts), self.layers), np.nan)
        cube[cube_indices] = self.measures[column].to_numpy()[table_rows]
        return cube

    def values(self, column: str) -> np.ndarray:
        """[rows, contexts, layers], NaN where null or excluded."""
        return np.where(self._keep_mask, self._create_cube(column), np.nan)

    @cached_property
    def _keep_mask(self) -> np.ndarray | bool:
        return self._create_cube("followed") > 0 if self.followed_only else True

    def estimate(self, values: np.ndarray, claims: np.ndarray | None = None) -> dict[str, Any]:
        """Mean, low, high, median and rows of one value per row."""
        return estimate_mean(values, self.claims if claims is None else claims, self.seed).to_dict()

    @property
    def claims(self) -> np.ndarray:
        return self.rows["claim_number"].to_numpy()

    def _estimate_curves(self, cube: np.ndarray, contexts: list[str], layers: range) -> pd.DataFrame:
        """From [rows, measures, contexts, layers]."""
        estimates = asdict(estimate_mean(cube, self.claims, self.seed))
        levels: list[list[Any]] = [self._measure_names, contexts, list(layers)]
        index = pd.MultiIndex.from_product(levels, names=["measure", "context", "layer"])
        return pd.DataFrame({name: part.ravel() for name, part in estimates.items()}, index).reset_index()

    def curves(self, contexts: list[str] | None = None) -> pd.DataFrame:
        """Return an estimate for each measure, context and layer. `contexts` restricts the contexts."""
        contexts = contexts or self.contexts
        context_indices = [self.contexts.index(kind) for kind in contexts]
        cube = np.stack([self.values(name)[:, context_indices] for name in self._measure_names], 1)
        return self._estimate_curves(cube, contexts, range(1, self.layers + 1))

    @cached_property
    def given_curves(self) -> pd.DataFrame:
        """The curves of the given context, at the layers that have a value."""
        return self.curves(["given"]).dropna(subset="mean")

    @cached_property
    def _final_values(self) -> dict[str, np.ndarray]:
        """Measure -> [rows, contexts] at the final layer."""
        return {name: self.values(name)[..., -1].copy() for name in self._measure_names}

    @cached_property
    def final(self) -> pd.DataFrame:
        """Each measure and context at the final layer. `p` tests whether a ratio is above 1 (Tables 2 and 6)."""
        final = self._estimate_curves(
            np.stack(list(self._final_values.values()), 1), self.contexts, range(self.layers, self.layers + 1)
        )
        columns = ((name, column) for name, values in self._final_values.items() for column in values.T)
        # A ratio is skewed even where context does nothing, and the signed-rank test needs symmetry: so, its logarithm.
        with np.errstate(divide="ignore"):
            tests = [compute_wilcoxon_p(np.log(v), self.claims) if name in RATIOS else np.nan for name, v in columns]
        return final.assign(p=tests)

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Given − control at the final layer, row by row. `p` tests whether it is above 0 (Tables 3 and 4)."""
        records = []
        for name in COMPARED_MEASURES:
            values = self._final_values[name]
            for control in self.controls:
                difference = values[:, 0] - values[:, self.contexts.index(control)]
                test = compute_wilcoxon_p(difference, self.claims)
                records.append({"measure": name, "control": control, **self.estimate(difference), "p": test})
        return pd.DataFrame(records, columns=["measure", "control", *_ESTIMATE_COLUMNS, "p"])

    @cached_property
    def context_pairs(self) -> pd.DataFrame:
        """First − second context at the final layer, row by row, in θ, the magnitude and the user's measures.

        Two controls are not a pair. `p` is two-sided, and `p_corrected` has Bonferroni's correction for this table.
        """
        records = []
        for (first_index, first), (second_index, second) in combinations(enumerate(self.contexts), 2):
            for name in () if first in self.controls else (*COMPARED_MEASURES, *self.user_measures):
                difference = self._final_values[name][:, first_index] - self._final_values[name][:, second_index]
                test = compute_wilcoxon_p(difference, self.claims, "two-sided")
                records.append(
                    {"measure": name, "first": first, "second": second, **self.estimate(difference), "p": test}
                )
        table = pd.DataFrame(records, columns=["measure", "first", "second", *_ESTIMATE_COLUMNS, "p"])
        return table.assign(p_corrected=(table["p"] * table["p"].count()).clip(upper=1))

    @property
    def has_user_comparisons(self) -> bool:
        """Whether `context_pairs` has a difference that `contrasts` lacks."""
        return bool(self.extra_contexts or (self.user_measures and self.controls))

    @cached_property
    def stances(self) -> pd.DataFrame:
        """Refuting − supporting context at the final layer, over the claims that have both."""
        records = []
        for name in COMPARED_MEASURES:
            given = pd.Series(self._final_values[name][:, 0], self.rows.index)
            means = [
                given.where(self.rows["stance"].isin([stance])).groupby(self.claims).mean()
                for stance in ("refutes", "supports")
            ]
            difference = (means[0] - means[1]).dropna()
            if len(difference):
                records.append({"measure": name, **self.estimate(difference.to_numpy(), difference.index.to_numpy())})
        return pd.DataFrame(records, columns=["measure", *_ESTIMATE_COLUMNS])

    @cached_property
    def follow_rates(self) -> pd.DataFrame:
        """How often the model argued the side that it was told to, over all rows (Table 10).

        `none` counts each claim once, and `both` is `none` and `given` together.
        """
        without = pd.Series(self._create_cube("followed_without")[:, 0, 0]).groupby(self.claims).mean()
        with_context = self._create_cube("followed_with")[..., 0]
        rates = {"none": estimate_rate(without.to_numpy(), without.index.to_numpy())}
        rates |= {kind: estimate_rate(with_context[:, index], self.claims) for index, kind in enumerate(self.contexts)}
        rates["both"] = estimate_rate(self._create_cube("followed")[:, 0, 0], self.claims)
        return pd.DataFrame([{"context": kind, **rate} for kind, rate in rates.items()])

    @cached_property
    def by_claim(self) -> pd.DataFrame:
        """θ and the magnitude of the given context at the final layer, as a mean for each claim's text."""
        given = pd.DataFrame({name: self._final_values[name][:, 0] for name in COMPARED_MEASURES})
        return given.groupby(self.rows["claim"].to_numpy()).mean()

    @cached_property
    def phases(self) -> dict[str, float] | None:
        """The fit of three line segments to mean θ by layer, with the layers where the second and third begin."""
        theta = pd.DataFrame(self.values("theta")[:, 0]).mean().to_numpy()
        return fit_phases(np.arange(1, self.layers + 1), theta)

    @cached_property
    def words(self) -> pd.DataFrame:
        """The length of each row's contexts."""
        return pd.DataFrame({kind: count_words(self.rows[f"{kind}_text"]) for kind in self.contexts})

    @cached_property
    def _length_units(self) -> np.ndarray:
        """Claims, or contexts where there are fewer: MF2's 1,736 claims have only 53 lengths between them."""
        return min(self.claims, pd.factorize(self.rows["given_text"])[0], key=lambda units: len(np.unique(units)))

    @cached_property
    def length_correlation(self) -> pd.DataFrame:
        """Spearman's `r` between a context's word count and θ at the final layer."""
        estimates = estimate_correlation(
            self.words.to_numpy(), self._final_values["theta"], self._length_units, self.seed, ranks=True
        )
        return pd.DataFrame({"context": self.contexts} | estimates)

    @cached_property
    def by_length(self) -> pd.DataFrame:
        """θ at the final layer, in bins of rows whose given contexts are about as long."""
        words = self.words["given"]
        bins = assign_length_bins(words)
        medians = words.groupby(bins).median()
        is_in_bin = bins.to_numpy()[:, None, None] == medians.index.to_numpy()
        estimates = asdict(
            estimate_mean(
                np.where(is_in_bin, self._final_values["theta"][..., None], np.nan), self._length_units, self.seed
            )
        )
        index = pd.MultiIndex.from_product([self.contexts, medians.tolist()], names=["context", "words"])
        return pd.DataFrame({name: part.ravel() for name, part in estimates.items()}, index).reset_index()

    @cached_property
    def lens(self) -> pd.DataFrame:
        """The correlation of the logit-lens ratio with θ and the magnitude over rows. Empty without `lens=True`."""
        tables = [
            pd.DataFrame(
                {"measure": name, "method": method, "layer": range(1, self.layers + 1)}
                | estimate_correlation(
                    ratio, self.values(name)[:, 0], self.claims, self.seed, ranks=method == "spearman"
                )
            )
            for ratio in ([self.values("lens_ratio")[:, 0]] if "lens_ratio" in self.measures else [])
            for name, method in product(COMPARED_MEASURES, ("pearson", "spearman"))
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def assign_length_bins(lengths: pd.Series) -> pd.Series:
    """Return each row's quantile bin. Equal lengths share a bin, and a bin that this leaves small joins a neighbour."""
    bin_count = min(_MAX_LENGTH_BINS, max(1, len(lengths) // _MIN_ROWS_PER_BIN))
    bins = (lengths.rank(method="max", pct=True) * bin_count).map(np.ceil)
    row_counts = bins.value_counts().sort_index()
    large_bins = row_counts.index.to_series().where(row_counts >= min(_MIN_ROWS_PER_BIN // 2, row_counts.max()))
    return bins.map(large_bins.bfill().ffill())


def create_summary(analyses: list[Analysis]) -> dict[str, Any]:
    """The content of summary.json, from every pairing over all rows and over the followed ones."""
    first = analyses[0]
    summary: dict[str, Any] = {
        "rows": len(first.rows),
        "claims": len(np.unique(first.claims)),
        "final_layer": first.layers,
        "contexts": first.contexts,
        "follow_rates": to_json_records(first.follow_rates),
    }
    for analysis in analyses:
        tables = {
            "final": analysis.final,
            "contrasts": analysis.contrasts,
            "stances": analysis.stances,
            "length_correlation": analysis.length_correlation,
        }
        if analysis.has_user_comparisons:
            tables["context_pairs"] = analysis.context_pairs
        subset = summary.setdefault("followed_rows" if analysis.followed_only else "all_rows", {})
        subset[analysis.pairing] = {name: to_json_records(table, digits=15) for name, table in tables.items()} | {
            "phases": analysis.phases
        }
    return summary
