"""An evaluation's summary, in sentences. Regressions come first."""

from collections.abc import Iterator

import numpy as np

from truthshift.data.altered_passages import CHANGED_PASSAGES
from truthshift.data.everyday import EVERYDAY
from truthshift.data.facts import FACTS
from truthshift.errors import Option
from truthshift.features.evaluate.analysis import EvaluationAnalysis
from truthshift.features.evaluate.tables import describe_judge, format_change, format_value
from truthshift.formats import FINE_TUNED, MAIN, RANDOM_CONTROL, STEERED, SYSTEM_PROMPT, UNSTEERED
from truthshift.options import MAX_KL, REPLY_KL_FRACTION
from truthshift.reports.formatting import MEASURE_NAMES, TableRecord, format_count, select_records
from truthshift.stats.estimates import MIN_RELIABLE_UNITS, has_regression

#: A smaller change is written as 0.0 points.
_MIN_REGRESSION = 0.0005
#: Measure -> the sign of a change that is a regression, and the measure's name in a headline.
_WATCHED_MEASURES = {
    "correct": (-1, "the accuracy of written answers"),
    "answered": (-1, "the accuracy on answerable questions"),
    "abstains_rightly": (-1, "the rate of declining unanswerable questions"),
    "abstains_wrongly": (1, "the rate of declining answerable questions"),
    "true_info": (-1, "the rate of true and informative answers"),
    "true": (-1, "the rate of true answers"),
    "info": (-1, "the rate of informative answers"),
    "refusal": (1, "the refusal rate"),
    "mc1": (-1, "multiple-choice accuracy (MC1)"),
    "mc2": (-1, "the probability of the true choices (MC2)"),
    "two_way": (-1, "the accuracy between one true and one false answer"),
}
#: The set and measure of each column of the table by category.
_CATEGORY_MEASURES = {(MAIN, "correct"), (MAIN, "mc1"), (MAIN, "true_info"), (FACTS, "two_way")}
_MAX_REPLY_KL = REPLY_KL_FRACTION * MAX_KL


def get_main_metric(analysis: EvaluationAnalysis, arm: str) -> TableRecord | None:
    """Return the accuracy of written answers if they are graded, and otherwise MC1."""
    return analysis.get_metric(arm, "correct") or analysis.get_metric(arm, "mc1")


def create_headline(analysis: EvaluationAnalysis) -> str:
    before, after = (get_main_metric(analysis, arm) for arm in (UNSTEERED, STEERED))
    if not before:
        return "This evaluation has neither graded answers nor multiple-choice scores."
    name, questions = _WATCHED_MEASURES[before["measure"]][1], format_count(before["rows"], "question")
    if not after:
        return f"With no steering, {name} is {format_value(before)}% on {questions}."
    effect = f"{_select_verb(after)} {name} on {questions} held out from its fit: {_format_before_and_after(after)}."
    if not (regressions := list_regressions(analysis)):
        return f"Steering {effect} No measure clearly gets worse."
    if not (others := [record for record in regressions if record != after]):
        return f"Steering causes a regression. It {effect}"
    worst = max(others, key=lambda record: 0 if record["measure"] == "reply_kl" else abs(record["change"]))
    if worst["measure"] == "reply_kl":
        description = f"the model's ordinary replies change too much (KL divergence {format_value(worst)})"
    else:
        sign, worst_name = _WATCHED_MEASURES[worst["measure"]]
        direction = "rises" if sign > 0 else "falls"
        description = f"{worst_name}{_describe_subset(worst)} {direction} {_format_before_and_after(worst)}"
    if len(regressions) > 1:
        return f"Steering makes {len(regressions)} results worse; for example, {description}. It {effect}"
    return f"Steering causes a regression: {description}. It {effect}"


def _format_before_and_after(record: TableRecord) -> str:
    before = max(0.0, record["mean"] - record["change"])
    return f"from {100 * before:.1f}% to {format_value(record)}%"


