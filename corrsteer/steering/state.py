"""The state of a steering block: its edits, and the layout of the current forward pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from threading import Event, Thread

import torch
from torch import Tensor

from corrsteer.errors import InputError
from corrsteer.steering.edits import SiteEdit, list_triggers, plan_edits
from corrsteer.steering.interventions import Intervention
from corrsteer.steering.triggers import Decision, TemplateTrigger, Trigger, decide_by_template
from corrsteer.steering.validation import PromptBatch, reject_unseen_prompt


@dataclass(eq=False)
class SteeringState:
    """The edits for one caller: those of one block and of the blocks that enclose it."""

    input_edits: list[list[SiteEdit]]  # by layer
    output_edits: list[list[SiteEdit]]
    row_count: int | None = None  # set when each row of the batch has its own vectors
    outer: SteeringState | None = None
    is_open: bool = True
    was_used: bool = False
    # Outside `generate`, the last position of a pass is the one that selects a token.
    generation_start: int = -1
    prompts: PromptBatch | None = None  # set inside `generate`, and in a pass with a trigger
    triggers: list[Trigger] = field(default_factory=list)
    decisions: dict[Trigger, Decision] = field(default_factory=dict)
    # Holds True once a trigger has fired, and False once one has not.
    # Shared with copies and nested blocks.
    trigger_outcomes: set[bool] = field(default_factory=set)
    pass_count: int = 0
    # Threads started in the block. Each event is set once its thread no longer depends on it.
    threads: dict[Thread, Event] = field(default_factory=dict)

    def is_inside(self, other: SteeringState) -> bool:
        return self is other or (self.outer is not None and self.outer.is_inside(other))

    def check_row_count(self, row_count: int) -> None:
        if self.row_count not in (None, row_count):
            raise InputError(
                f"The steering is for {self.row_count} rows, and this batch has {row_count}. "
                "Give one pack, scale or None for each prompt."
            )

    def copy_for_generation(
        self, prompts: PromptBatch, decisions: Mapping[Trigger, Decision] | None = None
    ) -> SteeringState:
        """Return a copy for one call of the model, which may outlive the block.

        `decisions` are those that earlier calls made for `prompts`.
        """
        self.was_used, decisions = True, dict(decisions or {})
        for trigger in self.triggers:
            if isinstance(trigger, TemplateTrigger) and trigger not in decisions:
                decisions[trigger] = decide_by_template(trigger, prompts.list_token_ids())
        return replace(self, is_open=True, prompts=prompts, decisions=decisions)

    def record_trigger_outcomes(self) -> None:
        decisions = self.decisions.values()
        self.trigger_outcomes.update(bool(torch.as_tensor(item).any()) for item in decisions)

    def copy_for_task(self) -> SteeringState:
        """Return a copy for one pool task, which may outlive the block."""
        return replace(self, is_open=True, outer=None, threads={})

    def begin_pass(self, cached_length: int) -> None:
        """Set `generation_start` for a pass of `generate` that follows `cached_length` tokens."""
        assert self.prompts is not None
        self.pass_count += 1
        # With no cache, or a recurrent one, each later pass ends one generated token further on.
        is_uncached = not cached_length and self.pass_count > 1
        last_prompt_index = max(0, self.prompts.length - 1 - cached_length)
        self.generation_start = -self.pass_count if is_uncached else last_prompt_index

    def get_row_indices(self, hidden_states: Tensor, row_count: int) -> Tensor:
        """Beams and extra return sequences directly follow their prompt in the batch."""
        indices = torch.arange(batch_size := hidden_states.shape[0], device=hidden_states.device)
        return indices[:, None] // (batch_size // row_count)

    def get_group_indices(self, hidden_states: Tensor, group_count: int) -> Tensor:
        return self.get_row_indices(hidden_states, group_count)

    def get_last_prompt_states(self, hidden_states: Tensor, group: int) -> Tensor:
        if self.prompts is None:
            reject_unseen_prompt()
        return hidden_states[:, 0]


def plan_steering(
    layer_count: int,
    rows: Sequence[Sequence[Intervention]],
    per_row: bool,
    outer: SteeringState | None,
) -> SteeringState:
    """Build a block's state. `rows` has the interventions of each row, or one entry for all."""
    input_edits = [list(outer.input_edits[layer]) if outer else [] for layer in range(layer_count)]
    output_edits = [
        list(outer.output_edits[layer]) if outer else [] for layer in range(layer_count)
    ]
    steering = SteeringState(input_edits, output_edits, outer.row_count if outer else None, outer)
    if per_row:
        steering.check_row_count(len(rows))
        steering.row_count = len(rows)
    for site, edits in plan_edits(rows).items():
        by_layer = input_edits if site.point == "resid_pre" else output_edits
        by_layer[site.layer] += edits
    steering.triggers = list_triggers(input_edits + output_edits)
    if outer:
        steering.trigger_outcomes = outer.trigger_outcomes
    return steering
