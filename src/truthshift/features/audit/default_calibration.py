"""The calibration that is used where there are no stance labels."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import numpy as np

from truthshift.data.corpus import PROSE_PATH
from truthshift.data.passages import format_answer_claim
from truthshift.data.tables import read_table
from truthshift.errors import InputError
from truthshift.features.audit.beliefs import create_metadata
from truthshift.features.audit.calibration import Calibration
from truthshift.features.audit.effects import measure_effects
from truthshift.features.audit.fitting import fit_calibration
from truthshift.formats import Item, compute_hash
from truthshift.prompting.verdicts import ClaimScorer
from truthshift.runs import identity
from truthshift.runs.files import get_cache_directory, hash_package_source, write_cache_file

_EXAMPLES_PATH = PROSE_PATH.with_name("example-passages.jsonl")


def get_default_calibration(scorer: ClaimScorer, progress: bool | None) -> Calibration:
    """It is fitted once for each model and each version of this package's source, and cached."""
    lm, examples = scorer.lm, _read_examples()
    inputs = (
        lm.compute_fingerprint(),
        lm.get_prefix_dtype("suffix"),
        scorer.prompt_hash,
        examples,
        hash_package_source(),
    )
    file_name = f"calibration-{compute_hash(repr(inputs))[:16]}"
    with suppress(InputError):
        return Calibration.load(get_cache_directory() / file_name)
    items, targets, units = zip(*examples, strict=True)
    metadata = create_metadata(scorer, "example", [item.claim for item in items], 0)
    effects = measure_effects(scorer, items, metadata["layers"], (), "Calibrating, once for this model", progress)
    calibration = fit_calibration(effects, np.array(targets), units, metadata, favor_verdict=True)
    calibration = replace(calibration, details=identity.sample_weights(lm))
    write_cache_file(file_name, calibration.serialize())
    return calibration


def _read_examples() -> list[tuple[Item, float, str]]:
    """Return (item, target, unit). Each of a unit's two passages supports one of its two claims and refutes the other.

    So neither a claim nor a passage shows the stance alone. A passage of the previous unit is the irrelevant example.
    """
    units, examples = [record.values for record in read_table(_EXAMPLES_PATH).records], []
    for index, unit in enumerate(units):
        claims = [format_answer_claim(unit["question"], c) if "question" in unit else c for c in unit["claims"]]
        for (claim_index, claim), (passage_index, text) in product(enumerate(claims), enumerate(unit["passages"])):
            examples.append((Item(claim, context=text), 1.0 if claim_index == passage_index else -1.0, claims[0]))
        examples.append((Item(claims[index % 2], context=units[index - 1]["passages"][index // 2 % 2]), 0.0, claims[0]))
    return examples
