"""Runs a study's experiments on a built pack."""

import time
from collections.abc import Callable, Iterator, Sequence

from corrsteer.engine.loading import load_engine
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import CalibrateInputs
from corrsteer.registry.studies import ExperimentRecord
from corrsteer.saes.cache import SaeCache
from corrsteer.study.ablations import (
    run_layer_ablation,
    run_negative_ablation,
    run_pooling_ablation,
    run_scale_sweep,
    run_semantic_ablation,
)
from corrsteer.study.baselines import run_baselines
from corrsteer.study.context import ExperimentResult, StudyContext
from corrsteer.study.controls import run_controls
from corrsteer.study.finetuning import run_finetuning
from corrsteer.study.settings import ExperimentName, StudySettings
from corrsteer.study.stability import run_growth, run_seeds
from corrsteer.study.transfer import find_base_model, run_base_model, run_transfer
from corrsteer.utils.console import print_status

# The function and the title of each experiment, by the value of its `ExperimentName`.
EXPERIMENTS: dict[str, tuple[Callable[[StudyContext], ExperimentResult], str]] = {
    "baselines": (run_baselines, "Selectors, from generation-time and context activations"),
    "controls": (run_controls, "Random directions, and an embedding classifier"),
    "pooling": (run_pooling_ablation, "Pooling over the reply, or over all tokens with the prompt"),
    "negative": (run_negative_ablation, "Subtracting the features that go with failure"),
    "semantic": (run_semantic_ablation, "Without the features that promote punctuation and markup"),
    "layers": (run_layer_ablation, "Each layer's best feature alone, at scale 1"),
    "sweep": (run_scale_sweep, "The scale, against the guards"),
    "transfer": (run_transfer, "Fitted on one task, tested on another"),
    "base": (run_base_model, "Steering a base model"),
    "growth": (run_growth, "The score as the fit set grows"),
    "seeds": (run_seeds, "Other seeds, with the same SAEs"),
    "finetuning": (run_finetuning, "Against LoRA, and on top of it"),
}


def run_study(
    build: BuildArtifacts, names: Sequence[ExperimentName], settings: StudySettings
) -> Iterator[tuple[str, ExperimentRecord]]:
    """Yield the name and the record of each experiment as soon as it finishes."""
    inputs, root = CalibrateInputs.read(build / "inputs/calibrate.json"), build.project.root
    engine = load_engine(inputs.identity, root, inputs.model, inputs.positions)
    saes = SaeCache.from_directory(build / "saes", root, engine.device)
    context = StudyContext(build, build.task_data, engine, saes, settings)
    find_base_model(context)  # Validate --base-model before any experiment runs.
    for name in names:
        run_experiment, title = EXPERIMENTS[name]
        print_status(f"{build.name}: studying {name}.")
        start = time.perf_counter()
        result = run_experiment(context)
        seconds = time.perf_counter() - start
        record = ExperimentRecord(
            title=title, rows=result.rows, notes=result.notes, seconds=seconds
        )
        yield str(name), record
