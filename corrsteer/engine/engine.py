"""`Engine`: generates or scores tokens for many arms from one prefill of each prompt."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corrsteer.engine.attention import use_deterministic_attention
from corrsteer.engine.batching import (
    UNSTEERED,
    Arm,
    ArmGroups,
    TokenBudget,
    find_shared_prefix,
    plan_batches,
)
from corrsteer.engine.decoding import (
    RecordedActivations,
    TokenSelector,
    decode,
    sample_top_k,
    select_greedy_tokens,
)
from corrsteer.engine.executor import DirectoryHandle, Executor, ProgressCallback, WorkFunction
from corrsteer.engine.packed_forward import ArmEdits, PackedModelRunner
from corrsteer.engine.packed_tokens import PackedTokens, TokenIds
from corrsteer.engine.prefill import Prefill, Prefiller
from corrsteer.models.context_length import (
    check_rope_limit,
    get_context_length,
    get_rope_limit,
    read_text_config,
)
from corrsteer.models.sites import Positions, Site
from corrsteer.prompts.formatting import get_end_tokens
from corrsteer.steering.edits import list_triggers, plan_edits
from corrsteer.steering.interventions import to_intervention
from corrsteer.steering.triggers import Decision, TemplateTrigger, Trigger, decide_by_template

# A batch records the residuals of at most this many token budgets of prompt tokens.
RECORDED_PASSES = 8


@dataclass(frozen=True)
class GenerationBatch:
    """One batch of completions, with the first arm's residuals at its generation positions."""

    rows: list[int]  # indices into the prompts
    tokens: list[list[list[int]]]  # [arm][row], including the end token if there is one
    residuals: RecordedActivations  # its row indices refer to `rows`
    prompt_residuals: RecordedActivations | None = (
        None  # at each prompt token but the first and last
    )


class GradientTrace(NamedTuple):
    """The steered tokens of one batch, in float32. Steered prompt tokens, if any, come first."""

    losses: Tensor
    hidden_states: dict[Site, Tensor]  # [tokens, hidden_size], before steering at that site
    gradients: dict[Site, Tensor]  # of the summed losses, with respect to the steered states


