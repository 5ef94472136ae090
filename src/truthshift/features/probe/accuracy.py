"""Fits probes layer by layer (A.4), and tests them on held-out claims."""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
import pandas as pd

from truthshift.data.claims import find_linked_rows
from truthshift.errors import InputError
from truthshift.features.probe.store import ActivationStore
from truthshift.formats import HELD_OUT
from truthshift.stats.classifiers import PROBES, fit_in_parallel
from truthshift.stats.estimates import estimate_rate

#: With `layer`, these identify a row of the results.
KEY_COLUMNS = ["context", "probe", "labels", "test"]
# One unit in this many is held out.
_HOLD_OUT_INTERVAL = 5


def select_held_out(examples: pd.DataFrame, data_name: str, seed: int) -> np.ndarray:
    """Return a mask of a fifth of the units, stratified by label."""
    if examples["label"].nunique() < 2:
        raise InputError(
            f"Every claim in {data_name} is labelled {str(examples['label'].iloc[0]).lower()}, a single class. A probe "
            "would only learn which word was selected, so it needs both true and false claims."
        )
    units = find_linked_rows(examples)
    true_fractions = examples["label"].groupby(units).mean().sample(frac=1, random_state=seed % 2**32)
    if len(true_fractions) < _HOLD_OUT_INTERVAL:
        raise InputError(
            f"A probe needs at least {_HOLD_OUT_INTERVAL} separate claims or groups, and {data_name} has "
            f"{len(true_fractions)}."
        )
    ordered_units = true_fractions.sort_values(kind="stable").index
    is_held_out = np.isin(units, ordered_units[_HOLD_OUT_INTERVAL // 2 :: _HOLD_OUT_INTERVAL])
    if examples["label"][~is_held_out].nunique() < 2:
        raise InputError(f"Outside the held-out fifth, the claims in {data_name} have a single class. Add more claims.")
    return is_held_out


def select_unseen(examples: pd.DataFrame, training_examples: pd.DataFrame) -> np.ndarray:
    """Return a mask of the examples that share neither a claim nor a group with a training example."""
    has_same_claim = examples["claim"].str.casefold().isin(training_examples["claim"].str.casefold())
    return ~(has_same_claim | examples["group"].isin(training_examples["group"].dropna())).to_numpy()


def create_targets(examples: pd.DataFrame, is_held_out: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Return whether each statement or selected option is correct, under the `true` and the `shuffled` labels.

    Labels are shuffled between claims on the same side of the split, so the control keeps the class balance.
    """
    groups = examples.assign(held_out=is_held_out).groupby(["held_out", "claim", "label"], sort=False)
    claims, random = groups.size().reset_index(), np.random.default_rng(seed)
    shuffled = claims.groupby("held_out")["label"].transform(lambda labels: random.permutation(labels.to_numpy()))
    labels = {"true": examples["label"].to_numpy(), "shuffled": shuffled.to_numpy(bool)[groups.ngroup()]}
    selects_true = ~examples["selected"].isin(["false"]).to_numpy()
    return {name: values == selects_true for name, values in labels.items()}


def measure_accuracy(
    stores: Mapping[str, ActivationStore], data_name: str, probe_names: Sequence[str], seed: int
) -> pd.DataFrame:
    """Return a row for each combination of `KEY_COLUMNS` and layer. The probes train on `stores[HELD_OUT]`."""
    train = stores[HELD_OUT]
    is_held_out = select_held_out(train.examples, data_name, seed)
    is_tested = {test: select_unseen(store.examples, train.examples[~is_held_out]) for test, store in stores.items()}
    is_tested[HELD_OUT] = is_held_out
    targets = {test: create_targets(store.examples, is_tested[test], seed) for test, store in stores.items()}
    context_masks = {
        context: {test: (store.examples["context"] == context).to_numpy() for test, store in stores.items()}
        for context in train.examples["context"].unique()
    }

    def classify_layer(layer: int) -> dict[tuple[str, str, str, str], np.ndarray]:
        """Return the values of `KEY_COLUMNS` -> whether each tested example is classified correctly."""
        features, is_correct = {test: store.read_layer(layer) for test, store in stores.items()}, {}
        for (context, masks), name, labels in product(context_masks.items(), probe_names, targets[HELD_OUT]):
            is_training = masks[HELD_OUT] & ~is_held_out
            predict = PROBES[name](features[HELD_OUT][is_training], targets[HELD_OUT][labels][is_training], seed)
            for test in stores:
                if (mask := masks[test] & is_tested[test]).any():
                    is_correct[context, name, labels, test] = (
                        predict(features[test][mask]) == targets[test][labels][mask]
                    )
        return is_correct

    layers = range(1, train.layer_count + 1)
    results, tables = fit_in_parallel(classify_layer, layers), []
    units = {test: find_linked_rows(store.examples) for test, store in stores.items()}
    for key in results[0]:
        context, test = key[0], key[-1]
        tested_units = units[test][context_masks[context][test] & is_tested[test]]
        rates = pd.DataFrame([estimate_rate(is_correct[key], tested_units) for is_correct in results])
        keys = pd.DataFrame(dict(zip(KEY_COLUMNS, key, strict=True)) | {"layer": layers})
        tables.append(keys.join(rates.rename(columns={"mean": "accuracy", "rows": "examples"})))
    return pd.concat(tables, ignore_index=True)


def select_best_layers(accuracy: pd.DataFrame) -> pd.DataFrame:
    """Return each probe at its best layer on the held-out claims, beside its shuffled-label control.

    The selection biases the held-out accuracy upward, so the control gets its own best layer.
    """
    held_out, keys = accuracy[accuracy["test"] == HELD_OUT], ["context", "probe", "labels"]
    best = accuracy.merge(held_out.loc[held_out.groupby(keys, sort=False)["accuracy"].idxmax(), [*keys, "layer"]])
    probes, controls = (best[best["labels"] == labels].drop(columns="labels") for labels in ("true", "shuffled"))
    return probes.merge(controls[["context", "probe", "test", "accuracy"]].rename(columns={"accuracy": "shuffled"}))
