"""Applies interventions to a forward pass. The engine and `steer` both call `apply_edits`.

A *group* is a set of tokens with the same interventions: an arm in the engine, and a row of the
batch in `steer_rows`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol, TypeGuard, get_args

import torch
from torch import Tensor
from torch.nn.functional import embedding

from corrsteer.models.sites import Positions, Site
from corrsteer.steering.interventions import AdditiveIntervention, Intervention
from corrsteer.steering.triggers import Decision, ProbeTrigger, Trigger, decide_by_probe
from corrsteer.steering.validation import reject_unseen_prompt


class ForwardPass(Protocol):
    """The layout of a pass. Index tensors broadcast to the hidden states' [batch, length]."""

    generation_start: int  # the index of the first generation position along `length`
    # Shared by all passes that continue the same prompts. Templates are decided before the first.
    decisions: dict[Trigger, Decision]

    def get_group_indices(self, hidden_states: Tensor, group_count: int) -> Tensor: ...

    def get_row_indices(self, hidden_states: Tensor, row_count: int) -> Tensor: ...

    def get_last_prompt_states(self, hidden_states: Tensor, group: int) -> Tensor:
        """Return the hidden state of each prompt's last token: [rows, hidden_size]."""


class StackedVectors:
    """The fast path: all additive interventions at one site, as one table lookup."""

    def __init__(self, table: Tensor, positions: Positions) -> None:
        """`table` is [groups, hidden_size], or [groups, rows, hidden_size]."""
        self.table, self.positions, self._converted = table, positions, table

    def compute_delta(self, site: Site, hidden_states: Tensor, layout: ForwardPass) -> Tensor:
        if self.table.shape[:-1] == (1,):
            return self._convert_table(hidden_states.device, hidden_states.dtype)
        indices = layout.get_group_indices(hidden_states, len(self.table))
        if self.table.ndim == 3:
            row_count = self.table.shape[1]
            indices = indices * row_count + layout.get_row_indices(hidden_states, row_count)
        # Cast after the lookup, so that gradients accumulate in the table's dtype.
        table = self._convert_table(indices.device, self.table.dtype)
        return embedding(indices, table.flatten(0, -2)).to(hidden_states)

    def _convert_table(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if self.table.requires_grad:
            return self.table.to(device, dtype)
        if self._converted.dtype != dtype or self._converted.device != device:
            self._converted = self.table.to(device, dtype)
        return self._converted


class ScaledIntervention:
    """The general path: one intervention, with a scale for each group."""

    def __init__(self, intervention: Intervention, group_count: int) -> None:
        self.intervention, self.positions = intervention, intervention.positions
        self.sites, self.trigger = frozenset(intervention.sites), intervention.trigger
        self.probe_site = self.trigger.site if isinstance(self.trigger, ProbeTrigger) else None
        self.scales = [0.0] * group_count
        self._by_device: dict[torch.device, tuple[Intervention, Tensor]] = {}

    def compute_delta(
        self, site: Site, hidden_states: Tensor, layout: ForwardPass
    ) -> Tensor | None:
        decision = self._get_decision(hidden_states, layout)
        if decision is False or site not in self.sites:
            return None
        if (device := hidden_states.device) not in self._by_device:
            scales = torch.tensor(self.scales, device=device)
            self._by_device[device] = self.intervention.to(device), scales
        intervention, scales = self._by_device[device]
        delta = intervention.compute_delta(site, hidden_states.float())
        if decision is True and len(self.scales) == 1:
            return (delta if self.scales[0] == 1 else self.scales[0] * delta).to(hidden_states)
        scale = scales[layout.get_group_indices(hidden_states, len(scales)).to(device), None]
        if isinstance(decision, Tensor):
            rows = layout.get_row_indices(hidden_states, len(decision)).to(device)
            scale = scale * decision.to(device)[rows, None]
        # The mask keeps a non-finite delta out of the other groups.
        return torch.where(scale != 0, scale * delta, 0).to(hidden_states)

    def _get_decision(self, hidden_states: Tensor, layout: ForwardPass) -> Decision:
        if (trigger := self.trigger) is None:
            return True
        if trigger not in layout.decisions:
            if not isinstance(trigger, ProbeTrigger):
                reject_unseen_prompt()
            group = [scale != 0 for scale in self.scales].index(True)
            states = layout.get_last_prompt_states(hidden_states, group)
            layout.decisions[trigger] = decide_by_probe(trigger, states)
        return layout.decisions[trigger]


SiteEdit = StackedVectors | ScaledIntervention


def plan_edits(groups: Sequence[Sequence[Intervention]]) -> dict[Site, list[SiteEdit]]:
    """Return the edits at each site for the interventions of each group."""
    edits: dict[Site, list[SiteEdit]] = defaultdict(list)
    for positions in get_args(Positions):
        sums = [_sum_vectors(group, positions) for group in groups]
        zeros = {site: torch.zeros_like(v) for vectors in sums for site, v in vectors.items()}
        for site, zero in zeros.items():
            table = torch.stack([vectors.get(site, zero) for vectors in sums])
            edits[site].append(StackedVectors(table, positions))
    # Interventions that differ only in scale are computed once.
    merged: dict[object, ScaledIntervention] = {}
    for index, group in enumerate(groups):
        for intervention in group:
            if not _is_constant(intervention) and intervention.scale:
                key = id(intervention.tensors), intervention.positions, intervention.trigger
                edit = merged.setdefault(key, ScaledIntervention(intervention, len(groups)))
                edit.scales[index] += intervention.scale
    for edit in (edit for edit in merged.values() if any(edit.scales)):
        for site in {*edit.sites, *filter(None, [edit.probe_site])}:
            edits[site].append(edit)
    return dict(edits)


def list_triggers(edits: Iterable[Sequence[SiteEdit]]) -> list[Trigger]:
    scaled = (edit for group in edits for edit in group if isinstance(edit, ScaledIntervention))
    return list(dict.fromkeys(edit.trigger for edit in scaled if edit.trigger))


def apply_edits(
    site: Site, edits: Sequence[SiteEdit], layout: ForwardPass, hidden_states: Tensor
) -> Tensor:
    """Add every edit to `hidden_states` [batch, length, hidden_size]. All read the same input."""
    output = hidden_states
    for edit in edits:
        start = 0 if edit.positions == "all" else layout.generation_start
        if start >= hidden_states.shape[1]:  # A chunk of the prompt before its last token.
            continue
        delta = edit.compute_delta(site, hidden_states[:, start:], layout)
        if delta is not None and start == 0:
            output = output + delta
        elif delta is not None:
            output = torch.cat([output[:, :start], output[:, start:] + delta], dim=1)
    return output


def _is_constant(intervention: Intervention) -> TypeGuard[AdditiveIntervention]:
    return type(intervention) is AdditiveIntervention and intervention.trigger is None


def _sum_vectors(group: Sequence[Intervention], positions: Positions) -> dict[Site, Tensor]:
    total: dict[Site, Tensor] = {}
    for intervention in group:
        if _is_constant(intervention) and intervention.positions == positions:
            for site, vector in intervention.vectors.items():
                total[site] = total[site] + vector if site in total else vector
    return total
