"""The options of a report over several runs. `--help` imports this module, so it stays light."""

from dataclasses import dataclass
from typing import Final, Literal

from truthshift.errors import OptionError
from truthshift.options import PAIRING, Pairing, check_choice

Bands = Literal["interval", "standard-error"]
BANDS: Final[Bands] = "interval"


@dataclass(frozen=True)
class View:
    """Which of a geometry run's numbers are shown."""

    pairing: Pairing = PAIRING
    followed_only: bool = False
    bands: Bands = BANDS

    def __post_init__(self) -> None:
        check_choice("pairing", self.pairing, Pairing)
        check_choice("bands", self.bands, Bands)
        if self.followed_only not in (True, False):
            raise OptionError("followed_only", self.followed_only, "must be true or false.")
