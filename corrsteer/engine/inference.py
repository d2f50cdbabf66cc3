"""Runs inference on an executor, with a progress bar and with results in prompt order.

Each work item is one batch, so batches are the same on any executor.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corrsteer.engine.batching import UNSTEERED, Arm, ArmGroups, find_shared_prefix, plan_batches
from corrsteer.engine.decoding import select_greedy_tokens
from corrsteer.engine.engine import Engine
from corrsteer.engine.executor import Executor, ProgressCallback
from corrsteer.engine.packed_tokens import TokenIds
from corrsteer.engine.prefill import Prefill
from corrsteer.models.sites import Site
from corrsteer.prompts.formatting import Message, PromptFormat
from corrsteer.utils.console import create_progress_bar

# Maps a batch's prefill and its rows' inputs to a result for each row.
type RowFunction[Result] = Callable[[Engine, Prefill, list[Any]], Sequence[Result]]


class Batch(NamedTuple):
    rows: list[int]
    prompts: list[TokenIds]
    row_inputs: list[Any]


def map_prompts[Result](
    executor: Executor,
    work: RowFunction[Result],
    prompts: Sequence[TokenIds],
    step_tokens: int,
    added_tokens: int,
    description: str,
    row_inputs: Sequence[Any] | None = None,
) -> list[Result]:
    """Return the result of `work` for each prompt. See `plan_batches` for the token counts."""
    prefix, lengths = find_shared_prefix(prompts) if prompts else (), list(map(len, prompts))
    inputs = row_inputs or [None] * len(prompts)
    batches = (
        Batch(rows, [prompts[row] for row in rows], [inputs[row] for row in rows])
        for rows in plan_batches(lengths, len(prefix), step_tokens, added_tokens, executor.budget)
    )
    run_batch, by_row = partial(_run_batch, work, prefix, (step_tokens, added_tokens)), {}
    with create_progress_bar(description, len(prompts)) as bar:
        for results in executor.map(run_batch, batches, bar.update):
            by_row.update(results)
    return [by_row[row] for row in range(len(prompts))]


def _run_batch[Result](
    work: RowFunction[Result],
    prefix: tuple[int, ...],
    tokens_per_row: tuple[int, int],
    engine: Engine,
    batch: Batch,
    on_progress: ProgressCallback,
) -> dict[int, Result]:
    @torch.no_grad()
    def run_rows(indices: list[int], prefill: Prefill) -> dict[int, Result]:
        results = work(engine, prefill, [batch.row_inputs[index] for index in indices])
        return dict(zip((batch.rows[index] for index in indices), results, strict=True))

    by_row: dict[int, Result] = {}
    # One iteration, unless the batch runs out of memory and is split.
    for results in engine.map_batches(batch.prompts, *tokens_per_row, run_rows, prefix):
        by_row |= results
        on_progress(len(results))
    return by_row


def generate_token_ids(
    executor: Executor,
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    arms: Sequence[Arm],
    description: str,
) -> list[list[list[int]]]:
    """Return the greedy completions as token ids, indexed [arm][prompt]."""
    arm_groups = ArmGroups.from_arms(arms, max_new_tokens, executor.positions)
    work = partial(_generate_rows, arm_groups)
    by_prompt = map_prompts(executor, work, prompts, *arm_groups.tokens_per_row, description)
    return [[completions[arm] for completions in by_prompt] for arm in range(len(arms))]


def predict_teacher_forced_tokens(
    executor: Executor,
    prompts: Sequence[TokenIds],
    completions: Sequence[TokenIds],
    arm: Arm,
    description: str,
) -> list[list[int]]:
    """Return the greedy token at each position of each completion, given the preceding tokens."""
    max_length = max(map(len, completions), default=0)
    work = partial(_predict_rows, arm)
    return map_prompts(executor, work, prompts, max_length, max_length, description, completions)


def generate_texts(
    executor: Executor,
    prompt: PromptFormat,
    messages: Sequence[Message],
    max_new_tokens: int,
    arms: Sequence[Arm],
    description: str,
) -> list[list[str]]:
    """Return the greedy answers as the grader receives them, indexed [arm][message]."""
    prompts = prompt.encode(executor.tokenizer, messages)
    completions = generate_token_ids(executor, prompts, max_new_tokens, arms, description)
    return [[executor.decode_answer(prompt, tokens) for tokens in arm] for arm in completions]


def record_last_prompt_states(
    executor: Executor, prompts: Sequence[TokenIds], sites: Sequence[Site]
) -> dict[Site, Tensor]:
    """Return the unsteered hidden states [prompts, hidden_size] of each prompt's last token."""
    rows = map_prompts(executor, partial(_record_rows, sites), prompts, 1, 1, "Recording states")
    return dict(zip(sites, torch.stack(rows).unbind(dim=1), strict=True))


def _record_rows(
    sites: Sequence[Site], engine: Engine, prefill: Prefill, _: object
) -> list[Tensor]:
    """Return [sites, hidden_size] for the last token of each prompt of `prefill`."""
    arm_groups = ArmGroups.from_arms([UNSTEERED], 1, engine.positions)
    states = engine.fork(prefill, arm_groups, sites)[1].hidden_states
    return [row.clone() for row in torch.stack([states[site].float().cpu() for site in sites], 1)]


def _generate_rows(
    arm_groups: ArmGroups, engine: Engine, prefill: Prefill, _: object
) -> list[tuple[list[int], ...]]:
    return list(zip(*engine.fork(prefill, arm_groups)[0], strict=True))


def _predict_rows(
    arm: Arm, engine: Engine, prefill: Prefill, completions: list[TokenIds]
) -> list[list[int]]:
    predictions = select_greedy_tokens(engine.score(prefill, completions, [arm])[0]).cpu()
    return [tokens.tolist() for tokens in predictions.split(list(map(len, completions)))]
