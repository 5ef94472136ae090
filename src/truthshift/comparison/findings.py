"""What the runs of a report found together, in sentences."""

from collections.abc import Iterator, Mapping
from itertools import islice

import pandas as pd

from truthshift.comparison.significance import compute_verdicts, is_significant
from truthshift.features.evaluate.findings import get_main_metric, list_regressions
from truthshift.features.evaluate.result import Evaluation
from truthshift.features.probe.page import create_probe_headline, select_best_probe
from truthshift.formats import STEERED
from truthshift.jobs.result import Result
from truthshift.reports.formatting import MEASURE_NAMES, format_count, format_estimate, format_number, select_records
from truthshift.stats.estimates import MIN_RELIABLE_UNITS

_HEADLINE_SENTENCES = 2
_Tables = Mapping[str, pd.DataFrame]


def create_headline(tables: _Tables, runs: Mapping[str, Result]) -> str:
    """`tables` has the geometry and probe runs, and `runs` the others by title. A regression comes first."""
    if len(runs) == 1 and not tables:
        return next(iter(runs.values())).page.headline
    steering, has_regression = _summarize_steering(runs)
    sentences = [*_summarize_geometry(tables), *_summarize_probes(tables)]
    sentences = [*steering, *sentences] if has_regression else [*sentences, *steering]
    sentences += _summarize_other_runs(runs)
    if not sentences:
        return next((f"{title}: {run.page.headline}" for title, run in runs.items()), "No row has a value to compare.")
    return " ".join(islice(sentences, _HEADLINE_SENTENCES))


def list_findings(tables: _Tables, runs: Mapping[str, Result]) -> list[str]:
    """The runs with a regression come first."""
    headlines = {title: f"{title}: {run.page.headline}" for title, run in runs.items()}
    regressions = [headlines.pop(title) for title, run in runs.items() if _has_regression(run)]
    probes = [f"{title}: {create_probe_headline(table)}" for title, table in _split_probe_runs(tables).items()]
    return [*regressions, *_list_geometry_findings(tables), *probes, *headlines.values()]


def _has_regression(run: Result) -> bool:
    return isinstance(run, Evaluation) and bool(list_regressions(run.analysis))


def _split_probe_runs(tables: _Tables) -> dict[str, pd.DataFrame]:
    groups = tables["probes"].groupby(["model", "data"], sort=False) if "probes" in tables else ()
    return {f"{model} on {data}": table for (model, data), table in groups}


def _format_range(values: list[float], measure: str) -> str:
    return " to ".join(dict.fromkeys(format_number(value, measure) for value in (min(values), max(values))))


def _summarize_steering(runs: Mapping[str, Result]) -> tuple[list[str], bool]:
    """Return at most one sentence, and whether it reports a regression."""
    metrics = [get_main_metric(run.analysis, STEERED) for run in runs.values() if isinstance(run, Evaluation)]
    if not (gains := [metric["change_low"] > 0 for metric in metrics if metric]):
        return [], False
    regression_count = sum(map(_has_regression, runs.values()))
    sentence = (
        f"Steering makes some result clearly worse in {regression_count} of {format_count(len(gains), 'evaluation')}, "
        f"and clearly raises accuracy in {sum(gains)}."
    )
    return [sentence], regression_count > 0


def _summarize_geometry(tables: _Tables) -> Iterator[str]:
    if "final" not in tables or not (angles := tables["final"].query("measure == 'theta'")["mean"].dropna().tolist()):
        return
    yield (
        f"In {format_count(len(angles), 'run')}, adding context to a claim rotates the model's truth vector (the "
        f"activation difference between answering True and False) by {_format_range(angles, 'theta')} at the final "
        "layer."
    )
    if "contrasts" in tables and (p_values := tables["contrasts"].query("measure == 'theta'")["p"].dropna()).size:
        yield (
            f"That is significantly more than for unrelated text in {is_significant(p_values, corrected=True).sum()} "
            f"of {format_count(len(p_values), 'comparison')}."
        )


