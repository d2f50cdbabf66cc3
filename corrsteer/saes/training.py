"""Train a TopK SAE for one site with sae-lens."""

from pathlib import Path

import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from torch import Tensor
from torch.nn.functional import normalize

from corrsteer.models.devices import resolve_dtype
from corrsteer.models.sites import Site
from corrsteer.saes.settings import TrainingSettings

# Task positions matter most, but general completions outnumber them, so they are oversampled.
TASK_PROMPT_FRACTION = 0.3


def train_sae(
    hidden_states: Tensor,
    on_task: Tensor,
    site: Site,
    settings: TrainingSettings,
    seed: int,
    output_directory: Path,
) -> None:
    """Train an SAE on `hidden_states` [positions, hidden_size], on their device, and save it."""
    torch.manual_seed(seed)
    d_in, device = hidden_states.shape[1], hidden_states.device
    sampling_weights = torch.where(
        on_task, TASK_PROMPT_FRACTION / on_task.sum(), (1 - TASK_PROMPT_FRACTION) / (~on_task).sum()
    )

    def sample_positions(count: int) -> Tensor:
        return hidden_states[torch.multinomial(sampling_weights, count, replacement=True)].float()

    sample = sample_positions(4096)
    mean = sample.mean(dim=0)
    scale = 1 / max((sample - mean).square().mean().sqrt().item(), 1e-8)
    d_sae = settings.expansion * d_in
    sae = TopKTrainingSAE(
        TopKTrainingSAEConfig(
            d_in=d_in,
            d_sae=d_sae,
            k=min(settings.active, d_sae),
            device=str(device),
            rescale_acts_by_decoder_norm=False,
            metadata=SAEMetadata(hook_name=str(site)),
        )
    )
    initial_directions = (sample_positions(d_sae) - mean) * scale
    _initialize_from_data(sae, initial_directions, (sample[:512] - mean) * scale)
    trainer = SAETrainer(
        SAETrainerConfig(
            total_training_samples=settings.steps * settings.batch_size,
            train_batch_size_samples=settings.batch_size,
            lr=settings.learning_rate,
            lr_end=settings.learning_rate / 10,
            lr_decay_steps=settings.steps // 2,
            device=str(device),
            autocast=resolve_dtype(device) == torch.bfloat16,
        ),
        sae,
        iter(()),
    )
    # Unfused Adam takes longer than the forward and backward passes.
    trainer.optimizer.param_groups[0]["fused"] = True
    for _ in range(settings.steps):
        trainer.step((sample_positions(settings.batch_size) - mean) * scale)
    sae.b_dec.data += mean * scale
    sae.fold_activation_norm_scaling_factor(scale)
    sae.save_inference_model(output_directory)


@torch.no_grad()
def _initialize_from_data(sae: TopKTrainingSAE, initial_directions: Tensor, sample: Tensor) -> None:
    """Initialize features near real activations: training is faster and fewer features die."""
    noise = normalize(torch.randn_like(initial_directions), dim=1)
    sae.W_dec.copy_(normalize(normalize(initial_directions, dim=1) + noise, dim=1))
    sae.W_enc.copy_(sae.W_dec.T)
    reconstruction = sae(sample)
    sae.W_enc.mul_((reconstruction * sample).sum() / reconstruction.square().sum().clamp(min=1e-8))
