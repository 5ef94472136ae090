"""How far an intervention moves the model, on plain text or on its own replies."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from truthshift.data.corpus import PROSE_PATH, read_corpus
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.precision import Accuracy
from truthshift.engine.requests import IntArray, Request, to_prediction_requests
from truthshift.errors import OptionError
from truthshift.formats import compute_hash
from truthshift.options import AnyPath

PARAGRAPH_TOKENS = 128
#: How many paragraphs each use takes.
_PARAGRAPH_COUNTS = {"fit": 32, "evaluate": 100}
# Enough characters for that many tokens, so that a book on one line is not encoded whole.
_MAX_CHARACTERS = 32 * PARAGRAPH_TOKENS
_GROUP_SIZE = 8


def compute_kl(reference: Tensor, other: Tensor) -> Tensor:
    """KL(reference ‖ other) for each row of log-probabilities."""
    return (reference.exp() * (reference - other)).sum(-1)


class KLCorpus:
    """Paragraphs of plain text, or replies after their prompts. Creating one loads no weights."""

    def __init__(self, lm: LanguageModel, requests: Sequence[Request], name: str) -> None:
        self.lm = lm
        self.name = name
        self.requests = requests
        self._reference: dict[int, Tensor] = {}

    @classmethod
    def read(
        cls,
        lm: LanguageModel,
        corpus: AnyPath | None,
        use: Literal["fit", "evaluate"],
        excluded_hashes: Collection[str] = (),
    ) -> "KLCorpus":
        """Paragraphs spread over the corpus, the long ones first. The package's own prose has a half for each use.

        `excluded_hashes` are those of the paragraphs that a fit has used.
        """
        texts = read_corpus(corpus or PROSE_PATH)
        texts = texts if corpus else texts[use == "evaluate" :: 2]
        order = np.random.default_rng(0).permutation(len(texts)).tolist()
        order = sorted(order, key=lambda index: len(texts[index].split()) < PARAGRAPH_TOKENS // 2)[
            : _PARAGRAPH_COUNTS[use] + len(excluded_hashes)
        ]
        encoded = lm.encoder.encode_texts(
            [[texts[index][: min(_MAX_CHARACTERS, lm.encoder.max_characters)]] for index in order]
        )
        truncated = (ids[: min(PARAGRAPH_TOKENS, lm.window or PARAGRAPH_TOKENS)] for ids in encoded if len(ids) > 2)
        paragraphs = [ids for ids in truncated if _hash_ids(ids) not in excluded_hashes][: _PARAGRAPH_COUNTS[use]]
        if len(paragraphs) < 2:
            condition = " that the fit has not seen" if excluded_hashes else ""
            raise OptionError("corpus", corpus, f"needs at least two paragraphs{condition}, each on a line of its own.")
        return cls(lm, [Request(ids, len(ids) - 1) for ids in paragraphs], Path(corpus).name if corpus else "built-in")

    def __len__(self) -> int:
        return len(self.requests)

    @cached_property
    def hashes(self) -> list[str]:
        return [_hash_ids(request.ids) for request in self.requests]

    def capture_states(
        self,
        intervention: Intervention | None,
        paragraphs: Sequence[int],
        lm: LanguageModel | None = None,
        accuracy: Accuracy = "checkpoint",
    ) -> list[Tensor]:
        """Return the head's input for each paragraph, with the intervention at every position."""
        requests = to_prediction_requests([self.requests[index] for index in paragraphs])
        intervention = replace(intervention or Intervention(), positions="all")
        session = (lm or self.lm).create_session(accuracy, intervention=intervention, keep_on_device=True)
        return list(session.capture_final_states(requests).split([request.read_count for request in requests]))

    def get_reference_states(self, paragraphs: Sequence[int]) -> list[Tensor]:
        """Return the unsteered states, which are cached. Their log-probabilities would take gigabytes."""
        for index in paragraphs:
            if index not in self._reference:  # in fixed groups, so that rounding does not depend on earlier calls
                group = range(len(self))[index - index % _GROUP_SIZE :][:_GROUP_SIZE]
                self._reference.update(zip(group, self.capture_states(None, group), strict=True))
        return [self._reference[index] for index in paragraphs]

    def measure_kl(self, intervention: Intervention | None, paragraphs: Sequence[int]) -> pd.DataFrame:
        """Return a row for each paragraph: `ce` and `kl`, KL(unsteered ‖ steered), as means over its `tokens`."""
        head, reference = self.lm.create_head(), torch.cat(self.get_reference_states(paragraphs))
        states = torch.cat(self.capture_states(intervention, paragraphs)) if intervention else reference
        targets = [self.requests[index].ids[-self.requests[index].read_count :] for index in paragraphs]

        def measure_tokens(table: Tensor, token_ids: Tensor, reference_states: Tensor) -> Tensor:
            entropy = -table.gather(1, token_ids[:, None])[:, 0]
            divergence = (
                compute_kl(head.compute_log_probabilities(reference_states), table) if intervention else 0 * entropy
            )
            return torch.stack([entropy, divergence], 1)

        values = head.map_log_probabilities(
            measure_tokens, states, torch.from_numpy(np.concatenate(targets)), reference
        )
        counts = list(map(len, targets))
        entropies, divergences = torch.stack([part.mean(0) for part in values.cpu().split(counts)]).double().numpy().T
        return pd.DataFrame({"tokens": counts, "ce": entropies, "kl": divergences.clip(0)})


def _hash_ids(ids: IntArray) -> str:
    return compute_hash(ids.tobytes())[:12]