def _summarize_probes(tables: _Tables) -> Iterator[str]:
    if results := [select_best_probe(table) for table in _split_probe_runs(tables).values()]:
        yield (
            "A classifier trained on the model's activations tells true from false with "
            f"{_format_range([best['mean'] for best, _ in results], 'rate')} accuracy, clearly better than with "
            f"shuffled labels in {sum(is_clear for _, is_clear in results)} of {format_count(len(results), 'run')}."
        )


def _summarize_other_runs(runs: Mapping[str, Result]) -> Iterator[str]:
    check_summaries, audit_summaries, causal_summaries = (
        [run.summary for run in runs.values() if run.manifest["command"] == command]
        for command in ("check", "audit", "causal")
    )
    if rates := [summary["unsupported_rate"] for summary in check_summaries if summary["unsupported_rate"] is not None]:
        yield (
            f"In {format_count(len(rates), 'run')}, {_format_range(rates, 'rate')} of the answers are flagged as "
            "saying something that the retrieved passages do not support."
        )
    if counts := [summary["verdicts"] for summary in audit_summaries if "undetermined" not in summary["verdicts"]]:
        rates = [verdicts.get("conflicts", 0) / sum(verdicts.values()) for verdicts in counts]
        yield (
            f"In {format_count(len(rates), 'audit')}, {_format_range(rates, 'rate')} of the passages contradict what "
            "the model firmly believed before reading them."
        )
    if causal_summaries:
        effect_count = sum(
            any(rate["vector"] == "difference" and (rate["low"] or 0) > 0 for rate in summary["rates"])
            for summary in causal_summaries
        )
        yield (
            "At some layer, adding the truth vector flips clearly more of the model's True/False answers than a "
            f"random vector in {effect_count} of {format_count(len(causal_summaries), 'run')}."
        )


def _list_geometry_findings(tables: _Tables) -> list[str]:
    findings = []
    if "curves" in tables and (final := tables["final"].dropna(subset="mean")).size:
        theta = sorted(select_records(final, measure="theta"), key=lambda record: record["mean"])
        bounds = [
            f"{format_number(record['mean'], 'theta')} ({record['model']} on {record['data']})"
            for record in (theta[0], theta[-1])
        ]
        above = is_significant(final.query("measure == 'magnitude'")["p"], corrected=False)
        findings.append(
            f"At the final layer, context rotates the truth vector by {' to '.join(dict.fromkeys(bounds))}."
        )
        findings.append(
            f"The magnitude is significantly above 1 in {above.sum()} of {format_count(len(above), 'run')}."
        )
    if "contrasts" in tables:
        verdicts = compute_verdicts(tables["contrasts"], ["model", "data", "control"], corrected=True)[
            "verdict"
        ].dropna()
        both, theta_only, magnitude_only, neither = (
            int((verdicts == word).sum()) for word in ("Both", "Theta", "Mag", "None")
        )
        findings.append(
            f"In {format_count(len(verdicts), 'comparison')} with a control, "
            "after Bonferroni's correction, the given context "
            f"is higher in both measures in {both}, in θ alone in {theta_only}, in the magnitude alone in "
            f"{magnitude_only}, and in neither in {neither}."
        )
    if (
        "length_correlation" in tables
        and (given := tables["length_correlation"].query("context == 'given'").dropna()).size
    ):
        bounds = [format_number(r, "correlation") for r in (given["r"].min(), given["r"].max())]
        findings.append(
            f"θ clearly rises with the length of the context in {(given['low'] > 0).sum()} of "
            f"{format_count(len(given), 'run')}. Spearman's correlation is {' to '.join(dict.fromkeys(bounds))}."
        )
    for record in select_records(tables["pairs"], steered=True) if "pairs" in tables else ():
        change = format_estimate(record, record["measure"], signed=True)
        findings.append(
            f"Steering changes {MEASURE_NAMES[record['measure']]} at the final layer by {change}: {record['first']}."
        )
    if "used" in tables and (
        small_runs := select_records(tables["used"][tables["used"]["claims"] < MIN_RELIABLE_UNITS])
    ):
        listing = "; ".join(f"{record['model']} on {record['data']} has {record['claims']}" for record in small_runs)
        findings.append(
            f"With fewer than {MIN_RELIABLE_UNITS} claims, intervals are approximate and likely too narrow: {listing}."
        )
    return findings
