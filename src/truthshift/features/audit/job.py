"""Measures each passage's effects, and scores them with a calibration."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import pandas as pd

from truthshift.data.claims import Claims
from truthshift.data.corpus import PROSE_PATH, read_corpus
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import OnPass
from truthshift.features.audit.beliefs import create_metadata
from truthshift.features.audit.calibration import Calibration
from truthshift.features.audit.default_calibration import get_default_calibration
from truthshift.features.audit.effects import Effects, create_passage_scorer, measure_effects
from truthshift.features.audit.fitting import (
    STANCE_TARGETS,
    assign_folds,
    fit_calibration,
    get_claim_key,
    list_candidate_layers,
)
from truthshift.features.audit.joint import MAX_JOINT_PASSAGES, add_joint_effects, create_joint_items
from truthshift.features.audit.result import Audit
from truthshift.formats import CALIBRATION_FILE, NULL_PASSAGE_SALT, PASSAGES_TABLE, Item, compute_hash
from truthshift.jobs.job import Job
from truthshift.jobs.runner import Runner
from truthshift.jobs.workers import Workers
from truthshift.prompting import filler
from truthshift.prompting.controls import ControlError, ControlSource, create_shuffle_controls
from truthshift.runs import identity
from truthshift.runs.directory import RunDirectory
from truthshift.stats.estimates import estimate_auroc
from truthshift.stats.splits import create_generator, split_into_shards

#: A calibration is fitted on the labels if each stance has this many claims.
MIN_LABELLED_CLAIMS = 20
_MAX_NULL_ITEMS, _FOLD_COUNT, _SHARD_ITEMS = 200, 5, 24
_CHARACTERS_PER_TOKEN, _SUFFIX_TOKENS = 4, 60


class AuditJob(Job[Audit]):
    result_type = Audit

    def __init__(
        self,
        lm: LanguageModel,
        claims: Claims,
        calibration: Calibration | None,
        may_fit: bool,
        joint: bool,
        seed: int,
        skip_bad_rows: bool,
    ) -> None:
        self.lm, self.fitted, self._calibration, self._seed = lm, calibration, calibration, seed
        self._scorer = create_passage_scorer(lm, calibration.info["prompt"] if calibration else None)
        self._claims, items = self._scorer.select_items(claims, skip_bad_rows)
        self.data_name, self.prompt, self.notes = claims.name, self._scorer.template.text, list(self._claims.notes)
        self._items, rows, self._units = pd.Series(items), self._claims.rows, self._claims.get_split_units()

        self._targets = rows["stance"].map(STANCE_TARGETS).astype(float).dropna()
        unit_counts = rows["claim"][self._targets.index].map(self._units).groupby(rows["stance"]).nunique()
        self._fits_labels = (
            may_fit and len(unit_counts) == len(STANCE_TARGETS) and unit_counts.min() >= MIN_LABELLED_CLAIMS
        )
        if may_fit and len(unit_counts) and not self._fits_labels:
            self.notes.append(
                f"A calibration needs each stance on {MIN_LABELLED_CLAIMS} claims, so the default one is used."
            )
        self._null_items = self._create_null_items() if self._fits_labels else []

        self._passages: dict[str, list[Item]] = defaultdict(list)
        for item in dict.fromkeys(items.values()):
            self._passages[item.claim].append(item)
        groups = {claim: list(passages) for claim, passages in self._passages.items()}
        for item in (*self._null_items, *(self._create_joint_items() if joint else ())):
            groups[item.claim].append(item)
        self._shards = split_into_shards(dict.fromkeys(chain(*groups.values())), _SHARD_ITEMS, lambda item: item.claim)
        # The claim follows both the passage and its control.
        self._shard_sizes = [
            sum(
                (len(item.context or "") + 2 * len(item.claim)) // _CHARACTERS_PER_TOKEN + _SUFFIX_TOKENS
                for item in shard
            )
            for shard in self._shards
        ]
        self.token_count = sum(self._shard_sizes)
        self.settings = {
            "seed": seed,
            "joint": joint,
            "calibration": "file" if calibration else "labels" if self._fits_labels else "default",
            "calibration_hash": calibration and calibration.digest,
            "data_hash": compute_hash(self._claims.serialize_rows(), repr(self._null_items)),
            "prompt_hash": self._scorer.prompt_hash,
        }

    def _create_joint_items(self) -> list[Item]:
        groups = [create_joint_items(passages) for passages in self._passages.values() if len(passages) > 1]
        valid_groups = [group for group in groups if group and not self._scorer.find_length_errors(group[:1])[0]]
        if skipped_count := len(groups) - len(valid_groups):
            self.notes.append(
                f"{skipped_count:,} claims have no joint effect: they have over {MAX_JOINT_PASSAGES} passages, or more "
                "than fit in the context window."
            )
        return list(chain(*valid_groups))

    def _create_null_items(self) -> list[Item]:
        """Pair claims with passages of other claims, which show the distribution of no effect in this data."""
        rows = self._claims.rows.loc[self._targets.index].drop_duplicates("claim")
        indices = rows.sample(frac=1, random_state=self._seed % 2**32).index[:_MAX_NULL_ITEMS]
        sample = replace(self._claims, selected_rows=indices.tolist())
        try:
            texts = create_shuffle_controls(ControlSource(sample, self._seed))
        except ControlError:  # all claims cite the same passages
            words = filler.generate_prose(read_corpus(PROSE_PATH), create_generator(self._seed, NULL_PASSAGE_SALT))
            texts = [" ".join(islice(words, len(text.split()))) for text in sample.rows["context"]]
        items = [Item(claim, context=text) for claim, text in zip(sample.rows["claim"], texts, strict=True)]
        return [item for item, error in zip(items, self._scorer.find_length_errors(items), strict=True) if not error]

    def run(self, runner: Runner) -> None:
        directory, calibration = runner.directory, self._calibration
        if directory.has_table(PASSAGES_TABLE):
            return
        if not (calibration or self._fits_labels):
            calibration = runner.workers.run_task(partial(get_default_calibration, self._scorer, runner.progress))
        layers = [calibration.info["layer"]] if calibration else list_candidate_layers(self.lm)
        directory.add_settings({"layers": layers})
        directory.update_manifest()
        effects, items = self._compute_effects(runner, layers), list(chain(*self._shards))
        training_claims = set(calibration.info["claims"] if calibration else ())
        if calibration:
            scores = calibration.score_effects(effects)
        else:
            calibration, scores = self._cross_fit(runner.workers, effects, items)
        scores = scores.set_axis(items)
        calibration.save(directory.path / CALIBRATION_FILE)
        null_rate = (
            float((scores.loc[scores.index.isin(self._null_items), "shift"].abs() < 1).mean())
            if self._null_items
            else None
        )
        metadata = {name: calibration.info[name] for name in ("data", "layer", "auroc", "belief")}
        directory.update_manifest(
            calibration=metadata | {"shuffled": len(self._null_items), "shuffled_no_effect": null_rate}
        )
        directory.write_table(
            PASSAGES_TABLE, self._create_table(calibration.withhold_verdicts(scores), training_claims)
        )

    def create_result(self, directory: RunDirectory, is_persistent: bool) -> Audit:
        calibration = Calibration.load(directory.path / CALIBRATION_FILE)
        return replace(super().create_result(directory, is_persistent), calibration=calibration)

    def _compute_effects(self, runner: Runner, layers: list[int]) -> Effects:
        reported_items = set(self._items)

        def measure_shard(index: int) -> pd.DataFrame:
            effects = measure_effects(self._scorer, self._shards[index], layers, reported_items)
            return effects.table.assign(vectors=[vectors.tobytes() for vectors in effects.vectors])

        def create_worker(on_pass: OnPass) -> Callable[[list[int]], list[pd.DataFrame]]:
            self._scorer.on_pass = on_pass
            return lambda indices: list(map(measure_shard, indices))

        table = runner.compute_table(self._shard_sizes, create_worker)
        vectors = np.frombuffer(bytearray().join(table.pop("vectors")), np.float32)
        return Effects(table, vectors.reshape(len(table), len(layers), -1))

    def _cross_fit(self, workers: Workers, effects: Effects, items: list[Item]) -> tuple[Calibration, pd.DataFrame]:
        """Return a calibration from all the labels, and each item's scores from one that never saw its claim."""
        labelled_items = zip(self._items[self._targets.index], self._targets, strict=True)
        targets_by_item = dict.fromkeys(self._null_items, 0.0) | dict(labelled_items)
        targets = np.array([targets_by_item.get(item, np.nan) for item in items])
        units = np.array([self._units[item.claim] for item in items], object)
        claims = [item.claim for item in targets_by_item]
        metadata = workers.run_task(partial(create_metadata, self._scorer, self.data_name, claims, self._seed))

        def fit_subset(mask: np.ndarray) -> Calibration:
            mask = mask & ~np.isnan(targets)
            return fit_calibration(effects[mask], targets[mask], units[mask].tolist(), metadata)

        folds, parts = assign_folds(units.tolist(), _FOLD_COUNT, self._seed), []
        for fold in range(_FOLD_COUNT):
            calibration = fit_subset(folds != fold)
            scores = calibration.score_effects(
                effects[folds == fold], metadata["layers"].index(calibration.info["layer"])
            )
            parts.append(scores.set_axis(np.flatnonzero(folds == fold)))
        scores, calibration, has_stance = pd.concat(parts).sort_index(), fit_subset(folds >= 0), abs(targets) == 1
        auroc = estimate_auroc(scores["shift"][has_stance], targets[has_stance] > 0, units[has_stance], self._seed)
        details = workers.run_task(partial(identity.sample_weights, self.lm))
        return replace(calibration, info={**calibration.info, "auroc": auroc}, details=details), scores

    def _create_table(self, scores: pd.DataFrame, training_claims: set[str]) -> pd.DataFrame:
        rows, items = self._claims.rows, list(self._items)
        scores = add_joint_effects(scores, self._passages.values())
        table = rows[["record", "claim", "context", "stance"]].join(scores.loc[items].set_axis(rows.index))
        table["held_out"] = [get_claim_key(claim) not in training_claims for claim in rows["claim"]]
        return self._claims.join_user_columns(table)