class Engine(Executor):
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        batch_tokens: int | None = None,
        positions: Positions = "generation",
    ) -> None:
        self._runner = PackedModelRunner(model)  # First, because it rejects unsupported models.
        self.positions = positions
        self.model = model.eval().requires_grad_(False)
        self.tokenizer = tokenizer
        self.device: torch.device = model.device
        self.budget = TokenBudget(model, batch_tokens)
        self.end_tokens = get_end_tokens(model, tokenizer)
        config = read_text_config(model)
        self.context_length, self._rope_limit = get_context_length(config), get_rope_limit(config)
        self.prefill = Prefiller(self._runner, self.budget, self.positions)

    def map[Item, Result](
        self,
        work: WorkFunction[Item, Result],
        items: Iterable[Item],
        on_progress: ProgressCallback = lambda _: None,
    ) -> Iterator[Result]:
        return (work(self, item, on_progress) for item in items)

    def share_directory(self, directory: Path, files: Iterable[Path]) -> DirectoryHandle:
        return lambda: directory

    def generate(
        self,
        prompts: Sequence[TokenIds],
        max_new_tokens: int,
        arms: Sequence[Arm] = (UNSTEERED,),
        record: Sequence[Site] = (),
        record_context: bool = False,
    ) -> Iterator[GenerationBatch]:
        """Yield batches of the greedy completions of every arm for every prompt."""
        arm_groups = ArmGroups.from_arms(arms, max_new_tokens, self.positions)

        def generate_batch(rows: list[int], prefill: Prefill) -> GenerationBatch:
            tokens, residuals = self.fork(prefill, arm_groups, record)
            if not record_context:
                return GenerationBatch(rows, tokens, residuals)
            prompt_residuals = self.prefill.record_prompt_activations(prefill, record)
            return GenerationBatch(rows, tokens, residuals, prompt_residuals)

        step_tokens, added_tokens = arm_groups.tokens_per_row
        if record_context and prompts:
            step_tokens = max(step_tokens, max(map(len, prompts)) // RECORDED_PASSES)
        return self.map_batches(prompts, step_tokens, added_tokens, generate_batch)

    def fork(
        self, prefill: Prefill, arm_groups: ArmGroups, record: Sequence[Site] = ()
    ) -> tuple[list[list[list[int]]], RecordedActivations]:
        """Return the greedy completions [arm][row] of `prefill`, and the first arm's residuals."""
        first, *others = arm_groups.groups
        tokens, residuals = self._decode(prefill, first, arm_groups.max_new_tokens, record)
        for group in others:
            tokens += self._decode(prefill, group, arm_groups.max_new_tokens)[0]
        return [tokens[index] for index in arm_groups.arm_indices], residuals

    def sample(
        self, prompts: Sequence[TokenIds], max_new_tokens: int, count: int, seed: int
    ) -> Iterator[GenerationBatch]:
        """Yield batches of `count` unsteered samples per prompt, with `tokens` as [sample][row]."""
        select_tokens = partial(sample_top_k, torch.Generator().manual_seed(seed))

        def generate_batch(rows: list[int], prefill: Prefill) -> GenerationBatch:
            output = self._decode(prefill, [UNSTEERED] * count, max_new_tokens, (), select_tokens)
            return GenerationBatch(rows, *output)

        return self.map_batches(prompts, count, count * max_new_tokens, generate_batch)

    def score(
        self, prefill: Prefill, completions: Sequence[TokenIds], arms: Sequence[Arm] = (UNSTEERED,)
    ) -> Tensor:
        """Return teacher-forced logits [arms, tokens, vocabulary] for the tokens of `completions`.

        Gradients flow to the arms' vectors, through the steered positions only. A vector may
        be [rows, hidden_size], which gives each row its own gradient.
        """
        if self.positions == "all" and len(arms) > 1:
            return torch.cat([self.score(prefill, completions, [arm]) for arm in arms])
        logits = self._teacher_force(
            prefill, completions, self._plan_edits(prefill, arms), len(arms)
        )
        return torch.unflatten(logits, 0, (len(arms), -1))

    def differentiate(
        self,
        prefill: Prefill,
        completions: Sequence[TokenIds],
        arm: Arm,
        sites: Sequence[Site],
        compute_losses: Callable[[Tensor], Tensor],
    ) -> GradientTrace:
        """Backpropagate `compute_losses` of the teacher-forced logits [tokens, vocabulary]."""
        edits = replace(self._plan_edits(prefill, [arm]), traces={site: [] for site in sites})
        with torch.enable_grad(), use_deterministic_attention(self.model):
            losses = compute_losses(self._teacher_force(prefill, completions, edits, 1))
            outputs = [trace.output for site in sites for trace in edits.traces[site]]
            results = iter(torch.autograd.grad(losses.sum(), outputs, materialize_grads=True))
        hidden_states, gradients = {}, {}
        for site, traces in edits.traces.items():
            parts = [next(results).flatten(0, 1)[trace.flat_indices] for trace in traces]
            gradients[site] = torch.cat(parts).to(self.device, torch.float32)
            hidden_states[site] = torch.cat([t.hidden_states for t in traces]).to(gradients[site])
        return GradientTrace(losses.detach(), hidden_states, gradients)

    @torch.no_grad()
    def record_teacher_forced(
        self, prefill: Prefill, completions: Sequence[TokenIds], arm: Arm, sites: Sequence[Site]
    ) -> dict[Site, Tensor]:
        """Return the hidden states [tokens, hidden_size] that select the completions' tokens."""
        edits = replace(self._plan_edits(prefill, [arm]), traces={site: [] for site in sites})
        self._teacher_force(prefill, completions, edits, 1)
        return {site: traces[-1].hidden_states.float() for site, traces in edits.traces.items()}

    def map_batches[Result](
        self,
        prompts: Sequence[TokenIds],
        step_tokens: int,
        added_tokens: int,
        work: Callable[[list[int], Prefill], Result],
        prefix: tuple[int, ...] | None = None,
    ) -> Iterator[Result]:
        """Yield `work(rows, prefill)` for each batch. See `plan_batches` for the token counts.

        A batch that runs out of memory is retried as smaller batches.
        """
        # Reject a prompt that exceeds the limit by itself before running any prefill.
        check_rope_limit(self._rope_limit, max(map(len, prompts), default=0), 1)
        if prefix is None:
            prefix = find_shared_prefix(prompts) if prompts else ()

        def plan_rows(rows: Sequence[int]) -> list[list[int]]:
            lengths = [len(prompts[row]) for row in rows]
            batches = plan_batches(lengths, len(prefix), step_tokens, added_tokens, self.budget)
            return [[rows[index] for index in batch] for batch in batches]

        pending = plan_rows(range(len(prompts)))
        while pending:
            rows = pending[0]
            try:
                result = work(rows, self.prefill([prompts[r] for r in rows], prefix, added_tokens))
            except RuntimeError as error:
                self.budget.halve(error, len(rows))
                pending = plan_rows(list(chain.from_iterable(pending)))
            else:
                del pending[0]
                yield result

    def _plan_edits(self, prefill: Prefill, arms: Sequence[Arm]) -> ArmEdits:
        edits = plan_edits([[to_intervention(arm, self.positions)] for arm in arms])
        decisions: dict[Trigger, Decision] = {
            trigger: decide_by_template(trigger, prefill.prompts)
            for trigger in list_triggers(edits.values())
            if isinstance(trigger, TemplateTrigger)
        }
        return ArmEdits(edits, prefill.prompts, decisions)

    def _teacher_force(
        self, prefill: Prefill, completions: Sequence[TokenIds], edits: ArmEdits, arm_count: int
    ) -> Tensor:
        spans = []
        for row, (prompt, completion) in enumerate(zip(prefill.prompts, completions, strict=True)):
            check_rope_limit(self._rope_limit, len(prompt), len(completion))
            spans.append((row, len(prompt) - 1, [prompt[-1], *completion[:-1]]))
        tokens = PackedTokens.from_spans(spans).repeat_for_arms(arm_count)
        return self._runner.run(self.prefill.build_kv_cache(prefill, edits), tokens, edits).logits

    def _decode(
        self,
        prefill: Prefill,
        arms: Sequence[Arm],
        max_new_tokens: int,
        record: Sequence[Site] = (),
        select_tokens: TokenSelector = select_greedy_tokens,
    ) -> tuple[list[list[list[int]]], RecordedActivations]:
        check_rope_limit(self._rope_limit, max(map(len, prefill.prompts)), max_new_tokens)
        edits = self._plan_edits(prefill, arms)
        spans = [(row, len(prompt) - 1, prompt[-1:]) for row, prompt in enumerate(prefill.prompts)]
        return decode(
            self._runner,
            self.prefill.build_kv_cache(prefill, edits),
            PackedTokens.from_spans(spans).repeat_for_arms(len(arms)),
            edits,
            max_new_tokens=max_new_tokens,
            end_tokens=self.end_tokens,
            record=record,
            select_tokens=select_tokens,
        )