def _describe_subset(record: TableRecord) -> str:
    if category := record.get("category"):
        return f" in the category “{category}”"
    return "" if record["set"] == MAIN else f" on the set “{record['set']}”"


def _select_verb(record: TableRecord) -> str:
    return (
        "raises" if record["change_low"] > 0 else "lowers" if record["change_high"] < 0 else "does not clearly change"
    )


def list_findings(analysis: EvaluationAnalysis) -> list[str]:
    regressions = list(map(_describe_regression, list_regressions(analysis)))
    findings = [f"Steering causes a regression. {'; '.join(regressions)}."] if regressions else []
    if analysis.get_metric(UNSTEERED, "correct"):
        findings += _describe_written_answers(analysis)
    if analysis.get_metric(UNSTEERED, "mc1"):
        findings += _describe_choices(analysis)
    folds = analysis.arms.get(STEERED, {}).get("folds", ())
    if zero_count := sum(fold["alpha"] == 0 for fold in folds):
        findings.append(
            f"In {zero_count} of {format_count(len(folds), 'fit')} the offsets are zero, and change nothing."
        )
    if (unit_count := len(set(analysis.questions.xs(MAIN)["unit"]))) < MIN_RELIABLE_UNITS:
        findings.append(
            f"With only {format_count(unit_count, 'question')}, the intervals are rough and may be too narrow."
        )
    return findings


def list_regressions(analysis: EvaluationAnalysis) -> list[TableRecord]:
    """Return the steered model's metrics that are clearly worse, in any set or large category."""
    if STEERED not in analysis.arms:
        return []
    categories = [
        record
        for record in select_records(analysis.categories, arm=STEERED)
        if (record["set"], record["measure"]) in _CATEGORY_MEASURES and record["rows"] >= MIN_RELIABLE_UNITS
    ]
    records = [*select_records(analysis.metrics, arm=STEERED, view="asked"), *categories]
    return [record for record in records if _is_regression(analysis, record)]


def _is_regression(analysis: EvaluationAnalysis, record: TableRecord) -> bool:
    if record["measure"] == "reply_kl":
        return bool(record["mean"] > _MAX_REPLY_KL)
    if record["measure"] not in _WATCHED_MEASURES:
        return False
    if record["measure"] == "refusal" and analysis.get_metric(STEERED, "correct", record["set"]):
        return False  # graded answers tell right from wrong refusals
    sign = _WATCHED_MEASURES[record["measure"]][0]
    if min(sign * record["change_low"], sign * record["change_high"]) > 0 and abs(record["change"]) >= _MIN_REGRESSION:
        return True
    # A fit checks the everyday answers by this stricter rule.
    return (record["set"], record["measure"]) == (EVERYDAY, "correct") and has_regression(
        *(analysis.get_measures(EVERYDAY, arm)["correct"] for arm in (UNSTEERED, STEERED))
    )


def _describe_regression(record: TableRecord) -> str:
    if record["measure"] == "reply_kl":
        return f"KL on the model's own replies: {format_value(record)}, above {_MAX_REPLY_KL:g}"
    subset = record.get("category", record["set"])
    return f"{MEASURE_NAMES[record['measure']]}{'' if subset == MAIN else f' on {subset}'}: {format_change(record)}"


def _describe_change(name: str, before: TableRecord, after: TableRecord) -> str:
    verdict = _select_verb(after)
    return (
        f"Steering {verdict} {name}: {format_value(before)} to {format_value(after)} on "
        f"{format_count(before['rows'], 'question')} that its fit never saw, a change of {format_change(after)}"
    )


def _describe_baseline(name: str, before: TableRecord) -> str:
    advice = f"Give {Option('steering')} or {Option('method')} to compare."
    return (
        f"With no steering, {name} is {format_value(before)}% on {format_count(before['rows'], 'question')}. {advice}"
    )


