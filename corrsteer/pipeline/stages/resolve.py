"""Writes what each stage depends on: its settings with defaults, and hashes of code and inputs."""

import shutil

from corrsteer.config.grader_pinning import compute_grader_pin
from corrsteer.config.loading import load_pack_settings
from corrsteer.config.schema import PackSettings
from corrsteer.data.general_prompts import BUNDLED_PROMPTS
from corrsteer.data.sources import compute_source_hash
from corrsteer.errors import InputError
from corrsteer.methods.base import list_methods, list_trained_methods
from corrsteer.models.identity import find_model
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import STAGE_INPUTS, StageInputs
from corrsteer.project import Project
from corrsteer.saes.schemas import find_sae_directories
from corrsteer.utils.io import hash_file, hash_value, write_json
from corrsteer.utils.source_hash import compute_code_hash

UNHASHED_MODULES = (
    # These only declare or read settings, whose values are in each stage's inputs.
    "corrsteer.config.loading",
    "corrsteer.config.schema",
    "corrsteer.pipeline.stage_inputs",
    "corrsteer.executors.settings",
    # These decide where work runs, not what it computes.
    "corrsteer.executors.ray_cluster",
    "corrsteer.executors.ray_pool",
    "corrsteer.executors.ray_worker",
)


def run_stage(build: BuildArtifacts) -> None:
    project, name = build.project, build.name
    load_pack_settings(project, name)  # Raises for an unknown name before any file is deleted.
    directory = build / "inputs"
    shutil.rmtree(directory, ignore_errors=True)
    for stage, inputs in resolve_inputs(project, name).items():
        write_json(directory / f"{stage}.json", inputs.model_dump(mode="json"))


def resolve_inputs(project: Project, name: str) -> dict[str, StageInputs]:
    """Return the validated inputs of each stage of the pack `name`. Imports no torch."""
    pack = load_pack_settings(project, name)
    data_hashes = _hash_data(project, name, pack)
    pins = {setting: compute_grader_pin(project, task) for setting, task in pack.tasks.items()}
    model = find_model(pack.model.id, pack.model.revision, project)
    layer_count = model.identity.layers
    if invalid := [layer for layer in pack.saes.layers or () if layer >= layer_count]:
        raise InputError(
            f"packs.{name}.saes.layers names {invalid}, and the model's layers are "
            f"0 to {layer_count - 1}."
        )
    methods, trained_methods = list_methods(pack.variants), list_trained_methods(pack.variants)
    values = dict(pack) | {
        "identity": model.identity,
        "context_length": model.context_length,
        "parameters": model.parameters,
        "snapshot": pack.saes.snapshot,
        "trained_variants": [method.name for method in trained_methods],
        "scaled_variants": [method.name for method in methods if method.searches_scale],
        "method_settings": {
            method.name: getattr(pack, method.settings_key).model_dump(mode="json")
            for method in trained_methods
            if method.settings_key
        },
        "data_hashes": data_hashes,
        "grader_pins": pins,
        "anchored_guards": _hash_anchored_guards(pack, data_hashes, pins),
        "sae_hashes": _hash_saes(project, pack),
        "settings": pack.model_dump(mode="json", exclude={"gate", "schedule", "ray"}),
    }
    stage_inputs = {}
    for stage, cls in STAGE_INPUTS.items():
        values["code_hash"] = hash_stage_code(stage, pack.variants)
        stage_inputs[stage] = cls(**{key: values[key] for key in cls.model_fields})
    return stage_inputs


def hash_stage_code(stage: str, variants: list[str]) -> str:
    """Hash the stage's module, and the fitting methods that it calls through the registry."""
    modules = [f"corrsteer.pipeline.stages.{stage}"]
    if stage == "tune":
        modules += [type(method).__module__ for method in list_trained_methods(variants)]
    elif stage == "calibrate":
        modules += [method.build_candidates.__module__ for method in list_methods(variants)]
    return compute_code_hash(modules, UNHASHED_MODULES)


def _hash_data(project: Project, name: str, pack: PackSettings) -> dict[str, str]:
    custom_path = pack.general_prompts.data
    path = project.resolve_path(custom_path) if custom_path else BUNDLED_PROMPTS
    if not path.is_file():
        raise InputError(f"{path} is not a file. Correct packs.{name}.general_prompts.data.")
    hashes = {"general_prompts": hash_file(path)}
    for setting, task in pack.tasks.items():
        try:
            hashes[setting] = compute_source_hash(task, project.root)
        except InputError as error:
            raise InputError(f"packs.{name}.{setting}.data: {error}") from error
    return hashes


def _hash_anchored_guards(
    pack: PackSettings, hashes: dict[str, str], pins: dict[str, str | None]
) -> dict[str, str]:
    """Hash what determines each anchored guard's rows. Other guards affect only `evaluate`."""
    code_hash = hash_stage_code("prepare", pack.variants)
    shared = [pack.seed, pack.task.model_dump(), hashes["task"], code_hash]
    return {
        name: hash_value([shared, guard.model_dump(), hashes[setting], pins[setting]])
        for name, guard in pack.guards.items()
        if guard.anchor
        for setting in [f"guards.{name}"]
    }


def _hash_saes(project: Project, pack: PackSettings) -> dict[str, str]:
    if not pack.saes.folder:
        return {}
    root = project.resolve_path(pack.saes.folder)
    if not (directories := find_sae_directories(root)):
        raise InputError(
            f"{root} holds no SAE. Each needs a directory with cfg.json and "
            "sae_weights.safetensors, as sae-lens saves them."
        )
    files = [path for entry in directories for path in sorted(entry.iterdir()) if path.is_file()]
    return {str(path.relative_to(root)): project.hash_large_file(path) for path in files}
