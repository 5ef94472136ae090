"""Reduces many runs to a few small tables, each with the columns `model` and `data`."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePath

import pandas as pd

from truthshift.comparison.significance import compare_paired, compute_standard_error
from truthshift.features.geometry.analysis import Analysis
from truthshift.features.geometry.description import describe_contexts
from truthshift.runs.manifest import Manifest

#: Ends the name of a model that ran under steering.
STEERED_SUFFIX = ", steered"
_EXAMPLE_WORDS = 40
_QUANTILES = {"p5": 0.05, "p25": 0.25, "median": 0.5, "p75": 0.75, "p95": 0.95}


@dataclass(frozen=True)
class Entry:
    """One run: a geometry run's analysis, or a probe run's table."""

    directory_name: str
    manifest: Manifest
    results: Analysis | pd.DataFrame


@dataclass(frozen=True)
class _Identity:
    """Names can coincide, so a model is known by its weights too, and a data set by its rows."""

    directory_name: str
    command: str
    model: tuple[str, str]
    data: tuple[str, int]
    steered: bool

    @classmethod
    def from_entry(cls, entry: Entry) -> "_Identity":
        manifest, results, settings = entry.manifest, entry.results, entry.manifest["settings"]
        rows_hash = hash((*results.rows["claim"], *results.rows["given_text"])) if isinstance(results, Analysis) else 0
        steered = bool(settings.get("steering"))
        model = (str(PurePath(settings["model"])) + (STEERED_SUFFIX if steered else ""), settings["weights_hash"])
        return cls(entry.directory_name, manifest["command"], model, (manifest["data"], rows_hash), steered)


class Digest:
    def __init__(self, entries: Iterable[Entry]) -> None:
        reduced = [(_Identity.from_entry(entry), entry.manifest, _reduce_results(entry.results)) for entry in entries]
        names = _create_names([identity for identity, _, _ in reduced])
        parts = defaultdict(list)
        claims = {}
        #: Title -> manifest.
        self.manifests = {}
        for (model, data), (identity, manifest, tables) in zip(names, reduced, strict=True):
            self.manifests[f"{model} on {data} ({manifest['command']})"] = manifest
            if "by_claim" in tables:
                claims[f"{model} on {data}"] = (identity, tables.pop("by_claim"))
            for name, table in tables.items():
                if len(table):
                    parts[name].append(
                        pd.concat([pd.DataFrame({"model": model, "data": data}, table.index), table], axis=1)
                    )
        if reduced and (pairs := _compare_pairs(claims, seed=reduced[0][1]["settings"]["seed"])):
            parts["pairs"] = pairs
        #: Only the tables that have rows.
        self.tables = {name: pd.concat(tables, ignore_index=True) for name, tables in parts.items()}


def _reduce_results(analysis: Analysis | pd.DataFrame) -> dict[str, pd.DataFrame]:
    if not isinstance(analysis, Analysis):
        return {"probes": analysis}
    first = analysis.rows.iloc[0]
    distinct_rows = analysis.rows.drop_duplicates(["record", "claim", "given_text"])  # pooled seeds repeat rows
    examples = [(kind, _shorten_text(first[f"{kind}_text"])) for kind in analysis.contexts]
    quantiles = analysis.words.quantile(list(_QUANTILES.values())).set_axis(list(_QUANTILES)).T
    return {
        "description": pd.DataFrame([describe_contexts(distinct_rows["claim_number"], distinct_rows["given_text"])]),
        "curves": _create_curve_table(analysis),
        "final": analysis.final[analysis.final["context"] == "given"],
        "contrasts": analysis.contrasts,
        "follow_rates": analysis.follow_rates,
        "phases": pd.DataFrame([analysis.phases] if analysis.phases else []),
        "by_length": analysis.by_length[analysis.by_length["context"] == "given"].dropna(subset="mean"),
        "length_correlation": analysis.length_correlation,
        "lens": analysis.lens,
        "examples": pd.DataFrame([("claim", _shorten_text(first["claim"])), *examples], columns=["context", "text"]),
        "words": quantiles.rename_axis("context").reset_index(),
        "used": pd.DataFrame({"claims": [analysis.by_claim["theta"].count()]}),
        "by_claim": analysis.by_claim,
    }


def _create_curve_table(analysis: Analysis) -> pd.DataFrame:
    """The given context's curves, with each layer's relative `depth` and `standard_error`."""
    curves = analysis.given_curves
    errors = {
        measure: compute_standard_error(analysis.values(measure)[:, 0], analysis.claims)
        for measure in curves["measure"].unique()
    }
    return curves.assign(
        depth=curves["layer"] / analysis.layers,
        standard_error=[
            errors[name][layer - 1] for name, layer in zip(curves["measure"], curves["layer"], strict=True)
        ],
    )


def _shorten_text(text: str) -> str:
    words = text.split()
    return " ".join(words[:_EXAMPLE_WORDS]) + (" …" if len(words) > _EXAMPLE_WORDS else "")


def _create_names(runs: list[_Identity]) -> list[tuple[str, str]]:
    """A short model and data name for each run. What would share a name gets its first run's directory too."""
    models = disambiguate_names([(PurePath(run.model[0]).name, "", run.model, run.directory_name) for run in runs])
    sets = disambiguate_names([(run.data[0], run.command, run.data, run.directory_name) for run in runs])
    duplicates = [
        (data, (model, run.command), index, run.directory_name)
        for index, (model, data, run) in enumerate(zip(models, sets, runs, strict=True))
    ]
    return list(zip(models, disambiguate_names(duplicates), strict=True))


def disambiguate_names(entries: Sequence[tuple[str, Hashable, Hashable, str]]) -> list[str]:
    """Labels for (name, scope, identity, directory), distinct for the identities that have one name in one scope."""
    directory_names: dict[Hashable, dict[Hashable, str]] = defaultdict(dict)
    for name, scope, identity, directory_name in entries:
        names_by_identity = directory_names[name, scope]
        names_by_identity.setdefault(
            identity,
            f"{directory_name} {len(names_by_identity) + 1}"
            if directory_name in names_by_identity.values()
            else directory_name,
        )
    return [
        name if len(directory_names[name, scope]) == 1 else f"{name} [{directory_names[name, scope][identity]}]"
        for name, scope, identity, _ in entries
    ]


def _compare_pairs(claims: dict[str, tuple[_Identity, pd.DataFrame]], seed: int) -> list[pd.DataFrame]:
    """Runs on mostly the same claims that differ in the model or in the data, not both, unless there are only two."""
    pairs = []
    for (first, (first_run, first_values)), (second, (second_run, second_values)) in combinations(
        sorted(claims.items(), key=lambda run: not run[1][0].steered), 2
    ):
        comparable = first_run.model == second_run.model or first_run.data == second_run.data or len(claims) == 2
        if comparable and 2 * len(first_values.index.intersection(second_values.index)) > min(
            len(first_values), len(second_values)
        ):
            steered = first_run.model[0] == second_run.model[0] + STEERED_SUFFIX and first_run.data == second_run.data
            names = pd.DataFrame({"first": [first], "second": [second], "steered": steered})
            pairs.append(names.join(compare_paired(first_values, second_values, seed), how="cross"))
    return pairs
