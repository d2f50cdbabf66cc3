"""The decoding loop, which selects tokens until every completion has ended."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from corrsteer.engine.kv_cache import PackedKVCache
from corrsteer.engine.packed_forward import ArmEdits, PackedModelRunner
from corrsteer.engine.packed_tokens import PackedTokens
from corrsteer.errors import CorrSteerError
from corrsteer.models.devices import copy_to_device_async
from corrsteer.models.sites import Site

# Maps logits [tokens, vocabulary] to token ids [tokens].
TokenSelector = Callable[[Tensor], Tensor]

SAMPLING_TOP_K = 50
# Steps between checks for finished completions. On an accelerator, each check synchronizes.
STOP_CHECK_INTERVAL = 8
CPU_STOP_CHECK_INTERVAL = 1


class RecordedActivations(NamedTuple):
    hidden_states: dict[Site, Tensor]  # [positions, hidden_size]
    row_indices: Tensor  # [positions]: the row index of each position, on the CPU

    @classmethod
    def concatenate(cls, parts: Sequence["RecordedActivations"]) -> "RecordedActivations":
        streams = {
            site: torch.cat([p.hidden_states[site] for p in parts])
            for site in parts[0].hidden_states
        }
        return cls(streams, torch.cat([part.row_indices for part in parts]))

    def select_rows(self, mask: Tensor) -> "RecordedActivations":
        indices = mask.nonzero()[:, 0]
        if len(indices) == len(mask):
            return self
        streams = {
            s: t[copy_to_device_async(t.device, indices)] for s, t in self.hidden_states.items()
        }
        return RecordedActivations(streams, self.row_indices[indices])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.hidden_states.values())


def select_greedy_tokens(logits: Tensor) -> Tensor:
    return logits.max(dim=-1).indices


def sample_top_k(generator: torch.Generator, logits: Tensor) -> Tensor:
    top = logits.topk(min(SAMPLING_TOP_K, logits.shape[1]))
    # On the host, so that a seed gives the same samples on any device.
    samples = torch.multinomial(top.values.float().softmax(dim=-1).cpu(), 1, generator=generator)
    return top.indices.gather(1, samples.to(logits.device))[:, 0]


@torch.no_grad()
def decode(
    runner: PackedModelRunner,
    kv_cache: PackedKVCache,
    tokens: PackedTokens,
    edits: ArmEdits,
    *,
    max_new_tokens: int,
    end_tokens: Sequence[int],
    record: Sequence[Site],
    select_tokens: TokenSelector,
) -> tuple[list[list[list[int]]], RecordedActivations]:
    """Return the completions [arm][row] that follow `tokens`, and the first arm's residuals."""
    interval = CPU_STOP_CHECK_INTERVAL if runner.model.device.type == "cpu" else STOP_CHECK_INTERVAL
    end_ids, recorded = torch.tensor(end_tokens, dtype=torch.long), []
    row_count, arm_count = int(tokens.row.max()) + 1, int(tokens.arm.max()) + 1
    completions: list[list[list[int]]] = [[[] for _ in range(row_count)] for _ in range(arm_count)]
    for start in range(0, max_new_tokens, interval):
        kv_cache, step_tokens, logits, steps = kv_cache.select_rows(tokens.row), [], [], []
        for step_index in range(start, min(start + interval, max_new_tokens)):
            step = runner.run(kv_cache, tokens, edits, record, max_new_tokens - step_index - 1)
            step_tokens.append(select_tokens(step.logits))
            logits.append(step.logits.gather(1, step_tokens[-1][:, None])[:, 0])
            steps.append(RecordedActivations(step.residuals, tokens.row))
            kv_cache = step.kv_cache
            tokens = tokens._replace(ids=step_tokens[-1], position=tokens.position + 1)
        selected = torch.stack(step_tokens).cpu()  # [steps, tokens]
        is_end = torch.isin(selected, end_ids).long()
        is_valid = is_end.cumsum(dim=0) == is_end
        if torch.stack(logits).cpu()[is_valid].isnan().any():
            raise CorrSteerError(
                f"Logits contain NaN (dtype={logits[0].dtype}). "
                "Set model.dtype to float32 or reduce calibrate.scales."
            )
        fields = torch.stack(torch.broadcast_tensors(tokens.arm, tokens.row, selected), dim=-1)
        for arm, row, token in fields[is_valid].tolist():
            completions[arm][row].append(token)
        is_recorded = (is_valid & (tokens.arm == 0)).flatten()
        recorded.append(RecordedActivations.concatenate(steps).select_rows(is_recorded))
        if not (is_active := ~is_end.any(dim=0)).any():
            break
        tokens = PackedTokens(*(field[is_active] for field in tokens._replace(ids=selected[-1])))
    return completions, RecordedActivations.concatenate(recorded)
