"""Describes a pack's features on the validation split: their activity, and what each is worth."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from corrsteer.data.task_data import Dataset
from corrsteer.engine.batching import Arm
from corrsteer.engine.engine import Engine
from corrsteer.engine.executor import Executor
from corrsteer.engine.inference import generate_token_ids, map_prompts
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.engine.prefill import Prefill
from corrsteer.features.logit_lens import compute_promoted_tokens
from corrsteer.methods.base import TrainedMethod, get_method
from corrsteer.methods.candidates import Candidate, stack_directions
from corrsteer.methods.gradient.batches import BACKWARD_MEMORY_FACTOR
from corrsteer.methods.validation import build_arm_scorer
from corrsteer.models.sites import Site
from corrsteer.pack.schemas import LEADING_FEATURE_COUNT

if TYPE_CHECKING:
    from corrsteer.saes.loading import SiteSae

MAX_ROWS = 256
# Limits on the reply tokens that are traced, and on those that all removals generate together.
MAX_TRACED_TOKENS = 1024
MAX_REMOVAL_TOKENS = 8192
MIN_ROWS = 32
# A label or token is named if the feature's mean there is this many standard deviations from its
# mean elsewhere. It must occur in several examples, which also keeps rare text out of the pack.
MIN_EFFECT_SIZE = 0.8
MIN_EXAMPLES = 3
NAMED_COUNT = 3
# The logit lens ignores later layers, so it is trusted only from this fraction of the depth on.
MIN_LENS_DEPTH = 0.6


class RowTrace(NamedTuple):
    """One reply under the pack. Each tensor is [tokens, sites, hidden_size]."""

    hidden_states: Tensor
    gradients: Tensor  # of the reply's loss, with respect to each site's output
    loss: float  # the negative log-probability of the reply


def analyze_features(
    executor: Executor,
    validation: Dataset,
    candidate: Candidate,
    saes: Mapping[Site, SiteSae],
    layer_count: int,
) -> pd.DataFrame:
    """Return a row for each of `candidate.terms`, with `promotes` and `ANALYSIS_COLUMNS`."""
    candidate = replace(candidate, trigger=None)
    examples, task_format = validation.examples.head(MAX_ROWS), validation.task_format
    prompts = task_format.prompt.encode(executor.tokenizer, list(examples["message"]))
    arm, terms, sites = candidate.build_arm(), candidate.terms, candidate.sites
    (replies,) = generate_token_ids(executor, prompts, task_format.max_new_tokens, [arm], "Replies")
    total_tokens = np.cumsum(list(map(len, replies)))
    row_count = max(MIN_ROWS, int((total_tokens <= MAX_TRACED_TOKENS).sum()))
    traced, replies = examples.head(row_count), replies[:row_count]
    length = max(map(len, replies))
    step_tokens = BACKWARD_MEMORY_FACTOR * length
    # S, A and P promise no backward pass. They are small enough to remove every feature in turn.
    has_gradients = isinstance(get_method(candidate.variant), TrainedMethod)
    work = partial(_trace_rows if has_gradients else _record_rows, arm, sites)
    traces = map_prompts(
        executor, work, prompts[:row_count], step_tokens, length, "Tracing features", replies
    )
    activity, loss_changes = _compute_activity(candidate, saes, traces)
    rows = np.repeat(np.arange(len(replies)), list(map(len, replies)))
    tokens = [executor.tokenizer.decode([token]) for reply in replies for token in reply]
    texts = [executor.decode_answer(task_format.prompt, reply) for reply in replies]
    scores = np.array(validation.grader(texts, traced))
    losses = np.array([trace.loss for trace in traces])
    by_row = pd.DataFrame(loss_changes).groupby(rows).sum().to_numpy()
    removal_loss, measured = np.full(len(terms), np.nan), np.arange(len(terms))
    if has_gradients:
        removal_loss = estimate_removal_loss(losses, by_row, scores)
        measured = np.argsort(-removal_loss, kind="stable")[:LEADING_FEATURE_COUNT]

    # D's coefficients are signed, so each is read in the direction of its largest deviation.
    centred = activity - activity.mean(axis=0)
    signs = np.where(candidate.is_dynamic & ((centred**3).sum(axis=0) < 0), -1.0, 1.0)
    activity = activity * signs
    peaks = pd.DataFrame(activity).groupby(rows).max().to_numpy()
    has_labels = bool(task_format.grading.labels)
    labels = list(traced["answer"]) if has_labels else [""] * len(traced)
    directions = torch.from_numpy(stack_directions(terms) * signs[:, None])
    promoted = executor.call(partial(compute_promoted_tokens, directions=directions))
    is_late = terms["layer"].to_numpy() + 1 >= MIN_LENS_DEPTH * layer_count
    vocabulary = {token.strip().casefold() for token in tokens} - {""}
    columns: dict[str, Any] = {
        "promotes": promoted,
        "promotes_in_replies": [
            [token for token in candidates if late and token.strip().casefold() in vocabulary]
            for candidates, late in zip(promoted, is_late, strict=True)
        ],
        "active_labels": find_active_groups(peaks, labels, np.arange(len(labels))),
        "active_tokens": find_active_groups(activity, tokens, rows),
        "active_examples": [
            list(traced["id"].iloc[np.argsort(-column, kind="stable")[:NAMED_COUNT]])
            if np.ptp(column) > 0
            else []
            for column in peaks.T
        ],
    }
    table = pd.DataFrame(
        {name: pd.Series(values, dtype=object) for name, values in columns.items()}
    )
    costs = _measure_removal_costs(executor, validation, candidate, measured, total_tokens)
    return table.assign(removal_loss=removal_loss, removal_cost=costs)


def estimate_removal_loss(
    losses: np.ndarray, changes: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """Return the mean rise in the loss of the right replies if each feature is removed.

    `changes` [rows, features] are first-order changes of `losses` [rows]. They are applied to each
    reply's log-odds, since the loss of a confident reply is flat until it nears a tie.
    """
    losses = np.maximum(losses, 1e-6)[:, None]
    miss_probabilities = -np.expm1(-losses)
    log_odds = np.log(miss_probabilities) + losses + changes / miss_probabilities
    weights = scores / max(scores.sum(), 1e-12)
    return np.asarray(weights @ (np.logaddexp(0, log_odds) - losses))


def find_active_groups(
    activity: np.ndarray, groups: Sequence[str], rows: np.ndarray
) -> list[list[str]]:
    """Return, for each column of `activity` [items, features], the `groups` in which it is high."""
    row_counts = Counter(group for group, _ in set(zip(groups, rows, strict=True)))
    frequent = [name for name, count in row_counts.items() if count >= MIN_EXAMPLES]
    names, keys = sorted(frequent) if len(row_counts) > 1 else [], np.array(groups, dtype=object)
    differences = [
        activity[keys == n].mean(axis=0) - activity[keys != n].mean(axis=0) for n in names
    ]
    effects = np.reshape(differences, (len(names), activity.shape[1])) / (activity.std(0) + 1e-12)
    return [
        [names[i] for i in np.argsort(-column, kind="stable") if column[i] >= MIN_EFFECT_SIZE][
            :NAMED_COUNT
        ]
        for column in effects.T
    ]


def _trace_rows(
    arm: Arm, sites: Sequence[Site], engine: Engine, prefill: Prefill, replies: list[TokenIds]
) -> list[RowTrace]:
    targets = torch.tensor([token for reply in replies for token in reply], device=engine.device)
    compute_losses = partial(torch.nn.functional.cross_entropy, target=targets, reduction="none")
    trace = engine.differentiate(prefill, replies, arm, sites, lambda x: compute_losses(x.float()))
    lengths = list(map(len, replies))
    # Prompt tokens come first, if they are steered.
    states, gradients = (
        torch.stack([by_site[site][-len(targets) :].cpu() for site in sites], dim=1).split(lengths)
        for by_site in (trace.hidden_states, trace.gradients)
    )
    losses = [part.sum().item() for part in trace.losses.split(lengths)]
    return [
        RowTrace(h.clone(), g.clone(), x) for h, g, x in zip(states, gradients, losses, strict=True)
    ]


def _record_rows(
    arm: Arm, sites: Sequence[Site], engine: Engine, prefill: Prefill, replies: list[TokenIds]
) -> list[RowTrace]:
    """Like `_trace_rows`, with zero for the gradients and the loss."""
    by_site = engine.record_teacher_forced(prefill, replies, arm, sites)
    states = torch.stack([by_site[site].cpu() for site in sites], dim=1)
    parts = states.split(list(map(len, replies)))
    return [RowTrace(part.clone(), torch.zeros_like(part), 0.0) for part in parts]


def _compute_activity(
    candidate: Candidate, saes: Mapping[Site, SiteSae], traces: Sequence[RowTrace]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's activity and the first-order loss change of its removal, by token.

    Both are [tokens, features]. The activity is D's coefficient, or else the SAE's activation.
    """
    terms = candidate.terms
    activity, changes = np.zeros((2, sum(len(trace.gradients) for trace in traces), len(terms)))
    parameters = candidate.build_parameters() if candidate.is_dynamic else {}
    for index, site in enumerate(candidate.sites):
        states = torch.cat([trace.hidden_states[:, index] for trace in traces])
        gradients = torch.cat([trace.gradients[:, index] for trace in traces]).numpy()
        is_here = (terms["site"] == str(site)).to_numpy()
        if parameters:
            activity[:, is_here] = parameters[site].compute_coefficients(states).numpy()
            coefficients = parameters[site].norm.item() * activity[:, is_here]
        else:
            features = list(terms["feature"][is_here])
            activity[:, is_here] = saes[site].encode(states)[:, features].cpu().numpy()
            coefficients = terms["coefficient"][is_here].to_numpy()
        slopes = gradients @ stack_directions(terms[is_here]).T
        changes[:, is_here] = -candidate.scale * coefficients * slopes
    return activity, changes


def _measure_removal_costs(
    executor: Executor,
    validation: Dataset,
    candidate: Candidate,
    measured: np.ndarray,
    total_tokens: np.ndarray,
) -> np.ndarray:
    """Return the score drop without each of the features `measured`, and NaN for the others."""
    feature_count = len(candidate.terms)
    row_count = max(MIN_ROWS, int((total_tokens * len(measured) <= MAX_REMOVAL_TOKENS).sum()))
    sample = validation._replace(examples=validation.examples.head(row_count))
    arms = [
        candidate.select_features([i for i in range(feature_count) if i != row], "").build_arm()
        for row in measured
    ]
    full, *without = build_arm_scorer(executor, sample)([candidate.build_arm(), *arms]).mean(axis=1)
    costs = np.full(feature_count, np.nan)
    costs[measured] = full - np.array(without)
    return costs