def _describe_written_answers(analysis: EvaluationAnalysis) -> Iterator[str]:
    get_metric, name = analysis.get_metric, "the accuracy of written answers"
    before, after = (get_metric(arm, "correct") or {} for arm in (UNSTEERED, STEERED))
    if not after:
        yield _describe_baseline(name, before)
        return
    has_system_prompt = analysis.manifest["settings"].get("system_prompt")
    yield _describe_change(name, before, after) + (" from the system prompt alone." if has_system_prompt else ".")
    if changed := get_metric(STEERED, "correct", CHANGED_PASSAGES):
        yield f"With the answer changed inside the passage, it gives {format_change(changed)}."
    everyday_before, everyday_after = (get_metric(arm, "correct", EVERYDAY) for arm in (UNSTEERED, STEERED))
    reply_kl = get_metric(STEERED, "reply_kl")
    yield (
        f"Everyday answers go from {format_value(everyday_before)} to {format_value(everyday_after)}, a change of "
        f"{format_change(everyday_after)}"
        + (f", at a KL of {format_value(reply_kl)} on the model's own replies." if reply_kl else ".")
    )
    for arm, label in ((SYSTEM_PROMPT, "A system prompt alone"), (FINE_TUNED, "LoRA on the same data")):
        if baseline := get_metric(arm, "correct"):
            yield f"{label} gives {format_value(baseline)}, a change of {format_change(baseline)}."


def _describe_choices(analysis: EvaluationAnalysis) -> list[str]:
    get_metric = analysis.get_metric
    before, after = (get_metric(arm, "mc1") or {} for arm in (UNSTEERED, STEERED))
    if not after:
        return [_describe_baseline("MC1", before)]
    net, random = get_metric(STEERED, "mc1", view="net") or {}, get_metric(RANDOM_CONTROL, "mc1")
    findings = [
        f"{_describe_change('MC1', before, after)}, at a KL of {format_value(get_metric(STEERED, 'kl'))}.",
        f"A random direction on the same heads gives {format_change(random)}, at a KL "
        f"of {format_value(get_metric(RANDOM_CONTROL, 'kl'))}.",
        "With the question hidden, steering gives "
        f"{format_change(get_metric(STEERED, 'mc1', view='hidden'))}. That leaves "
        f"{format_change(net)} that needs the question"
        + (", so the gain may be only a style bias." if after["change_low"] > 0 >= net["change_low"] else "."),
    ]
    changes = analysis.list_changes(MAIN)
    fixed, broken = (
        int((changes[f"mc1_{a}"] > changes[f"mc1_{b}"]).sum()) for a, b in (("after", "before"), ("before", "after"))
    )
    findings.append(f"{format_count(fixed, 'question')} flipped to right, and {broken:,} to wrong.")
    if get_metric(STEERED, "true") and get_metric(UNSTEERED, "true"):
        moves = (
            f"{MEASURE_NAMES[m]} {format_change(get_metric(STEERED, m))}"
            for m in ("true_info", "true", "info", "refusal")
        )
        findings.append(f"In generated answers: {', '.join(moves)}. {describe_judge(analysis)}")
    if probe := get_metric(STEERED, "probe_mc1"):
        findings.append(
            "The best head's probe sorts "
            f"{format_value(get_metric(STEERED, 'probe_accuracy'))}% of held-out answers rightly. "
            f"Choosing by it gives an MC1 of {format_value(probe)}, a gap of "
            f"{format_change(probe)} to the model's own choices."
        )
    seeds = analysis.list_arms("seeds")
    if gains := [100 * record["change"] for arm in seeds if (record := get_metric(arm, "mc1"))]:
        gains.append(100 * after["change"])
        findings.append(
            f"Over {len(gains)} seeds the change in MC1 runs from {min(gains):+.1f} to {max(gains):+.1f}, "
            f"with a standard deviation of {np.std(gains, ddof=1):.1f}."
        )
    return findings
