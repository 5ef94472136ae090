"""The language-model head, on states that a session returned."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from truthshift.engine.budget import retry_on_out_of_memory
from truthshift.engine.float32_mode import Float32Mode
from truthshift.engine.matmul import Multiplier
from truthshift.engine.precision import Accuracy, Arithmetic
from truthshift.engine.requests import IntArray
from truthshift.engine.runtime import Runtime
from truthshift.errors import OptionError


class Head:
    """`final` is [rows, hidden], the head's input. Results are float32 and on the device of `final`."""

    def __init__(self, runtime: Runtime, accuracy: Accuracy) -> None:
        self._runtime, self._accuracy, self._budget = runtime, accuracy, runtime.budget

    def map_log_probabilities(self, function: Callable[..., Tensor], final: Tensor, *others: Tensor) -> Tensor:
        """Concatenate `function(log_probabilities, *others)` over chunks of rows, which bounds the memory."""
        return self._map_chunks(lambda logits, *chunks: function(logits.log_softmax(-1), *chunks), None, final, *others)

    def compute_log_probabilities(self, final: Tensor) -> Tensor:
        """[rows, vocabulary]"""
        return self.map_log_probabilities(lambda table: table, final)

    def compute_logits(self, final: Tensor, token_ids: Sequence[int]) -> Tensor:
        """[rows, len(token_ids)]"""
        return self._map_chunks(lambda logits: logits, token_ids, final)

    def score_tokens(self, final: Tensor, token_ids: IntArray) -> Tensor:
        """[rows]: the log-probability of `token_ids[row]` in each row."""
        targets = torch.from_numpy(token_ids)[:, None]
        return self.map_log_probabilities(lambda table, chunk: table.gather(1, chunk)[:, 0], final, targets)

    def apply_lens(self, blocks: Tensor, token_ids: Sequence[int]) -> Tensor:
        """[rows, layers + 1, hidden] -> [rows, layers + 1, tokens]: the probabilities if each layer were the last."""
        with self._runtime.activate() as architecture:
            if architecture.final_norm is None:
                model_type = architecture.config.model_type
                raise OptionError(
                    "lens", None, f"needs a final norm just before the head, and a {model_type} has none."
                )
            with Float32Mode(Multiplier(Arithmetic())):
                normed = architecture.final_norm(blocks[:, :-1].to(architecture.device)).to(blocks.device)
            final = torch.cat([normed * self._runtime.logit_transform.input_scale, blocks[:, -1:]], 1).flatten(0, 1)
            probabilities = self.map_log_probabilities(lambda table: table[:, list(token_ids)].exp(), final)
        return probabilities.view(*blocks.shape[:2], len(token_ids))

    def _map_chunks(self, function: Callable[..., Tensor], token_ids: Sequence[int] | None, *tensors: Tensor) -> Tensor:
        def compute_result() -> Tensor:
            results = []
            for chunks in zip(*(tensor.split(self._budget.pass_reads) for tensor in tensors), strict=True):
                final, *others = (chunk.to(architecture.device) for chunk in chunks)
                results.append(function(self._runtime.compute_logits(arithmetic, final, token_ids), *others))
            return (results[0] if len(results) == 1 else torch.cat(results)).to(tensors[0].device)

        with self._runtime.activate() as architecture:
            arithmetic = self._runtime.create_plan(self._accuracy).suffix
            return retry_on_out_of_memory(compute_result, self._budget, partial(setattr, self, "_budget"))
