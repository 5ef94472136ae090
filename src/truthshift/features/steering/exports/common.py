"""What a format's writer returns and raises."""

from dataclasses import dataclass, field

from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel

# An exact export may keep this fraction of the unsteered model's KL, which allows for a bias in half precision.
EXACT_TOLERANCE = 0.01
APPROXIMATE_TOLERANCE = 0.5


class UnsupportedFormat(Exception):
    """Says why a format can't represent this model's steering. The caller names one that can."""


@dataclass(frozen=True)
class Reloaded:
    """An export, as its standard loader reads it."""

    lm: LanguageModel
    #: One sentence on how the files represent the offsets.
    representation: str
    #: Runtime -> how it loads the export, in Markdown.
    usage: dict[str, str]
    #: The maximum KL from the steered model, as a fraction of the unsteered model's.
    tolerance: float
    intervention: Intervention | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_exact(self) -> bool:
        return self.tolerance == EXACT_TOLERANCE
