"""T's loss and its per-example gradients.

The loss is the negative log-likelihood of the target completions, plus a weight times the anchor
loss: the KL divergence from the unsteered model on general prompts and anchored guards.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from corrsteer.engine.attention import use_deterministic_attention
from corrsteer.engine.engine import Engine
from corrsteer.methods.gradient.batches import (
    BACKWARD_MEMORY_FACTOR,
    Anchor,
    Batch,
    BatchSampler,
    MicroBatch,
)
from corrsteer.methods.gradient.training_data import MAX_ANSWER_WEIGHT, TrainingExample
from corrsteer.methods.settings import TuneSettings
from corrsteer.models.sites import Site

# Batches shrink to this size as targets get longer, so that a step's cost is nearly constant.
MIN_BATCH_ROWS = 4


class GradientStep(NamedTuple):
    gradients: Tensor  # [rows, sites, hidden_size], summing to the step's gradient
    task_loss: float
    anchor_loss: float


class Objective:
    def __init__(
        self,
        engine: Engine,
        sites: Sequence[Site],
        examples: Sequence[TrainingExample],
        anchors: Sequence[Anchor],
        settings: TuneSettings,
        seed: int,
    ) -> None:
        self._engine, self._sites = engine, sites
        # When all positions are steered, prompt tokens need gradients too, so fewer rows fit.
        cost = BACKWARD_MEMORY_FACTOR if engine.positions == "all" else 1
        size = math.ceil(settings.batch_size / cost)
        mean_length = fmean(len(example.target) for example in examples)
        row_count = min(size, max(MIN_BATCH_ROWS, round(size * MAX_ANSWER_WEIGHT / mean_length)))
        memory_bytes = int(settings.memory_gib * 2**30)
        self._sampler = BatchSampler(engine, examples, anchors, row_count, size, memory_bytes, seed)

    def step(self, vectors: Tensor, anchor_weight: float) -> GradientStep:
        """Return the next batch's gradients and losses at `vectors` [sites, hidden_size]."""
        sampler = self._sampler
        task_gradients, task_loss = self._compute_gradients(next(sampler.task_batches), vectors)
        gradients, anchor_loss = [task_gradients], 0.0
        for batches in sampler.anchor_batches if anchor_weight else ():
            anchor_gradients, loss = self._compute_gradients(next(batches), vectors)
            gradients.append(anchor_weight * anchor_gradients)
            anchor_loss += loss
        return GradientStep(torch.cat(gradients), task_loss, anchor_loss)

    def _compute_gradients(self, batch: Batch, vectors: Tensor) -> tuple[Tensor, float]:
        def differentiate(micro_batch: MicroBatch) -> tuple[Tensor, float]:
            row_count = len(micro_batch.completions)
            row_vectors = vectors[:, None].repeat(1, row_count, 1).requires_grad_()
            arm = dict(zip(self._sites, row_vectors.unbind(), strict=True))
            with use_deterministic_attention(self._engine.model):
                logits = self._engine.score(micro_batch.prefill, micro_batch.completions, [arm])
            loss = micro_batch.compute_loss(logits[0])
            return torch.autograd.grad(loss, row_vectors)[0].transpose(0, 1), loss.item()

        gradients, losses = zip(*self._sampler.map_micro_batches(batch, differentiate), strict=True)
        return torch.cat(gradients), sum(losses)
