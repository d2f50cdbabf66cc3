"""The batches of gradient fitting: target completions, and anchors.

An anchor batch's target is the unsteered model's distribution, on general prompts or on an anchored
guard. Prompts are not steered, so each batch is prefilled once and cached within a memory limit.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from corrsteer.engine.attention import use_deterministic_attention
from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.engine import Engine
from corrsteer.engine.inference import generate_token_ids
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.engine.prefill import Prefill
from corrsteer.methods.gradient.training_data import TrainingExample

# The approximate memory of a token with gradients, relative to one without.
BACKWARD_MEMORY_FACTOR = 4
MAX_ANCHOR_PROMPTS = 2000
MAX_ANCHOR_COMPLETIONS = 128
MAX_ANCHOR_TOKENS = 16
# A guard's prompts are homogeneous, so a smaller batch suffices.
GUARD_ANCHOR_FRACTION = 0.5
# The unsteered distribution is stored as its top-k tokens and one bucket for the tail.
ANCHOR_TOP_TOKENS = 128


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """Rows that share a forward pass, and the target distribution at each of their positions."""

    prefill: Prefill
    completions: list[TokenIds]
    tokens: Tensor  # [positions, k]
    probabilities: Tensor  # [positions, k]
    weights: Tensor  # [positions]

    @property
    def nbytes(self) -> int:
        return self.prefill.kv_cache.nbytes + self.tokens.nbytes + self.probabilities.nbytes

    def compute_loss(self, logits: Tensor) -> Tensor:
        """Return the weighted KL(target || predicted); for a one-hot target, the cross-entropy."""
        target = self.probabilities
        predicted_log_probs = logits.float().log_softmax(dim=-1).gather(1, self.tokens)
        target_tail = (1 - target.sum(dim=1)).clamp(min=0)
        predicted_tail = (1 - predicted_log_probs.exp().sum(dim=1)).clamp(min=1e-6)
        top_terms = (torch.xlogy(target, target) - target * predicted_log_probs).sum(dim=1)
        tail_term = torch.xlogy(target_tail, target_tail) - target_tail * predicted_tail.log()
        return self.weights @ (top_terms + tail_term)


Batch = Callable[[], Iterator[MicroBatch]]


class Anchor(NamedTuple):
    """Prompts on which the steered model should match the unsteered one."""

    prompts: Sequence[TokenIds]
    max_new_tokens: int = MAX_ANCHOR_TOKENS
    batch_fraction: float = 1.0


class BatchSampler:
    """Cycles through fixed batches of the examples and of each anchor."""

    def __init__(
        self,
        engine: Engine,
        examples: Sequence[TrainingExample],
        anchors: Sequence[Anchor],
        task_rows: int,
        anchor_tokens: int,
        memory_bytes: int,
        seed: int,
    ) -> None:
        self._engine, self._max_rows = engine, max(task_rows, anchor_tokens)
        self._random = random.Random(seed)
        self._remaining_bytes = memory_bytes
        self._cache: dict[Batch, list[MicroBatch]] = {}
        self.task_batches = self._cycle_batches(self._prepare_task_batch, examples, task_rows)
        self.anchor_batches = [self._create_anchor_batches(a, anchor_tokens) for a in anchors]

    def map_micro_batches[Result](
        self, batch: Batch, work: Callable[[MicroBatch], Result]
    ) -> list[Result]:
        """Return `work` of each micro-batch. After an out-of-memory error they are made smaller."""
        while True:
            try:
                return list(map(work, self._iterate_micro_batches(batch)))
            except RuntimeError as error:
                self._engine.budget.halve(error, self._max_rows)
                self._cache, self._remaining_bytes = {}, self._remaining_bytes // 2

    def _iterate_micro_batches(self, batch: Batch) -> Iterator[MicroBatch]:
        """Cache `batch` while `tune.memory_gib` allows; recomputing it gives identical results."""
        if batch in self._cache:
            yield from self._cache[batch]
            return
        retained: list[MicroBatch] = []
        nbytes = 0
        for micro_batch in batch():
            nbytes += micro_batch.nbytes
            retained = [*retained, micro_batch] if nbytes <= self._remaining_bytes else []
            yield micro_batch
        if retained:
            self._cache[batch], self._remaining_bytes = retained, self._remaining_bytes - nbytes

    def _prepare_task_batch(self, examples: list[TrainingExample]) -> Iterator[MicroBatch]:
        prompts, completions, _ = zip(*examples, strict=True)
        for rows, prefill in self._iterate_prefills(prompts, completions):
            tokens = torch.tensor([[token] for row in rows for token in completions[row]])
            weights = torch.tensor([weight for row in rows for weight in examples[row].weights])
            device = self._engine.device
            yield MicroBatch(
                prefill,
                [completions[row] for row in rows],
                tokens.to(device),
                torch.ones(tokens.shape, device=device),
                weights.to(device) / len(examples),
            )

    def _create_anchor_batches(self, anchor: Anchor, batch_size: int) -> Iterator[Batch]:
        """Alternate first-token batches and completion batches, since the gate measures both."""
        prompts = anchor.prompts[:MAX_ANCHOR_PROMPTS]
        size = math.ceil(anchor.batch_fraction * batch_size)
        length = min(anchor.max_new_tokens, MAX_ANCHOR_TOKENS)
        # Generated eagerly: in the first step it would distort the progress bar's estimate.
        completions = generate_token_ids(
            self._engine, prompts[:MAX_ANCHOR_COMPLETIONS], length, [UNSTEERED], "Anchor prompts"
        )[0]

        # A generator, so that shuffling waits for the first step. Results depend on that order.
        def alternate_batches() -> Iterator[Batch]:
            first_tokens = [(prompt, [0]) for prompt in prompts]  # 0 is a placeholder target
            pairs = list(zip(prompts, completions, strict=False))
            iterators = [
                self._cycle_batches(self._prepare_anchor_batch, first_tokens, size),
                self._cycle_batches(self._prepare_anchor_batch, pairs, max(1, size // length)),
            ]
            yield from map(next, itertools.cycle(iterators))

        return alternate_batches()

    def _prepare_anchor_batch(
        self, pairs: list[tuple[TokenIds, list[int]]]
    ) -> Iterator[MicroBatch]:
        prompts, all_completions = zip(*pairs, strict=True)
        weight = 1 / sum(map(len, all_completions))
        for rows, prefill in self._iterate_prefills(prompts, all_completions):
            completions = [all_completions[row] for row in rows]
            with torch.no_grad(), use_deterministic_attention(self._engine.model):
                unsteered = self._engine.score(prefill, completions)[0].float().softmax(dim=-1)
            top = unsteered.topk(min(ANCHOR_TOP_TOKENS, unsteered.shape[1] - 1))
            weights = torch.full_like(top.values[:, 0], weight)
            yield MicroBatch(prefill, completions, top.indices, top.values, weights)

    def _iterate_prefills(
        self, prompts: Sequence[TokenIds], completions: Sequence[TokenIds]
    ) -> Iterator[tuple[list[int], Prefill]]:
        max_length = max(map(len, completions))
        steered_prompt_length = max(map(len, prompts)) if self._engine.positions == "all" else 0
        cost = BACKWARD_MEMORY_FACTOR * (max_length + steered_prompt_length)
        return self._engine.map_batches(prompts, cost, max_length, lambda *batch: batch)

    def _cycle_batches[Row](
        self, prepare: Callable[[list[Row]], Iterator[MicroBatch]], rows: Sequence[Row], size: int
    ) -> Iterator[Batch]:
        """Shuffle `rows` into fixed batches of at most `size`; reorder the batches every epoch."""
        shuffled, count = self._random.sample(rows, len(rows)), math.ceil(len(rows) / size)
        batches = [partial(prepare, shuffled[index::count]) for index in range(count)]
        return (batch for _ in itertools.count() for batch in self._random.sample(batches, count))
