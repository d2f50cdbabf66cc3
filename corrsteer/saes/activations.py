"""Record the residual stream at generation positions on the snapshot's prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from corrsteer.engine.engine import Engine
from corrsteer.models.sites import Site
from corrsteer.prompts.formatting import PromptFormat
from corrsteer.saes.schemas import SNAPSHOT_COMPLETION_TOKENS
from corrsteer.utils.console import create_progress_bar

HOLDOUT_INTERVAL = 6


@dataclass(frozen=True)
class Residuals:
    hidden_states: dict[Site, Tensor]  # [positions, hidden_size], on the CPU
    on_task: Tensor  # [positions]
    held_out: Tensor  # [positions]: whole prompts that are excluded from SAE training


def gather_residuals(
    engine: Engine,
    snapshot: pd.DataFrame,
    prompt_format: PromptFormat,
    max_new_tokens: int,
    sites: Sequence[Site],
) -> Residuals:
    formats = {
        "fit": (prompt_format, min(max_new_tokens, SNAPSHOT_COMPLETION_TOKENS)),
        "general": (prompt_format.build_off_task_format(), SNAPSHOT_COMPLETION_TOKENS),
    }
    chunks: dict[Site, list[Tensor]] = {site: [] for site in sites}
    on_task, held_out = [], []
    with create_progress_bar("Recording activations", len(snapshot)) as bar:
        for kind, (kind_format, token_limit) in formats.items():
            messages = list(snapshot["message"][snapshot["kind"] == kind])
            prompts = kind_format.encode(engine.tokenizer, messages)
            for batch in engine.generate(prompts, token_limit, record=sites):
                for site in sites:
                    chunks[site].append(batch.residuals.hidden_states[site].cpu())
                row_indices = batch.residuals.row_indices
                on_task.append(torch.full((len(row_indices),), kind == "fit"))
                held_out.append(torch.tensor(batch.rows)[row_indices] % HOLDOUT_INTERVAL == 0)
                bar.update(len(batch.rows))
    hidden_states = {site: torch.cat(chunks.pop(site)) for site in sites}
    return Residuals(hidden_states, torch.cat(on_task), torch.cat(held_out))
