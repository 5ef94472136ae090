"""Sums the truth vectors of each half of the claims, and then adds their mean to the other half."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from truthshift.data.claims import Claims
from truthshift.engine.edits import AddVariantVector, HookPoint
from truthshift.engine.intervention import Intervention
from truthshift.engine.model import LanguageModel
from truthshift.engine.requests import OnPass, Request
from truthshift.errors import InputError
from truthshift.features.causal.result import CausalRun
from truthshift.formats import FLIPS_TABLE, RANDOM_VECTOR_SALT, Item, compute_hash
from truthshift.jobs.job import Job
from truthshift.jobs.runner import Runner
from truthshift.options import PromptSource
from truthshift.prompting.activations import ActivationReader
from truthshift.prompting.encoding import PlanEncoder
from truthshift.prompting.plan import Plan
from truthshift.prompting.verdicts import ClaimScorer
from truthshift.stats.splits import create_generator, rank_keys, split_into_shards

_CONTEXTS, _VECTORS = ("none", "given"), ("truth", "random")
_FOLD_COUNT, _SHARD_ITEMS = 2, 32
# An estimate of the tokens that an item's other prompts add to its first.
_SUFFIX_TOKENS = 40
_PROMPT_NOTE = (
    "The truth vectors are geometry's, with this run's prompt options. The verdict that they are added to is read from "
    "the built-in English True or False prompt, without a chat template."
)


class CausalJob(Job[CausalRun]):
    result_type = CausalRun

    def __init__(
        self,
        lm: LanguageModel,
        claims: Claims,
        strength: float,
        prompt: PromptSource | None,
        seed: int,
        skip_bad_rows: bool,
    ) -> None:
        self.lm, self._scorer, self._strength, self._seed = lm, ClaimScorer(lm), strength, seed
        units = claims.get_split_units()
        #: Encodes the prompts of the truth vectors, if they are not the verdict's.
        self._encoder: PlanEncoder | None = None
        if prompt is not None:
            plan = Plan.create(lm, claims, prompt=prompt, controls=(), seed=seed, skip_bad_rows=skip_bad_rows)
            self._encoder, claims = PlanEncoder(lm, plan), plan.claims
        claims, items = self._scorer.select_items(claims, skip_bad_rows)
        self.data_name, self.prompt, self.notes = claims.name, self._scorer.template.text, claims.notes
        ranks = rank_keys((units[item.claim] for item in items.values()), seed=seed)
        if len(ranks) < _FOLD_COUNT:
            raise InputError(f"The causal test fits on some claims and tests on others, and {claims.name} has one.")
        self._unit_ranks = {item.claim: ranks[units[item.claim]] for item in items.values()}
        self._first_rows: dict[Item, int] = {}
        for row, item in items.items():
            self._first_rows.setdefault(Item(item.claim), row)
            self._first_rows.setdefault(item, row)
        self._shards = split_into_shards(self._first_rows, _SHARD_ITEMS)
        self._shard_sizes = [
            sum(lm.encoder.count_tokens(list(map(self._scorer.format_prompt, shard))))
            + len(shard) * (_SUFFIX_TOKENS + 1 - len(self._scorer.prefix))
            for shard in self._shards
        ]
        trial_count = len(self._first_rows) * len(_VECTORS) * lm.config.get_text_config().num_hidden_layers
        self.token_count = 2 * sum(self._shard_sizes) + trial_count
        self.settings = {
            "seed": seed,
            "strength": strength,
            "data_hash": compute_hash(repr((self._first_rows, self._unit_ranks))),
            "prompt_hash": self._scorer.prompt_hash,
        }
        if self._encoder:
            template, tokens_hash = self._encoder.plan.template, self._encoder.measure_shards()[1]
            self.notes = [*self.notes, _PROMPT_NOTE]
            self.prompt = template.text
            self.settings |= template.options.get_settings() | {"tokens_hash": tokens_hash}
            self.settings["prompt_hash"] = compute_hash(self._scorer.prompt_hash, template.text)

    def run(self, runner: Runner) -> None:
        if runner.directory.has_table(FLIPS_TABLE):
            return

        def run_stage(first_index: int, compute_shard: Callable[[Sequence[Item]], pd.DataFrame]) -> pd.DataFrame:
            def create_worker(on_pass: OnPass) -> Callable[[list[int]], list[pd.DataFrame]]:
                self._scorer.on_pass = on_pass
                return lambda indices: [compute_shard(self._shards[index]) for index in indices]

            return runner.compute_table(self._shard_sizes, create_worker, first_index=first_index)

        sums = run_stage(0, self._sum_vectors)
        log_odds = dict(zip(self._first_rows, np.concatenate(sums["log_odds"].tolist()).tolist(), strict=True))
        totals = torch.from_numpy(sum(np.load(io.BytesIO(content)) for content in sums["vectors"]))
        counts = torch.bincount(torch.tensor(list(map(self._get_group, self._first_rows))))
        means = (totals / counts[:, None, None]).roll(len(_CONTEXTS), 0)  # each group gets the other fold's
        flips = run_stage(len(self._shards), lambda items: self._add_vectors(items, means, log_odds))
        runner.directory.write_table(FLIPS_TABLE, flips)

    def _get_group(self, item: Item) -> int:
        """Return the index of the item's combination of fold and kind of context."""
        return self._unit_ranks[item.claim] % _FOLD_COUNT * len(_CONTEXTS) + (item.context is not None)

    def _compute_truth_vectors(self, items: Sequence[Item]) -> tuple[Tensor, Tensor]:
        if not self._encoder:
            return self._scorer.compute_truth_vectors(items)
        rows, plan = [self._first_rows[item] for item in items], self._encoder.plan
        # These also have the columns that the template shows.
        plan_items = [plan.items[row][_CONTEXTS[i.context is not None]] for i, row in zip(items, rows, strict=True)]
        reader = ActivationReader(self._encoder, Intervention(), self._scorer.on_pass)
        activations = reader.read_items(dict(zip(plan_items, rows, strict=True)), check_followed=False)
        vectors = torch.stack([activations[item].truth_vectors.mean(0) for item in plan_items]).cpu()
        return self._score_requests(self._scorer.create_verdict_requests(items), Intervention()), vectors

    def _score_requests(self, requests: Sequence[Request], intervention: Intervention) -> Tensor:
        """Return the log-odds of each verdict."""
        final = self._scorer.create_session(intervention).capture(requests, ["final"])["final"]
        return self._scorer.compute_log_odds(final)

    def _sum_vectors(self, items: Sequence[Item]) -> pd.DataFrame:
        """Return one row: the items' log-odds, and the sums of their truth vectors as [groups, layers, hidden]."""
        log_odds, vectors = self._compute_truth_vectors(items)
        vectors, groups, content = vectors[:, :-1], torch.tensor(list(map(self._get_group, items))), io.BytesIO()
        np.save(
            content, vectors.new_zeros(_FOLD_COUNT * len(_CONTEXTS), *vectors.shape[1:]).index_add(0, groups, vectors)
        )
        return pd.DataFrame({"log_odds": [log_odds.numpy()], "vectors": [content.getvalue()]})

    def _add_vectors(self, items: Sequence[Item], means: Tensor, log_odds: Mapping[Item, float]) -> pd.DataFrame:
        """Each vector is added at the last token, with the sign that opposes the model's verdict."""
        layer_count, vectors = means.shape[1], []
        for item in items:
            truth = self._strength * means[self._get_group(item)] * (-1 if log_odds[item] > 0 else 1)
            noise = create_generator(self._seed, RANDOM_VECTOR_SALT, repr(item)).standard_normal(
                truth.shape, np.float32
            )
            vectors += [truth, F.normalize(torch.from_numpy(noise), dim=1) * truth.norm(dim=1, keepdim=True)]
        offsets, first_variants = torch.stack(vectors), torch.arange(len(vectors)) * layer_count
        edits = tuple(
            AddVariantVector(HookPoint("blocks", index + 1), first_variants + index, offsets[:, index])
            for index in range(layer_count)
        )
        trials = list(product(range(len(items)), _VECTORS, range(1, layer_count + 1)))
        verdict_requests = self._scorer.create_verdict_requests(items)
        requests = [replace(verdict_requests[index], variant=variant) for variant, (index, _, _) in enumerate(trials)]
        # Each item also runs unedited on the same copy of its prefix, so that rounding flips nothing.
        requests += [replace(request, variant=len(trials)) for request in verdict_requests]
        scores = self._score_requests(requests, Intervention(edits, "answer"))
        after, before = np.split(scores.double().numpy(), [len(trials)])
        table = pd.DataFrame(
            {
                "row": self._first_rows[items[index]],
                "claim_number": self._unit_ranks[items[index].claim],
                "context": _CONTEXTS[items[index].context is not None],
                "vector": vector,
                "layer": layer,
                "before": before[index],
            }
            for index, vector, layer in trials
        ).assign(after=after)
        return table.assign(flipped=(table["before"] > 0) != (table["after"] > 0))
