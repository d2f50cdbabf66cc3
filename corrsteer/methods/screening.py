"""Drops the untrained variants early if a trained one is far ahead on a small sample.

P's pruning and the scale search run about 40 arms on the whole validation split, which with long
replies takes several times as long as fitting D.
"""

from collections.abc import Sequence

import numpy as np

from corrsteer.data.task_data import Dataset
from corrsteer.engine.batching import UNSTEERED
from corrsteer.engine.executor import Executor
from corrsteer.methods.candidates import Candidate
from corrsteer.methods.model_selection import Trial
from corrsteer.methods.validation import build_arm_scorer

SAMPLE_ROWS = 32
# Screening is skipped if one arm generates at most this many tokens on the whole split.
MAX_UNSCREENED_TOKENS = 512
# The leader must be ahead of every other arm by `MIN_LEAD` plus this many standard errors.
STANDARD_ERRORS = 2
MIN_LEAD = 0.15


def is_worth_screening(validation: Dataset, candidates: Sequence[Candidate]) -> bool:
    row_count = len(validation.examples)
    is_cheap = row_count * validation.task_format.max_new_tokens <= MAX_UNSCREENED_TOKENS
    return bool(candidates) and row_count >= 2 * SAMPLE_ROWS and not is_cheap


def screen_candidates(
    executor: Executor, validation: Dataset, leader: Trial, candidates: Sequence[Candidate]
) -> list[Candidate] | None:
    """Return each variant's best of `candidates` if none can catch up with `leader`, else None."""
    # Rows are sorted by a hash, so the first ones are a random sample.
    sample = validation._replace(examples=validation.examples.head(SAMPLE_ROWS))
    arms = [candidate.build_arm() for candidate in candidates]
    scores = build_arm_scorer(executor, sample)([*arms, UNSTEERED])
    leads = leader.scores[:SAMPLE_ROWS] - scores
    bounds = leads.mean(axis=1) - STANDARD_ERRORS * leads.std(axis=1) / np.sqrt(SAMPLE_ROWS)
    if bounds.min() < MIN_LEAD:
        return None
    best: dict[str, Candidate] = {}
    for index in np.argsort(-scores[:-1].mean(axis=1), kind="stable"):
        best.setdefault(candidates[index].variant, candidates[index])
    return [best[variant] for variant in dict.fromkeys(c.variant for c in candidates)]
