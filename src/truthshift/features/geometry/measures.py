"""Measures a shard of a plan: one record for each row, context, pairing and layer."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from truthshift.features.geometry.user_measures import Measure, apply_measure
from truthshift.features.geometry.vector_store import VectorShard
from truthshift.formats import ORDERS, Item
from truthshift.prompting.activations import Activations
from truthshift.prompting.plan import Plan
from truthshift.stats.geometry import compare_pairings, compute_answer_share, compute_lens_ratio, draw_orders

#: The columns of a row that the measures table repeats, beside the user's.
REPEATED_COLUMNS = ["record", "claim", "label", "stance"]
_BATCH_SIZE = 16


def create_vector_shard(plan: Plan, rows: list[int], activations: Mapping[Item, Activations]) -> VectorShard:
    vectors = [activations[item].truth_vectors for row in rows for item in plan.items[row].values()]
    return rows, torch.stack(vectors).unflatten(0, (len(rows), -1)).cpu()


def create_row_table(plan: Plan) -> pd.DataFrame:
    """Each row's claim and the text of its contexts, indexed by row."""
    rows = plan.claims.rows[REPEATED_COLUMNS].assign(claim_number=lambda table: pd.factorize(table["claim"])[0])
    for kind in plan.kinds[1:]:
        rows[f"{kind}_text"] = [items[kind].context for items in plan.items.values()]
    return rows


def measure_rows(
    plan: Plan,
    rows: list[int],
    activations: dict[Item, Activations],
    resolution: float,
    user_measures: Mapping[str, Measure],
) -> pd.DataFrame:
    """The measures are computed on the device of the activations, in batches that have one label and one draw."""
    labels, draws = plan.claims.all_rows["label"], {row: draw_orders(plan.seed, row) for row in rows}
    cases = list(product(rows, plan.kinds[1:]))
    pairs = [(activations[plan.items[row][kind]], activations[plan.items[row]["none"]]) for row, kind in cases]
    groups: dict[tuple[bool | None, tuple[int, int]], list[int]] = defaultdict(list)
    for index, (row, _) in enumerate(cases):
        groups[None if pd.isna(labels[row]) else bool(labels[row]), draws[row]].append(index)
    results, order = [], []
    for (label, draw), indices in groups.items():
        for start in range(0, len(indices), _BATCH_SIZE):
            order += (batch := indices[start : start + _BATCH_SIZE])
            pairings = _measure_pairs([pairs[index] for index in batch], label, draw, resolution, user_measures)
            results.append(torch.stack([torch.stack(list(curves.values())) for curves in pairings.values()], 2).float())
    values = torch.cat(results, 1).cpu().numpy()[:, np.argsort(order)]  # [measures, cases, pairings, layers]

    records = [
        {
            "row": row,
            "context": kind,
            "pairing": pairing,
            "followed": with_context.followed and without.followed,
            "followed_with": with_context.followed,
            "followed_without": without.followed,
            "order_with": ORDERS[draws[row][0]] if pairing == "independent" else None,
            "order_without": ORDERS[draws[row][1]] if pairing == "independent" else None,
        }
        for (row, kind), (with_context, without) in zip(cases, pairs, strict=True)
        for pairing in pairings
    ]
    layer_count = values.shape[-1]
    categories = {"context": plan.kinds[1:], "pairing": list(pairings), "order_with": ORDERS, "order_without": ORDERS}
    frame = pd.DataFrame(records).astype({name: pd.CategoricalDtype(list(names)) for name, names in categories.items()})
    frame = frame.loc[frame.index.repeat(layer_count)].reset_index(drop=True)
    columns = {"layer": np.tile(np.arange(1, layer_count + 1), len(records))}
    columns |= {name: measure.ravel() for name, measure in zip(pairings["balanced"], values, strict=True)}
    return pd.concat([frame.iloc[:, :3], pd.DataFrame(columns), frame.iloc[:, 3:]], axis=1)


def _measure_pairs(
    pairs: list[tuple[Activations, Activations]],
    label: bool | None,
    draw: tuple[int, int],
    resolution: float,
    user_measures: Mapping[str, Measure],
) -> dict[str, dict[str, Tensor]]:
    """Pairing -> measure -> [pairs, layers], from pairs of activations with and without context."""

    def stack_field(name: str) -> list[Tensor]:
        return [torch.stack([getattr(item, name) for item in side], 1).double() for side in zip(*pairs, strict=True)]

    with_context, without = stack_field("blocks")
    pairings = compare_pairings(with_context, without, label, draw, resolution)
    for name, measure in user_measures.items():
        vectors, baseline = (torch.sub(*blocks.unbind(-3)) for blocks in (with_context, without))
        for pairing, values in {
            "balanced": apply_measure(name, measure, vectors.mean(0), baseline.mean(0)),
            "matched": apply_measure(name, measure, vectors, baseline).mean(0),
            "independent": apply_measure(name, measure, vectors[draw[0]], baseline[draw[1]]),
        }.items():
            pairings[pairing][name] = values.masked_fill(pairings[pairing]["theta"].isnan(), torch.nan)
    if pairs[0][0].lens is not None:
        lens_with, lens_without = stack_field("lens")
        for pairing, ratio in compute_lens_ratio(lens_with, lens_without, draw).items():
            pairings[pairing]["lens_ratio"] = ratio
    answer_shares = {
        "answer_share": compute_answer_share(with_context, resolution),
        "answer_share_without": compute_answer_share(without, resolution),
    }
    return {pairing: measures | answer_shares for pairing, measures in pairings.items()}
