"""Loads or trains one SAE for each site, and checks that they fit the model."""

from collections.abc import Iterator

import pandas as pd
import torch

from corrsteer.engine.loading import load_engine
from corrsteer.models.devices import get_total_memory_bytes, resolve_device, resolve_dtype
from corrsteer.models.sites import Site
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import SaesInputs
from corrsteer.saes.activations import Residuals, gather_residuals
from corrsteer.saes.cache import SaeCache
from corrsteer.saes.loading import SiteSae, load_configured_saes, load_sae
from corrsteer.saes.memory import check_training_memory, estimate_memory_bytes
from corrsteer.saes.metrics import SaeMetrics, check_sae_metrics, compute_sae_metrics
from corrsteer.saes.pretrained import get_neuronpedia_id
from corrsteer.saes.schemas import SAES, SNAPSHOT
from corrsteer.saes.training import train_sae
from corrsteer.utils.console import create_progress_bar
from corrsteer.utils.parquet import read_table, write_table


def run_stage(build: BuildArtifacts) -> None:
    inputs = SaesInputs.read_from(build / "inputs")
    settings, root, device = inputs.saes, build.project.root, resolve_device(inputs.model.device)
    if settings.is_trained_locally:
        weight_bytes = resolve_dtype(device, inputs.model.dtype).itemsize
        required = estimate_memory_bytes(inputs.identity, inputs.parameters, settings, weight_bytes)
        check_training_memory(required, get_total_memory_bytes(device), device.type)
        layers = sorted(set(settings.layers or range(inputs.identity.layers)))
        sites = [Site(layer, settings.point or "resid_post") for layer in layers]
        residuals = _collect_residuals(build, inputs, sites)
        saes = _train_saes(build, inputs, residuals, device)
    else:
        # The SAEs stay on the CPU while the model occupies the device.
        cache = SaeCache(root, torch.device("cpu"))
        for site, sae in load_configured_saes(settings, inputs.identity, root, torch.device("cpu")):
            cache.put(site, sae)
        residuals = _collect_residuals(build, inputs, list(cache))
        saes = ((site, sae.copy_to(device)) for site, sae in cache.items())

    metrics, rows = {}, []
    for site, sae in saes:
        metrics[site] = compute_sae_metrics(sae, residuals.hidden_states[site], residuals.held_out)
        rows.append(_build_record(site, sae, metrics[site]))
    if settings.min_variance_explained is not None:
        check_sae_metrics(metrics, settings.min_variance_explained, settings.is_trained_locally)
    records = pd.DataFrame(rows)
    write_table(build / "saes/saes.parquet", records, SAES)
    metric_table = records[["variance_explained", "dead_share", "active_count"]]
    build.write_metrics("saes", metric_table.mean().to_dict())  # type: ignore[arg-type]
    build.write_plot("saes", metric_table.assign(layer=records["layer"]))


def _collect_residuals(build: BuildArtifacts, inputs: SaesInputs, sites: list[Site]) -> Residuals:
    engine = load_engine(inputs.identity, build.project.root, inputs.model)
    snapshot = read_table(build / "snapshot/prompts.parquet", SNAPSHOT)
    task_format = build.read_task_format()
    return gather_residuals(engine, snapshot, task_format.prompt, task_format.max_new_tokens, sites)


def _train_saes(
    build: BuildArtifacts, inputs: SaesInputs, residuals: Residuals, device: torch.device
) -> Iterator[tuple[Site, SiteSae]]:
    root, mask = build.project.root, ~residuals.held_out
    on_task, training = residuals.on_task[mask], inputs.saes.training
    with create_progress_bar("Training SAEs", len(residuals.hidden_states)) as bar:
        for site, states in residuals.hidden_states.items():
            directory = build / f"saes/{site}"
            train_sae(states[mask].to(device), on_task, site, training, inputs.seed, directory)
            yield site, load_sae("", str(directory.relative_to(root)), root, device)
            bar.update()


def _build_record(site: Site, sae: SiteSae, metrics: SaeMetrics) -> dict[str, object]:
    neuronpedia_id = (
        get_neuronpedia_id(sae.release, sae.location)
        if sae.release
        else sae.sae.cfg.metadata.neuronpedia_id
    )
    return {
        "site": str(site),
        "layer": site.layer,
        "release": sae.release,
        "location": sae.location,
        "hash": sae.compute_hash(),
        "neuronpedia": neuronpedia_id or "",
        "features": sae.feature_count,
        "variance_explained": metrics.variance_explained,
        "dead_share": metrics.dead_share,
        "active_count": metrics.active_count,
    }
