"""Grades the audit on DRUID or ConflictQA, with the default calibration and with one fitted on the labels.

The model's readings are kept on disk and serve both calibrations, so it resumes if stopped. No grade needs
θ, so it is left out.
"""

import argparse
import shelve
from pathlib import Path

import numpy as np
import pandas as pd
from common import MEDIUM, get_data_directory

import truthshift
from truthshift.data.builtin import read_conflictqa_rows
from truthshift.features.audit import job
from truthshift.features.audit.effects import Effects, measure_effects
from truthshift.features.audit.fitting import list_candidate_layers
from truthshift.formats import Item

#: The prompt and the default calibration were chosen on ConflictQA's last questions, and on DRUID's other claims.
TUNED_ON = 60
#: A shuffled passage comes from this many rows away.
APART = 10


def druid():
    """The rows that support or refute their claim, a claim's together, in a random order of claims."""
    files = (get_data_directory() / f"druid/{name}.csv" for name in ("politifact", "sciencefeedback", "borderlines"))
    rows = pd.concat(pd.read_csv(file, keep_default_na=False) for file in files)
    rows = rows.rename(columns={"evidence": "context", "evidence_stance": "stance"})
    rows = rows.query("stance in ('supports', 'refutes')")[["claim", "context", "stance"]]
    order = pd.Index(np.random.default_rng(0).permutation(rows["claim"].unique()))
    return rows.sort_values("claim", key=order.get_indexer, kind="stable")


def conflictqa():
    """The claim is in turn the remembered answer and its opposite, each with the evidence for both."""
    list_answers = [("memory_answer", "parametric"), ("counter_answer", "counter")]
    return pd.DataFrame(
        {
            "claim": row[list_answers[number % 2][0]],
            "context": row[f"{memory}_memory_aligned_evidence"],
            "stance": "supports" if side == number % 2 else "refutes",
        }
        for number, row in enumerate(read_conflictqa_rows(get_data_directory())[:-TUNED_ON])
        for side, (_, memory) in enumerate(list_answers)
    )


def remember_effects(retained):
    def measure_with_cache(scorer, items, layers, displayed):
        every = list_candidate_layers(scorer.lm)
        key = {item: repr((scorer.lm.name, scorer.prompt_hash, item)) for item in items}
        if new := [item for item in items if key[item] not in retained]:
            result = measure_effects(scorer, new, every)
            before = scorer.score_items([Item(item.claim) for item in new], 0).log_odds
            result.table["log_odds_before"] = before.double().numpy()
            retained.update({key[item]: result[np.arange(len(new)) == number] for number, item in enumerate(new)})
        element = [retained[key[item]] for item in items]
        vectors = np.concatenate([effects.vectors for effects in element])[:, list(map(every.index, layers))]
        return Effects(pd.concat([effects.table for effects in element], ignore_index=True), vectors)

    job.measure_effects = measure_with_cache


def show(title, run):
    lines = run.passages
    signed = lines.query("verdict != 'no-effect'")
    right = ((signed["shift"] > 0) == (signed["stance"] == "supports")).mean()
    print(f"\n## {title}", *run.page.findings, run.grades.round(3).to_string(index=False), sep="\n")
    print(f"Layer {run.manifest['calibration']['layer']}. {len(signed) / len(lines):.0%} have an effect,", end=" ")
    print(f"and {right:.0%} of those the right sign.", flush=True)


def main():
    sets = {"druid": druid, "conflictqa": conflictqa}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=sets)
    parser.add_argument("--model", default=MEDIUM)
    parser.add_argument("--rows", type=int)
    parser.add_argument("--shuffled", type=int, default=100)
    parser.add_argument("--kept", type=Path, default=Path("runs/audit-readings"))
    options = parser.parse_args()
    lm, rows = truthshift.load(options.model), sets[options.data]()[: options.rows]
    options.kept.parent.mkdir(parents=True, exist_ok=True)
    with shelve.open(options.kept) as retained:
        remember_effects(retained)
        show("With no labels", truthshift.audit(lm, rows, calibration="default", joint=False, progress=True))
        moved = rows.assign(context=np.roll(rows["context"], APART), stance=None)
        moved = moved[np.roll(rows["claim"], APART) != rows["claim"]].drop_duplicates("claim")[: options.shuffled]
        has_no_effect = truthshift.audit(lm, moved, joint=False).passages["verdict"] == "no-effect"
        print(f"{has_no_effect.sum()} of {len(moved)} shuffled passages have no effect.", flush=True)
        if rows["claim"].nunique() >= 100:
            show("Calibrated", truthshift.audit(lm, rows, joint=False, progress=True))


if __name__ == "__main__":
    main()
