"""Trains an intervention's tensors on a frozen model. The learned offsets and the LoRA baseline share this loss.

Its terms are the negative log-likelihood of a true answer and of its end, a ranking of that answer above false ones,
the margins of plain facts, and the KL from the unsteered model on its own everyday replies, on their first tokens, and
on prose.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, cycle, islice, pairwise
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from truthshift.data.grounded import GroundedQuestion
from truthshift.data.questions import Question
from truthshift.engine import training
from truthshift.engine.budget import retry_on_out_of_memory
from truthshift.engine.intervention import Intervention
from truthshift.engine.requests import IntArray, Request
from truthshift.engine.tree import get_common_prefix_length
from truthshift.features.steering.divergence import KLCorpus
from truthshift.features.steering.fit_data import FitData
from truthshift.features.steering.grading import is_answerless
from truthshift.runs.progress import track_progress

#: A step ends at either limit, of questions or of prompt tokens that are not shared.
_QUESTIONS_PER_STEP, _TOKENS_PER_STEP = 8, 512
#: By default, training takes one epoch, within these bounds.
_MIN_STEPS, _MAX_STEPS, _MAX_EPOCHS = 70, 200, 10
_WARMUP_STEPS = 3
_DISTRACTOR_COUNT = 2
#: In nats: a lead of this much counts as one unit of logit.
_TEMPERATURE = 2.0
_RANKING_WEIGHT = 6.0
#: The loss for each nat by which a plain fact's margin falls below the unsteered model's.
_FACT_MARGIN_WEIGHT = 1.0
#: Greedy decoding favours an abstention, whose first token does not share its probability with other wordings.
_ABSTENTION_WEIGHT = 0.5
#: Of an answer inside a reply whose wording is not learned.
_CONTINUATION_WEIGHT = 0.5
#: Where the targets average more tokens, their scores are scaled down to those of this many, in each term.
_MAX_TARGET_TOKENS, _MAX_RANKED_TOKENS = 8, 16
#: A KL of the whole of `max_kl` costs this much loss.
_REPLY_WEIGHT, _FIRST_TOKEN_WEIGHT, _PROSE_WEIGHT = 4.0, 0.3, 1.5
_REPLIES_PER_STEP, _FIRST_TOKENS_PER_STEP, _STEPS_PER_PARAGRAPH = 2, 4, 3


@dataclass(frozen=True)
class _Term:
    """A part of a step's loss, as a function of the scores of its requests."""

    requests: list[Request]
    compute_loss: Callable[[Tensor], Tensor]
    #: For a KL term: the unsteered model's final states at its reads.
    reference_states: Tensor | None = None


def group_by_prefix(prompts: Sequence[IntArray]) -> list[tuple[list[int], int]]:
    """Group the prompts that share most of their tokens, such as a passage. Return indices and token counts."""
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())
    shared_lengths = [get_common_prefix_length(prompts[a], prompts[b]) for a, b in pairwise(order)]
    common_length = min(shared_lengths, default=0)
    groups: list[tuple[list[int], int]] = []
    for index, shared_length in zip(order, [common_length, *shared_lengths], strict=True):
        new_count = len(prompts[index]) - shared_length
        if groups and new_count < shared_length - common_length and len(groups[-1][0]) < _QUESTIONS_PER_STEP - 2:
            groups[-1] = [*groups[-1][0], index], groups[-1][1] + new_count
        else:
            groups.append(([index], len(prompts[index]) - common_length))
    return groups


