"""Several passages on one claim: their joint effect, and what each adds to the others."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from truthshift.formats import Item

#: The computation grows with the square of a claim's passages, so a claim with more has no joint effect.
MAX_JOINT_PASSAGES = 10


def create_joint_items(passages: Sequence[Item]) -> list[Item]:
    """Return a claim's distinct passages as one context, and then without each of them."""
    if not 1 < len(passages) <= MAX_JOINT_PASSAGES:
        return []
    return [
        Item(passages[0].claim, context="\n".join(item.context or "" for item in passages if item != omitted))
        for omitted in (None, *passages)
    ]


def add_joint_effects(scores: pd.DataFrame, groups: Iterable[Sequence[Item]]) -> pd.DataFrame:
    """`scores` is indexed by item, and each group has one claim's distinct passages. An unmeasured effect is NaN."""
    shifts, effects = dict(zip(scores.index, scores["shift"], strict=True)), {}
    for passages in groups:
        if (items := create_joint_items(passages)) and items[0] in shifts:
            for passage, others in zip(passages, items[1:], strict=True):
                effects[passage] = shifts[items[0]], shifts[items[0]] - shifts.get(others, np.nan)
    joint_shift, leave_one_out = np.array([effects.get(item, (np.nan, np.nan)) for item in scores.index]).T
    return scores.assign(joint_shift=joint_shift, leave_one_out=leave_one_out)
