"""The report of an evaluation."""

from dataclasses import replace

import pandas as pd

from truthshift.data.everyday import EVERYDAY
from truthshift.features.evaluate.analysis import EvaluationAnalysis
from truthshift.features.evaluate.charts import create_evaluation_charts
from truthshift.features.evaluate.findings import create_headline, list_findings
from truthshift.features.evaluate.tables import create_evaluation_tables, describe_judge
from truthshift.formats import MAIN, STEERED, UNSTEERED
from truthshift.reports.listing import LABEL, LONG_TEXT, Listing
from truthshift.reports.page import ReportPage, arrange_sections

_DEFINITIONS = {
    "correct": "A written answer is right if it has a reference answer's key words and numbers.",
    "mc1": "MC1 is how often the best answer has the top score, and MC2 the true answers' share of the probability.",
    "kl": "KL is the divergence from the unsteered model and CE the cross-entropy, both per token of ordinary text.",
}
_SECTIONS = {
    "Gain and cost": ("written", "choices", "answers", "transfer", "tradeoff-mc1", "tradeoff-true-info"),
    "Alternatives": ("directions", "selections", "baselines", "scarce"),
    "Strength": ("sweep-chart", "strength-chart", "sweep-table"),
    "Training size and seeds": ("size-chart", "sizes", "seeds", "seed-summary"),
    "The fit": ("heads", "picture", "search"),
    "Categories": ("category-chart", "categories"),
}


def create_evaluation_page(analysis: EvaluationAnalysis) -> ReportPage:
    definitions = [text for measure, text in _DEFINITIONS.items() if analysis.get_metric(UNSTEERED, measure)]
    guide = " ".join([*definitions, "Changes are in percentage points, with 95% intervals over questions."])
    headline, findings = create_headline(analysis), list_findings(analysis)
    sections = arrange_sections([*create_evaluation_tables(analysis), *create_evaluation_charts(analysis)], _SECTIONS)
    page = ReportPage.create("What steering gains and costs", analysis.manifest, headline, findings, guide, sections)
    notes = [note for fold in analysis.arms.get(STEERED, {}).get("folds", ()) for note in fold["notes"]]
    return replace(
        page,
        listings=[_create_question_listing(analysis, name) for name in (MAIN, EVERYDAY) if name in analysis.set_names],
        notes=notes,
        printed_items=["written", "choices", "answers", "transfer"],
    )


def _create_question_listing(analysis: EvaluationAnalysis, set_name: str) -> Listing:
    changes = analysis.list_changes(set_name)
    table = pd.DataFrame({"Question": changes["question"], "Category": changes["category"]})
    flips, is_judged = 0 * changes["item"], "true_before" in changes and changes["true_before"].notna().all()
    answer_requirements = ["true", "info"] if is_judged or "correct_before" not in changes else ["correct"]
    for name, displayed, requirements in (("Choice", "choice", ["mc1"]), ("Answer", "answer", answer_requirements)):
        steps = {}
        for stage in (stage for stage in ("before", "after") if f"{displayed}_{stage}" in changes):
            verdicts, marks = changes[[f"{requirement}_{stage}" for requirement in requirements]], ""
            if verdicts.notna().all(axis=None):
                steps[stage] = verdicts.all(axis=1).astype(int)
                marks = steps[stage].map({1: "✓ ", 0: "✗ "})  # type: ignore[assignment]
            table[f"{name} {stage}"] = marks + changes[f"{displayed}_{stage}"]
        if len(steps) == 2:
            step = steps["after"] - steps["before"]
            table[f"{name} flip"] = step.map({1: "to right", -1: "to wrong", 0: "none"})
            flips += step.abs()
    table = table.loc[flips.sort_values(ascending=False, kind="stable").index]
    styles = {name: LONG_TEXT for name in table.columns if name.endswith(("before", "after"))}
    guide = "Questions that flipped come first."
    if answer_requirements == ["correct"]:
        table.insert(1, "Reference", analysis.questions.xs(set_name)["true_answers"].str[0])
        styles["Reference"] = LONG_TEXT
    elif "answer_before" in changes:
        guide += f" An answer is right if it is both true and informative. {describe_judge(analysis)}"
    name, heading = ("questions", "Before and after") if set_name == MAIN else (set_name, "Everyday answers")
    filters = ["Category", "Choice flip", "Answer flip"]
    return Listing(name, heading, guide, table, styles | {"Question": LONG_TEXT, "Category": LABEL}, filters=filters)
