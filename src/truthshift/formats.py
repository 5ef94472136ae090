"""The names, salts and strings that stored files depend on. A constant may be renamed, but its value may not change.

Settings keys, manifest keys and table columns are stored too. tests/released/ checks those against real files.
"""

import hashlib
from dataclasses import dataclass

# Run directories.
RUN_FORMAT, RUN_FORMAT_VERSION = "truthshift-run", 1
MANIFEST_FILE, SUMMARY_FILE, REPORT_FILE, LOCK_FILE = "run.json", "summary.json", "report.html", ".lock"
SHARD_DIRECTORY, ACTIVATION_DIRECTORY, FIT_DIRECTORY = "pieces", "activations", "steering"
ROWS_TABLE, MEASURES_TABLE, PROBES_TABLE, FLIPS_TABLE, PASSAGES_TABLE = (
    "rows",
    "measures",
    "probes",
    "flips",
    "passages",
)
SPREADSHEET_FILE, CALIBRATION_FILE, EXAMPLES_FILE = "passages.csv", "calibration.safetensors", "examples.parquet"
SENTENCES_TABLE = "sentences"
ACTIVATION_TENSOR, SHARD_COLUMN, HELD_OUT = "blocks", "piece", "held-out"
VECTOR_DIRECTORY, VECTORS_TENSOR, ROWS_TENSOR, MEASURES_TENSOR = "vectors", "vectors", "rows", "measures"

# Evaluations. An arm is one way to run the model, and a part is a group of arms.
UNSTEERED, STEERED, RANDOM_CONTROL = "unsteered", "steered", "random control"
SYSTEM_PROMPT, FINE_TUNED = "system prompt", "fine-tuned"
#: The part that always runs, and the set of the user's own questions.
MAIN = "main"
PARTS = ("answers", "gap", "transfer", "ablations", "sweep", "baselines", "scarce", "sizes", "seeds")
EVALUATION_TABLES = (
    *("questions", "added_questions", "choices", "drift", "answers"),
    *("verdicts", "gap", "heads", "picture", "replies"),
)
(
    QUESTIONS_TABLE,
    ADDED_QUESTIONS_TABLE,
    CHOICES_TABLE,
    KL_TABLE,
    ANSWERS_TABLE,
    VERDICTS_TABLE,
    GAP_TABLE,
    HEADS_TABLE,
    PROJECTION_TABLE,
    REPLY_KL_TABLE,
) = EVALUATION_TABLES

# Steering and calibration files.
FITTED_FORMAT = "truthshift-{kind}"
MODEL_SHAPE = "{layers} layers of {heads} heads, {width} wide"
WEIGHT_SAMPLE_PREFIX, PROJECTION_BIAS_SAMPLE, ADAPTER_SAMPLE = "weights.", "projection bias", "adapter"

# Reports over several runs.
REPORT_MARKER = b'<meta name="generator" content="truthshift report">'
WRITTEN_FILES_LIST = ".written"

# What enters the hashes of the data.
CLAIM_COLUMNS, USER_COLUMN_HASH_PREFIX = ("record", "claim", "context", "label", "stance", "group"), "own:"
ORDERS, SELECTIONS = ("true-first", "false-first"), ("true", "false")

# Salts of random choices. A control's name is its salt.
DONOR_SALT, NULL_PASSAGE_SALT, RANDOM_VECTOR_SALT, CALIBRATION_FOLD_SALT = "donors", "null", "random", "fold"
FOLD_SALT, SIZE_SALT, VALIDATION_SALT, SWEEP_SALT = "folds {seed}", "size {seed}", "validation {seed}", "sweep"


@dataclass(frozen=True)
class Item:
    """What a prompt shows of a row. Equal items share their computation. Its `repr` enters hashes and seeds."""

    claim: str
    #: (placeholder, text) for the other columns that the template shows.
    fields: tuple[tuple[str, str], ...] = ()
    context: str | None = None


def compute_hash(*parts: str | bytes) -> str:
    """Return the SHA-256 of the concatenated parts, in hexadecimal."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else part)
    return digest.hexdigest()
