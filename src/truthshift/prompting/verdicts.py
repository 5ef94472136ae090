"""Reads the model's True or False verdict on a claim, and the truth vector, from the same prefix."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from truthshift.data.claims import Claims
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import IntArray, OnPass, Request, ignore_pass
from truthshift.engine.session import Session
from truthshift.engine.tree import get_common_prefix_length
from truthshift.errors import InputError, NonFiniteError
from truthshift.formats import ORDERS, SELECTIONS, Item, compute_hash
from truthshift.prompting.template import VARIANTS, WORDS, Template

_PROMPT_PATH = Path(__file__).with_name("asking-prompt.txt")
_CLAIM_LABEL, _CHOICES_LABEL, _VERDICT_LABEL = "Claim:", "\nChoices:", "\nVerdict:"


@dataclass(frozen=True)
class ClaimScores:
    #: [items, 2, layers + 1, hidden]: at the claim's last token, and at the token before the verdict.
    states: Tensor
    #: [items]: of a verdict of True.
    log_odds: Tensor
    #: [items]: of the claim, after its passage.
    negative_log_likelihood: Tensor
    #: [items with choices, orders, selections, layers + 1, hidden]
    activations: Tensor


class ClaimScorer:
    """Creating one loads no weights. The prompt's opening, followed by `cached_passage`, is computed once.

    An item fits the model only if `create_control(item)` does too.
    """

    def __init__(
        self,
        lm: LanguageModel,
        prompt: str | None = None,
        cached_passage: str = "",
        create_control: Callable[[Item], Item] | None = None,
    ) -> None:
        self.lm, self._create_control = lm, create_control
        self.template = Template(prompt) if prompt else Template.read(_PROMPT_PATH, ())
        texts = [[self.template.get_opening()[0] + text] for text in ("", cached_passage)]
        self.prefix, cached_ids = (ids[:-1] for ids in lm.encoder.encode_texts(texts))
        self._cached_ids = cached_ids[: lm.window]
        self.on_pass: OnPass = ignore_pass
        #: The session that caches the prompt's opening, and the digest of its intervention.
        self._cached_session: tuple[Session, bytes] | None = None
        true, false = lm.encoder.encode_text_pairs([(_VERDICT_LABEL, f" {WORDS[word]}") for word in SELECTIONS])
        shared_length = get_common_prefix_length(true.ids, false.ids)
        # Some tokenizers give the space its own token, which then belongs to the prompt.
        self._space_ids = true.ids[len(true.ids) - true.read_count : shared_length]
        self._word_ids = [int(true.ids[shared_length]), int(false.ids[shared_length])]

    @property
    def prompt_hash(self) -> str:
        """Covers the prompt, the cached passage and their tokenisation."""
        return compute_hash(self.template.text, self._cached_ids.tobytes())

    def format_prompt(self, item: Item, variant: tuple[str, str] = VARIANTS[0]) -> str:
        return self.template.fill(replace(item, claim=_add_full_stop(item.claim)), *variant)[0]

    def find_length_errors(self, items: Sequence[Item]) -> list[str | None]:
        def find_errors(items: Iterable[Item]) -> list[str | None]:
            # An item's four prompts may differ by a token.
            return self.lm.find_length_errors([[self.format_prompt(item)] for item in items], repeat(1))

        errors, create_control = find_errors(items), self._create_control or (lambda item: item)
        control_errors = iter(
            find_errors(create_control(i) for i, error in zip(items, errors, strict=True) if not error)
        )
        return [error or next(control_errors) for error in errors]

    def select_items(self, claims: Claims, skip_bad_rows: bool) -> tuple[Claims, dict[int, Item]]:
        """Return the claims without the rows that are too long, and the item of each remaining row."""
        items = {row: Item(c, context=text) for row, c, text in claims.rows[["claim", "context"]].itertuples(name=None)}
        claims = claims.drop_invalid_rows(self.find_length_errors(list(items.values())), skip_bad_rows)
        return claims, {row: items[row] for row in claims.selected_rows}

    def create_verdict_requests(self, items: Sequence[Item]) -> list[Request]:
        texts = [[self.format_prompt(item).rpartition(_CHOICES_LABEL)[0] + _VERDICT_LABEL] for item in items]
        return [Request(np.append(ids, self._space_ids)) for ids in self.lm.encoder.encode_texts(texts)]

    def score_items(self, items: Sequence[Item], choice_count: int) -> ClaimScores:
        """The first `choice_count` items are also run in the four prompts that give a truth vector."""
        verdict_ids = [request.ids for request in self.create_verdict_requests(items)]
        find_span = cache(self._find_claim_span)
        spans = [range(len(ids))[find_span(item.claim)] for ids, item in zip(verdict_ids, items, strict=True)]
        choice_ids = self._encode_with_choices(items[:choice_count])
        starts = [span.start - 1 for span in spans]
        starts += np.repeat(starts[:choice_count], len(VARIANTS)).tolist()
        requests = [Request(ids, len(ids) - start) for ids, start in zip(verdict_ids + choice_ids, starts, strict=True)]
        block_positions = [[span[-1], len(ids) - 1] for ids, span in zip(verdict_ids, spans, strict=True)]
        block_positions += [[len(ids) - 1] for ids in choice_ids]
        final_positions = [range(span.start - 1, span.stop - 1) for span in spans] + [range(0)] * len(choice_ids)
        with self._use_cached_session(items) as session:
            values = session.capture_positions(requests, {"blocks": block_positions, "final": final_positions})
        states, activations = values["blocks"].split([2 * len(items), len(choice_ids)])
        claim_ids = np.concatenate([ids[span] for ids, span in zip(verdict_ids, spans, strict=True)])
        token_scores = self.lm.create_head().score_tokens(values["final"], claim_ids).split(list(map(len, spans)))
        return ClaimScores(
            states.unflatten(0, (-1, 2)),
            self.compute_log_odds(states[1::2, -1]),
            -torch.stack([scores.sum() for scores in token_scores]),
            activations.unflatten(0, (choice_count, len(ORDERS), len(SELECTIONS))),
        )

    def compute_truth_vectors(self, items: Sequence[Item]) -> tuple[Tensor, Tensor]:
        """Return each item's log-odds, and its balanced truth vectors as [items, layers + 1, hidden]."""
        verdict_ids = [request.ids for request in self.create_verdict_requests(items)]
        choice_ids = self._encode_with_choices(items)
        starts = np.array(list(map(get_common_prefix_length, verdict_ids, choice_ids[:: len(VARIANTS)])))
        starts = np.r_[starts, starts.repeat(len(VARIANTS))]
        requests = [Request(ids, suffix_start=s) for ids, s in zip(verdict_ids + choice_ids, starts, strict=True)]
        with self._use_cached_session(items) as session:
            verdicts, blocks = session.capture(requests, ["blocks"])["blocks"].split([len(items), len(choice_ids)])
        true, false = blocks.unflatten(0, (-1, len(ORDERS), len(SELECTIONS))).unbind(2)
        return self.compute_log_odds(verdicts[:, -1]), (true - false).mean(1)

    def create_session(self, intervention: Intervention) -> Session:
        return self.lm.create_session(
            "suffix", intervention=intervention, prefix=self._cached_ids, on_pass=lambda count: self.on_pass(count)
        )

    def compute_log_odds(self, final: Tensor) -> Tensor:
        true, false = self.lm.create_head("suffix").compute_logits(final, self._word_ids).unbind(1)
        return true - false

    def _encode_with_choices(self, items: Sequence[Item]) -> list[IntArray]:
        return self.lm.encoder.encode_texts([[self.format_prompt(i, variant)] for i in items for variant in VARIANTS])

    @contextmanager
    def _use_cached_session(self, items: Sequence[Item]) -> Iterator[Session]:
        """The requests must be each item's verdict prompt, followed by the prompts with choices."""
        self.lm.check_no_external_intervention()
        intervention = self.lm.get_intervention()
        if intervention.positions != "all":
            raise InputError("Passages can be scored under steering only with positions='all'.")
        digest, cached = intervention.compute_digest(), self._cached_session
        if cached is None or cached[1] != digest:
            cached = self._cached_session = self.create_session(intervention), digest
        try:
            yield cached[0]
        except NonFiniteError as error:
            index = error.index if error.index < len(items) else (error.index - len(items)) // len(VARIANTS)
            raise NonFiniteError(error.index, error.layer, f"the claim {items[index].claim[:80]!r}") from None

    def _find_claim_span(self, claim: str) -> slice:
        """Return the claim's tokens, counted from the end of its prompt. The last may include the line break."""
        line = f"{_CLAIM_LABEL} {_add_full_stop(claim)}"
        label_ids, line_ids, ids = self.lm.encoder.encode_texts([[_CLAIM_LABEL], [line], [line + _VERDICT_LABEL]])
        end = len(ids) + len(self._space_ids)
        return slice(
            get_common_prefix_length(label_ids, ids) - end, get_common_prefix_length(line_ids[:-1], ids) + 1 - end
        )


def _add_full_stop(claim: str) -> str:
    """A model summarises a sentence at its full stop."""
    return f"{claim}." if claim[-1].isalnum() else claim
