"""Runs prompts up to their last token, once for all the arms that will continue them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from corrsteer.engine.batching import TokenBudget, assign_packed_sequences
from corrsteer.engine.decoding import RecordedActivations
from corrsteer.engine.kv_cache import PackedKVCache
from corrsteer.engine.packed_forward import ArmEdits, PackedModelRunner
from corrsteer.engine.packed_tokens import SHARED, PackedTokens, TokenIds
from corrsteer.models.sites import Positions, Site


@dataclass(frozen=True)
class Prefill:
    """Prompts and their KV cache, which is empty if positions="all": each arm then builds one."""

    kv_cache: PackedKVCache
    prompts: Sequence[TokenIds]
    prefix: tuple[int, ...]  # the common prefix of `prompts`
    added_tokens: int  # the expected number of further tokens per row


class Prefiller:
    def __init__(
        self, runner: PackedModelRunner, budget: TokenBudget, positions: Positions
    ) -> None:
        self._runner, self._budget, self._positions = runner, budget, positions
        self._prefix_caches: dict[tuple[int, ...], PackedKVCache] = {(): PackedKVCache.empty()}

    # Not inference_mode, whose tensors cannot be used in a backward pass.
    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[TokenIds], prefix: tuple[int, ...], added_tokens: int
    ) -> Prefill:
        prefill = Prefill(PackedKVCache.empty(), prompts, prefix, added_tokens)
        if self._positions == "all":
            return prefill
        return Prefill(self._run(prefill, ArmEdits()), prompts, prefix, added_tokens)

    def build_kv_cache(self, prefill: Prefill, edits: ArmEdits) -> PackedKVCache:
        return self._run(prefill, edits) if self._positions == "all" else prefill.kv_cache

    def _run(self, prefill: Prefill, edits: ArmEdits) -> PackedKVCache:
        """Return the KV cache of the prompts without their last token, under one arm's `edits`."""
        # Rows with their own vectors cannot share the keys and values of a prefix.
        prefix = () if edits.has_row_vectors else prefill.prefix
        if edits.by_site and prefix:
            kv_cache = self._run_prefix(prefix, edits)
        else:
            kv_cache = self._get_prefix_cache(prefix)
        suffixes = [prompt[len(prefix) : -1] for prompt in prefill.prompts]
        lengths = list(map(len, suffixes))
        sequence_by_row = torch.tensor(assign_packed_sequences(lengths, prefill.added_tokens))
        if not any(suffixes):
            return kv_cache.expand_sequences(sequence_by_row)
        spans = [(row, len(prefix), suffix) for row, suffix in enumerate(suffixes)]
        tokens = PackedTokens.from_spans(spans)
        return self._runner.fill(kv_cache, sequence_by_row, tokens, edits, self._budget.tokens)

    @torch.no_grad()
    def record_prompt_activations(
        self, prefill: Prefill, sites: Sequence[Site]
    ) -> RecordedActivations:
        """Record the prompts' residuals. The first token's is omitted: it is a shared outlier."""
        parts, prompts = [], prefill.prompts
        batch_size = max(1, self._budget.tokens // max(map(len, prompts)))
        for start in range(0, len(prompts), batch_size):
            batch = prompts[start : start + batch_size]
            spans = [(row, 0, prompt[:-1] or prompt) for row, prompt in enumerate(batch)]
            tokens = PackedTokens.from_spans(spans)
            kv_cache = PackedKVCache.empty().expand_sequences(torch.arange(len(batch)))
            output = self._runner.run(kv_cache, tokens, ArmEdits(), sites, compute_logits=False)
            recorded = RecordedActivations(output.residuals, tokens.row + start)
            parts.append(recorded.select_rows(tokens.position > 0))
        return RecordedActivations.concatenate(parts)

    @torch.no_grad()
    def _get_prefix_cache(self, prefix: tuple[int, ...]) -> PackedKVCache:
        if prefix not in self._prefix_caches:
            # Two prefixes alternate, the task's and the general prompts'. Older ones are evicted.
            for stale in list(self._prefix_caches)[1:-1]:
                del self._prefix_caches[stale]
            self._prefix_caches[prefix] = self._run_prefix(prefix, ArmEdits())
        return self._prefix_caches[prefix]

    def _run_prefix(self, prefix: tuple[int, ...], edits: ArmEdits) -> PackedKVCache:
        tokens = PackedTokens.from_spans([(SHARED, 0, prefix)])
        return self._runner.run(PackedKVCache.empty(), tokens, edits, compute_logits=False).kv_cache
