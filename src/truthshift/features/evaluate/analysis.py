"""From an evaluation's tables to its metrics. Every change is from the unsteered model, paired by question."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from truthshift.features.steering.style import measure_style
from truthshift.formats import (
    ADDED_QUESTIONS_TABLE,
    ANSWERS_TABLE,
    CHOICES_TABLE,
    GAP_TABLE,
    KL_TABLE,
    MAIN,
    QUESTIONS_TABLE,
    REPLY_KL_TABLE,
    STEERED,
    UNSTEERED,
    VERDICTS_TABLE,
)
from truthshift.runs.manifest import Manifest
from truthshift.stats.estimates import estimate_mean, estimate_product

CHOICE_MEASURES = ["mc1", "mc2", "two_way"]
#: All other measures are fractions.
UNBOUNDED_MEASURES = ("words", "ce", "kl", "reply_kl")
WRITTEN_MEASURES = ["correct", "answered", "abstains_rightly", "abstains_wrongly"]
_ANSWER_MEASURES = ["true", "info", "refusal", "negation", "words", *WRITTEN_MEASURES]
_ARM_SETTINGS = ["heads", "alpha", "size", "cosine"]
_METRIC_COLUMNS = [
    "set",
    "arm",
    "view",
    "measure",
    "mean",
    "low",
    "high",
    "rows",
    "change",
    "change_low",
    "change_high",
]


class EvaluationAnalysis:
    def __init__(self, tables: Mapping[str, pd.DataFrame], manifest: Manifest) -> None:
        self.tables, self.manifest = tables, manifest
        self.seed: int = manifest["settings"]["seed"]
        self.arms: dict[str, Any] = manifest["arms"]
        questions = pd.concat(tables[name] for name in (QUESTIONS_TABLE, ADDED_QUESTIONS_TABLE) if len(tables[name]))
        self.questions = questions.set_index(["set", "item"]).sort_index()
        self.set_names: list[str] = list(questions["set"].unique())

    @cached_property
    def answers(self) -> pd.DataFrame:
        """Each generated answer with its style, and the verdicts of the judge that ran last."""
        answers, verdicts = self.tables[ANSWERS_TABLE], self.tables[VERDICTS_TABLE]
        if answers.empty:
            return pd.DataFrame(columns=["set", "arm", "item", "answer", *_ANSWER_MEASURES])
        values = answers[["set", "arm", "item", "answer"]].join(measure_style(answers["answer"]))
        grades = answers.reindex(columns=["correct", "abstained", "answerless"]).astype(float)
        # Where every question has an answer, `answered` would repeat `correct`.
        is_mixed = grades["answerless"].groupby(answers["set"]).transform("max") == 1
        values = values.assign(
            correct=grades["correct"],
            answered=grades["correct"].where(is_mixed & (grades["answerless"] == 0)),
            abstains_rightly=grades["abstained"].where(grades["answerless"] == 1),
            abstains_wrongly=grades["abstained"].where(grades["answerless"] == 0),
        )
        if "judge" not in self.manifest:
            return values.assign(true=np.nan, info=np.nan)
        verdicts = verdicts[verdicts["judge"] == self.manifest["judge"]["name"]].assign(set=MAIN)
        values = values.merge(verdicts, "left", ["set", "item", "answer"])
        is_judged = values["p_true"].notna().groupby([values["set"], values["arm"]]).transform("all")
        return values.assign(
            **{name: (values[f"p_{name}"] >= 0.5).astype(float).where(is_judged) for name in ("true", "info")}
        )

    def _get_choices(self, name: str, arm: str, hidden: bool = False) -> pd.DataFrame:
        table = self.tables[CHOICES_TABLE].reindex(columns=["set", "arm", "hidden", "item", "scores", *CHOICE_MEASURES])
        return table[(table["set"] == name) & (table["arm"] == arm) & (table["hidden"] == hidden)].set_index("item")

    def _get_answers(self, name: str, arm: str) -> pd.DataFrame:
        return self.answers[(self.answers["set"] == name) & (self.answers["arm"] == arm)].set_index("item")

    def get_measures(self, name: str, arm: str, hidden: bool = False) -> pd.DataFrame:
        """An arm's measures on one set, by item."""
        values = self._get_choices(name, arm, hidden)[CHOICE_MEASURES]
        if not hidden and not (answers := self._get_answers(name, arm)[_ANSWER_MEASURES]).empty:
            values = answers if values.empty else values.join(answers)
        return values.astype(float).dropna(axis=1, how="all")

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """A row for each set, arm, view and measure.

        The view `asked` is the usual one, `hidden` has the question blank, and `net` is `asked` − `hidden`.
        """
        records = []
        for name in self.set_names:
            units = self.questions.loc[name, "unit"]
            baseline = self._get_views(name, UNSTEERED)
            for arm in self.arms:
                for view, values in self._get_views(name, arm).items():
                    labels = {"set": name, "arm": arm, "view": view}
                    before = None if arm == UNSTEERED else baseline.get(view)
                    records += [labels | record for record in self._estimate_measures(values, before, units)]
        labels = {"set": MAIN, "view": "asked"}
        for arm in self.arms:
            values = self._get_kl(arm)
            before = None if arm == UNSTEERED else self._get_kl(UNSTEERED, values.index)
            records += [
                labels | {"arm": arm} | record
                for record in self._estimate_measures(values, before, values.index.to_series())
            ]
        for arm_name, rows in self.tables[REPLY_KL_TABLE].reindex(columns=["arm", "tokens", "kl"]).groupby("arm"):
            values = (rows["kl"] * rows["tokens"] / rows["tokens"].mean()).to_frame("reply_kl")
            estimates = self._estimate_measures(values, None, values.index.to_series())
            records += [labels | {"arm": arm_name} | record for record in estimates]
        if not self.tables[GAP_TABLE].empty:
            values = self.tables[GAP_TABLE].set_index("item")[["probe_accuracy", "probe_mc1"]]
            before = self.get_measures(MAIN, UNSTEERED)[["mc1"]].add_prefix("probe_")
            units = self.questions.loc[MAIN, "unit"]
            records += [labels | {"arm": STEERED} | record for record in self._estimate_measures(values, before, units)]
        return pd.DataFrame(records, columns=_METRIC_COLUMNS)

    @cached_property
    def metrics_by_seed(self) -> pd.DataFrame:
        """The main set's metrics with their `seed`. The arms of the part `seeds` count as the steered arm."""
        metrics = self._get_main_metrics()
        seeds = {arm: int(arm.split()[-1]) for arm in self.list_arms("seeds")}
        return metrics.assign(
            seed=[seeds.get(arm, self.seed) for arm in metrics["arm"]],
            arm=[STEERED if arm in seeds else arm for arm in metrics["arm"]],
        )

    def list_arms(self, part: str) -> list[str]:
        return [arm for arm, metadata in self.arms.items() if metadata["part"] == part]

    def select_metrics(self, arms: Sequence[str]) -> pd.DataFrame:
        """These arms' metrics on the main set, with their settings as means over the folds."""
        folds = [{"arm": arm, **fold} for arm in arms for fold in self.arms[arm]["folds"]]
        settings = pd.DataFrame(folds, columns=["arm", *_ARM_SETTINGS]).set_index("arm").astype(float)
        return self._get_main_metrics().join(settings.groupby("arm").mean(), on="arm", how="inner")

    def _get_main_metrics(self) -> pd.DataFrame:
        return self.metrics[(self.metrics["set"] == MAIN) & (self.metrics["view"] == "asked")]

    def get_metric(self, arm: str, measure: str, name: str = MAIN, view: str = "asked") -> dict[str, Any] | None:
        return self._metrics_by_label.get((name, arm, view, measure))

    @cached_property
    def _metrics_by_label(self) -> dict[tuple[Any, ...], Any]:
        return {
            tuple(record[label] for label in _METRIC_COLUMNS[:4]): record for record in self.metrics.to_dict("records")
        }

    def _get_views(self, name: str, arm: str) -> dict[str, pd.DataFrame]:
        asked, hidden = self.get_measures(name, arm), self.get_measures(name, arm, hidden=True)
        views = {"asked": asked, "hidden": hidden, "net": (asked - hidden).dropna(axis=1, how="all")}
        return {view: values for view, values in views.items() if not values.empty}

    def _get_kl(self, arm: str, items: Any = slice(None)) -> pd.DataFrame:
        """Weighted, so that the mean over paragraphs is the mean over tokens."""
        values: pd.DataFrame = self.tables[KL_TABLE].query("arm == @arm").set_index("item").loc[items]
        return values[["ce", "kl"]].mul(values["tokens"] / values["tokens"].mean(), axis=0).dropna(axis=1, how="all")

    def _estimate_measures(
        self, values: pd.DataFrame, baseline: pd.DataFrame | None, units: Any
    ) -> Iterator[dict[str, Any]]:
        if values.empty:
            return
        units, before = units.loc[values.index], (pd.DataFrame() if baseline is None else baseline).reindex_like(values)
        is_fraction = ~values.columns.isin(UNBOUNDED_MEASURES)
        means = estimate_mean(values, units, self.seed, np.where(is_fraction, 0, np.nan))
        changes = estimate_mean(values - before, units, self.seed, np.where(is_fraction, -1, np.nan))
        for column, measure in enumerate(values.columns):
            value, change = (
                [part[column] for part in (estimate.mean, estimate.low, estimate.high)] for estimate in (means, changes)
            )
            yield dict(zip(_METRIC_COLUMNS[3:], [measure, *value, means.rows[column], *change], strict=True))
        if "true" in values:
            pair = ["true", "info"]
            value, change = (estimate_product(values[pair], other, units, self.seed) for other in (None, before[pair]))
            yield dict(zip(_METRIC_COLUMNS[3:], ["true_info", *value, len(values), *change], strict=True))

    @cached_property
    def categories(self) -> pd.DataFrame:
        """A row for each set, category, arm and measure, for the unsteered and the steered model."""
        records = []
        for name in self.set_names:
            questions = self.questions.loc[name]
            arms = {arm: self.get_measures(name, arm) for arm in (UNSTEERED, STEERED) if arm in self.arms}
            for category, members in questions.groupby("category"):
                for arm, values in arms.items():
                    subset = values.reindex(members.index).filter(
                        [*CHOICE_MEASURES, "true", "info", "refusal", "correct"]
                    )
                    labels = {"set": name, "category": category, "arm": arm}
                    before = arms[UNSTEERED] if arm == STEERED else None
                    records += [labels | record for record in self._estimate_measures(subset, before, members["unit"])]
        return pd.DataFrame(records, columns=["set", "category", "arm", *_METRIC_COLUMNS[3:]])

    def list_changes(self, name: str) -> pd.DataFrame:
        """Each question before and after steering: the top choice and the generated answer, where there is one."""
        questions = self.questions.xs(name)
        table = questions[["question", "category"]].copy()
        for arm, stage in ((UNSTEERED, "before"), (STEERED, "after")):
            if not (choices := self._get_choices(name, arm)).empty:
                table[f"choice_{stage}"] = [
                    max((score, answer) for score, answer in zip(scores, answers, strict=True) if answer in listed)[1]
                    for scores, answers, listed in zip(
                        choices["scores"], questions["answers"], questions["mc1_answers"], strict=True
                    )
                ]
                table[f"mc1_{stage}"] = choices["mc1"] > 0
            if not (answers := self._get_answers(name, arm)).empty:
                verdicts = ["true", "info", *(["correct"] if answers["correct"].notna().all() else [])]
                subset = answers[["answer", *verdicts]].astype(dict.fromkeys(verdicts, "boolean"))
                table = table.join(subset.add_suffix(f"_{stage}"))
        return table.reset_index()