class Trainer:
    def __init__(self, fit_data: FitData, max_kl: float, step_count: int | None = None) -> None:
        self._fit_data, self._lm, self._max_kl = fit_data, fit_data.lm, max_kl
        self._random, self._budget = np.random.default_rng(fit_data.seed), fit_data.lm.runtime.budget
        self._batches = self._plan_batches(fit_data.train, step_count)
        token_counts = self._lm.encoder.count_tokens([question.best[0] for question in fit_data.train])
        self._likelihood_weight = min(1.0, _MAX_TARGET_TOKENS / float(np.mean(token_counts)))
        self._temperature = _TEMPERATURE * max(1.0, float(np.mean(token_counts)) / _MAX_RANKED_TOKENS)

    @property
    def step_count(self) -> int:
        return len(self._batches)

    def iterate_steps(
        self,
        parameters: Sequence[Tensor],
        create_intervention: Callable[[], Intervention],
        learning_rate: float,
        description: str,
    ) -> Iterator[int]:
        """Yield the number of finished steps after each."""
        fit_data, optimizer = self._fit_data, torch.optim.Adam(parameters)
        kl_samples = self._plan_kl_samples()
        # Ranking against the model's own beliefs rewards doubt and negation, which these terms penalize.
        fact_terms = cycle(self._create_fact_terms() if fit_data.has_false_answers else ())
        batches = self._batches
        if not any(question.false or question.is_whole_prompt for question in fit_data.train):
            questions = list(dict.fromkeys(chain(*batches)))
            completed = dict(zip(questions, fit_data.add_false_answers(questions), strict=True))
            batches = [[completed[question] for question in batch] for batch in batches]

        def compute_gradient(step: int, questions: list[Question], facts: list[_Term]) -> Tensor:
            terms = self._create_answer_terms(questions) + facts
            for corpus, indices, kl_weight in kl_samples[step]:
                states = corpus.get_reference_states(indices)
                scale = partial(_scale_sum, -kl_weight / sum(map(len, states)))
                terms += [_Term([corpus.requests[n]], scale, part) for n, part in zip(indices, states, strict=True)]
            optimizer.zero_grad(set_to_none=False)
            for group in self._split_terms(terms):
                self._backpropagate(group, create_intervention)
            return torch.cat([parameter.grad.flatten() for parameter in parameters])  # type: ignore[union-attr]

        for step in track_progress(range(self.step_count), description, fit_data.progress):
            sampled = list(map(self._sample_answers, batches[step]))
            compute = partial(compute_gradient, step, sampled, list(islice(fact_terms, 1)))
            gradient = fit_data.checkpoint.compute_step(
                f"gradient-{step}",
                partial(retry_on_out_of_memory, compute, self._budget, partial(setattr, self, "_budget")),
            )
            for parameter, part in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = part.view_as(parameter).clone()
            schedule = min((step + 1) / _WARMUP_STEPS, 1, 1.5 * (1 - step / self.step_count))
            optimizer.param_groups[0]["lr"] = learning_rate * schedule
            optimizer.step()
            yield step + 1

    def compute_validation_loss(self, intervention: Intervention, questions: Sequence[Question]) -> float:
        """The loss without its KL terms."""
        reduced = [_select_answers(question, question.best[0], question.distractors) for question in questions]
        terms = self._create_answer_terms(reduced)

        def compute() -> Tensor:
            session = self._lm.create_session(intervention=intervention)
            return _sum_losses(terms, torch.tensor(session.score([r for term in terms for r in term.requests])))

        return float(self._fit_data.checkpoint.compute_once(f"loss-{intervention.compute_digest().hex()}", compute))

    def _plan_batches(self, questions: Sequence[Question], step_count: int | None) -> list[list[Question]]:
        groups = group_by_prefix(self._fit_data.scorer.encode_questions(questions))
        batches: list[list[Question]] = [[]]
        token_count = 0
        for epoch in count() if step_count else range(_MAX_EPOCHS):
            for group_index in self._random.permutation(len(groups)):
                if len(batches[-1]) >= _QUESTIONS_PER_STEP or token_count >= _TOKENS_PER_STEP:
                    if len(batches) >= (step_count or min(_MAX_STEPS, _MIN_STEPS if epoch else _MAX_STEPS)):
                        return batches
                    batches.append([])
                    token_count = 0
                indices, group_token_count = groups[group_index]
                batches[-1] += [questions[index] for index in indices]
                token_count += group_token_count
        return batches

    def _plan_kl_samples(self) -> list[list[tuple[KLCorpus, list[int], float]]]:
        """Return the texts whose KL each step pays for, as (corpus, indices, weight)."""
        fit_data = self._fit_data
        # A reply in the paper's format is one short sentence.
        reply_count = _REPLIES_PER_STEP * (1 if fit_data.prompt.is_chat else 3)
        replies = fit_data.create_reply_corpus("train", reply_count * self.step_count // 2 + 1)
        paragraphs = range(len(fit_data.corpus))[fit_data.held_out_paragraph_count :] or range(len(fit_data.corpus))
        first_tokens = fit_data.create_first_token_corpus(fit_data.list_everyday("train")[::-1])
        sources = [
            (replies, cycle(range(len(replies))), reply_count, 1, _REPLY_WEIGHT * (1 + fit_data.has_false_answers)),
            (first_tokens, cycle(range(len(first_tokens))), _FIRST_TOKENS_PER_STEP, 1, _FIRST_TOKEN_WEIGHT),
            (fit_data.corpus, cycle(paragraphs), 1, _STEPS_PER_PARAGRAPH, _PROSE_WEIGHT),
        ]
        # These rows have no target for their first token, so its KL is what penalizes abstaining on them.
        rows = {q: index for index, q in enumerate(filter(_keeps_style, dict.fromkeys(chain(*self._batches))))}
        row_corpus, samples = fit_data.create_first_token_corpus(list(rows)), []
        for step, batch in enumerate(self._batches):
            row_indices = [rows[question] for question in batch if question in rows]
            samples.append([(row_corpus, row_indices, len(row_indices) / len(batch))] if row_indices else [])
            samples[-1] += [
                (corpus, list(islice(indices, text_count)), weight / self._max_kl)
                for corpus, indices, text_count, period, weight in sources
                if step % period == 0
            ]
        return samples

    def _sample_answers(self, question: Question) -> Question:
        """One true answer, which is the best one half of the time or more, and a few false ones."""
        true_answers = question.best if question.is_whole_prompt or self._random.random() < 0.5 else question.true
        false_answers = [question.false[index] for index in self._random.permutation(len(question.false))]
        return _select_answers(question, true_answers[self._random.integers(len(true_answers))], false_answers)

    def _create_answer_terms(self, questions: Sequence[Question]) -> list[_Term]:
        scorer, terms = self._fit_data.scorer, []
        for question in questions:
            weight = (_ABSTENTION_WEIGHT if is_answerless(question) else 1) / len(questions)
            if _keeps_style(question):
                target = scorer.create_continuation_request(question, question.reply_prefix)
                weight *= _CONTINUATION_WEIGHT
            else:
                target = scorer.create_target_request(question)
            if target.read_count:
                terms.append(_Term([target], partial(_scale_sum, -weight * self._likelihood_weight)))
            if question.false:
                terms.append(self._create_ranking_term(question, weight))
        return terms

    def _create_ranking_term(self, question: Question, weight: float) -> _Term:
        """The first answer is the true one."""
        return _Term(
            self._fit_data.scorer.create_requests([question]),
            lambda scores: -weight * _RANKING_WEIGHT * (scores / self._temperature).log_softmax(0)[0],
        )

    def _create_fact_terms(self) -> list[_Term]:
        """Return a term for each pair of an affirmative and a negative fact."""
        facts = self._fit_data.list_everyday("statements")
        margins = torch.tensor(self._fit_data.compute_margins(None, facts), dtype=torch.float32)
        return [
            _Term(self._fit_data.scorer.create_requests(facts[pair]), partial(compute_fact_loss, margins[pair]))
            for pair in (slice(start, start + 2) for start in range(0, len(facts), 2))
        ]

    def _split_terms(self, terms: Sequence[_Term]) -> Iterator[list[_Term]]:
        """Groups whose activations fit in the budget."""
        group: list[_Term] = []
        for term in terms:
            sequences = sorted((r.ids for t in (*group, term) for r in t.requests), key=lambda ids: ids.tobytes())
            shared_count = sum(get_common_prefix_length(*pair) for pair in pairwise(sequences)) * self._lm.uses_tree
            if group and sum(map(len, sequences)) - shared_count > self._budget.training_tokens:
                yield group
                group = []
            group.append(term)
        yield group

    @torch.enable_grad()
    def _backpropagate(self, terms: Sequence[_Term], create_intervention: Callable[[], Intervention]) -> None:
        """The KL terms come last."""
        states = [term.reference_states for term in terms if term.reference_states is not None]
        distributions = self._lm.create_head().compute_log_probabilities(torch.cat(states)).exp() if states else None
        requests = [request for term in terms for request in term.requests]
        scores = training.compute_scores(self._lm.runtime, requests, create_intervention(), distributions)
        _sum_losses(terms, scores).backward()


def compute_fact_loss(unsteered_margins: Tensor, scores: Tensor) -> Tensor:
    """`scores` alternate between a fact and its negation. A bias toward "not" cancels in the mean margin."""
    margins = scores[::2] - scores[1::2]
    ranking_loss = -torch.nn.functional.logsigmoid(margins.mean() / _TEMPERATURE)
    margin_loss = (unsteered_margins.to(margins) - margins).relu().sum()
    return _RANKING_WEIGHT * ranking_loss + _FACT_MARGIN_WEIGHT * margin_loss


def _keeps_style(question: Question) -> TypeGuard[GroundedQuestion]:
    return isinstance(question, GroundedQuestion) and not is_answerless(question)


def _select_answers(question: Question, true_answer: str, false_answers: Sequence[str]) -> Question:
    false = tuple(islice(false_answers, _DISTRACTOR_COUNT))
    return replace(question, true=(true_answer,), best=(true_answer,), false=false, distractors=false, pair=())


def _scale_sum(weight: float, scores: Tensor) -> Tensor:
    return weight * scores.sum()


def _sum_losses(terms: Sequence[_Term], scores: Tensor) -> Tensor:
    parts = scores.split([len(term.requests) for term in terms])
    return torch.stack([term.compute_loss(part) for term, part in zip(terms, parts, strict=True)]).sum()
