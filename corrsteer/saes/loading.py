"""Load SAEs through sae-lens, and reject those that are incompatible with the model."""

import hashlib
import json
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE
from safetensors import SafetensorError
from torch import Tensor

from corrsteer.errors import InputError
from corrsteer.models.identity import ModelIdentity
from corrsteer.models.sites import Site
from corrsteer.saes.pretrained import list_sae_series
from corrsteer.saes.schemas import find_sae_directories
from corrsteer.saes.settings import SaeSettings

# Features are decoded at a large activation, so subtracting the decoder bias loses no precision.
PROBE_ACTIVATION = 4096.0


@dataclass(frozen=True)
class SiteSae:
    sae: Any
    release: str = ""
    location: str = ""

    @property
    def feature_count(self) -> int:
        return int(self.sae.cfg.d_sae)

    @property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.sae.parameters())

    def copy_to(self, device: torch.device) -> SiteSae:
        if self.sae.device == device:
            return self
        return replace(self, sae=deepcopy(self.sae).to(device))

    def prepare_input(self, residuals: Tensor) -> Tensor:
        hidden_states = residuals.to(self.sae.device, self.sae.dtype)
        # TransformerLens can center the residual stream; transformers never does.
        options = self.sae.cfg.metadata.model_from_pretrained_kwargs or {}
        if options.get("center_writing_weights"):
            return hidden_states - hidden_states.mean(dim=-1, keepdim=True)
        return hidden_states

    def encode(self, residuals: Tensor) -> Tensor:
        """Map residuals [positions, hidden_size] to activations [positions, features]."""
        activations: Tensor = self.sae.encode(self.prepare_input(residuals))
        return activations

    def compute_directions(self, features: Sequence[int]) -> Tensor:
        """Return what a unit activation of each feature decodes to: [features, hidden_size]."""
        probes = torch.zeros(len(features) + 1, self.feature_count, device=self.sae.device)
        probes[range(len(features)), list(features)] = PROBE_ACTIVATION
        decoded: Tensor = self.sae.decode(probes)
        return ((decoded[:-1] - decoded[-1]) / PROBE_ACTIVATION).cpu()

    def compute_hash(self) -> str:
        """Return the SHA-256 of the weights and of the configuration that affects encoding."""
        config = self.sae.cfg.to_dict()
        options = config.pop("metadata").get("model_from_pretrained_kwargs")
        del config["device"]
        digest = hashlib.sha256(json.dumps([config, options], sort_keys=True, default=str).encode())
        for name, tensor in sorted(self.sae.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()


def load_sae(release: str, location: str, root: Path, device: torch.device) -> SiteSae:
    try:
        with warnings.catch_warnings():
            # The warning concerns TransformerLens preprocessing, which `prepare_input` applies.
            warnings.filterwarnings("ignore", message=r"\s*This SAE has non-empty")
            if release:
                sae = SAE.from_pretrained(release, location, device=str(device), dtype="float32")
            else:
                sae = SAE.load_from_disk(root / location, device=str(device), dtype="float32")
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"The SAE {release} {location} cannot be loaded: {error}") from error
    return SiteSae(sae.eval().requires_grad_(False), release, location)


def load_configured_saes(
    settings: SaeSettings, model: ModelIdentity, root: Path, device: torch.device
) -> Iterator[tuple[Site, SiteSae]]:
    """Yield each SAE of `saes.release` or `saes.folder` with the site at which it is used."""
    locations: dict[Site, str] = {}
    for release, location in _list_sae_locations(settings, root):
        sae = load_sae(release, location, root, device)
        training_site = _check_compatibility(sae, model)
        site = Site(training_site.layer, settings.point or training_site.point)
        if settings.layers and site.layer not in settings.layers:
            continue
        if site in locations:
            raise InputError(f"{locations[site]} and {location} are SAEs for {site}. Remove one.")
        locations[site] = location
        yield site, sae
    if missing := sorted(set(settings.layers or ()) - {site.layer for site in locations}):
        raise InputError(f"There is no SAE for layers {missing}. Correct saes.layers.")


def _list_sae_locations(settings: SaeSettings, root: Path) -> Iterator[tuple[str, str]]:
    if settings.release:
        for layer, sae_id in list_sae_series(settings.release, settings.sae_id)[1].items():
            if not settings.layers or layer in settings.layers:
                yield settings.release, sae_id
        return
    configured = Path(settings.folder or "").expanduser()
    for directory in find_sae_directories(root / configured):
        yield "", str(configured / directory.relative_to(root / configured))


def _check_compatibility(sae: SiteSae, model: ModelIdentity) -> Site:
    config, name = sae.sae.cfg, f"The SAE {sae.release} {sae.location}".replace("  ", " ")
    site = Site.parse(str(config.metadata.hook_name))
    if config.d_in != model.width or site.layer >= model.layers:
        raise InputError(
            f"{name} has d_in={config.d_in} at layer {site.layer}, but {model.id} has "
            f"{model.layers} layers of hidden size {model.width}. Use SAEs trained on this model, "
            "or remove the saes section to train them locally."
        )
    if config.normalize_activations != "none":
        raise InputError(
            f"{name} has normalize_activations={config.normalize_activations!r}, so its features "
            "have no fixed vectors. Use other SAEs, or remove the saes section to train them."
        )
    if "transcoder" in config.architecture() or config.architecture() == "temporal":
        raise InputError(f"{name} is a {config.architecture()}, not a per-token SAE.")
    return site
