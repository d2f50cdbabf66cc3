"""Estimate the memory that a pack needs, before any weights load."""

from corrsteer.errors import InputError
from corrsteer.models.identity import ModelIdentity
from corrsteer.saes.schemas import SNAPSHOT_COMPLETION_TOKENS
from corrsteer.saes.settings import SaeSettings

GIB = 2**30
FLOAT32_BYTES = 4
# The libraries, and one batch's KV cache and logits.
WORKING_BYTES = 3 * GIB
# The typical d_sae / d_in of published SAEs, whose size is unknown until they are downloaded.
PUBLISHED_EXPANSION = 8


def estimate_memory_bytes(
    model: ModelIdentity, parameter_count: int, saes: SaeSettings, weight_bytes: int
) -> int:
    """Sum the model, the snapshot's residuals and one SAE. Other SAEs use any memory left."""
    site_count = len(saes.layers or range(model.layers))
    prompt_count = saes.snapshot.fit_prompts + saes.snapshot.general_prompts
    residual_count = prompt_count * SNAPSHOT_COMPLETION_TOKENS * site_count * model.width
    expansion = saes.training.expansion if saes.is_trained_locally else PUBLISHED_EXPANSION
    d_sae = model.width * expansion
    sae_bytes = 2 * model.width * d_sae * FLOAT32_BYTES
    # Gradients, Adam's two moments, and a batch's activations with their gradients.
    training_bytes = 3 * sae_bytes + 6 * saes.training.batch_size * d_sae * FLOAT32_BYTES
    resident_bytes = (parameter_count + residual_count) * weight_bytes + sae_bytes
    return WORKING_BYTES + resident_bytes + (training_bytes if saes.is_trained_locally else 0)


def check_training_memory(required_bytes: int, available_bytes: int, device: str) -> None:
    if required_bytes > available_bytes:
        raise InputError(
            f"Training SAEs for this model needs about {required_bytes / GIB:.1f} GiB, and the "
            f"{device} has {available_bytes / GIB:.1f} GiB. List fewer saes.layers, lower "
            "saes.training.expansion, or use a published saes.release."
        )
