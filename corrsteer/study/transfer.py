"""Evaluates the pack on other tasks and on other weights."""

from dataclasses import replace
from operator import attrgetter

from corrsteer.config.loading import list_pack_names
from corrsteer.data.task_data import TaskData
from corrsteer.data.task_format import TaskFormat
from corrsteer.engine.engine import Engine
from corrsteer.engine.loading import load_engine
from corrsteer.errors import InputError
from corrsteer.models.identity import ModelIdentity, find_model
from corrsteer.pack.manifest import MANIFEST_FILE
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import CalibrateInputs, PrepareInputs
from corrsteer.study.candidates import (
    add_pruned_candidates,
    build_candidates_from_statistics,
    load_pack_statistics,
    select_best_candidates,
)
from corrsteer.study.context import ExperimentResult, StudyContext


def run_transfer(context: StudyContext) -> ExperimentResult:
    project, manifest, result = context.build.project, context.pack.manifest, ExperimentResult()
    if not (names := [name for name in list_pack_names(project) if name != context.build.name]):
        result.notes.append("The project has no other pack.")
    for name in names:
        build = BuildArtifacts(project, name)
        if not (build / f"pack/{MANIFEST_FILE}").is_file():
            result.notes.append(f"{name} is not built yet.")
            continue
        other = replace(context, build=build, data=build.task_data)
        is_same_model = manifest.model.fingerprint == other.pack.manifest.model.fingerprint
        if is_same_model and manifest.positions == other.pack.manifest.positions:
            result += _evaluate_transfer(context, other) + _evaluate_transfer(other, context)
        else:
            result.notes.append(f"{name} is for another model, or steers other positions.")
    return result


def run_base_model(context: StudyContext) -> ExperimentResult:
    if (identity := find_base_model(context)) is None:
        return ExperimentResult(notes=["No base model was named. Give one with --base-model."])
    inputs, build = context.read_stage_inputs(CalibrateInputs), context.build
    engine = load_engine(identity, build.project.root, inputs.model, inputs.positions)
    task, grading = context.read_stage_inputs(PrepareInputs).task, context.data.task_format.grading
    plain_task = task.model_copy(update={"chat": False})
    task_format = TaskFormat.from_task(plain_task, engine.tokenizer, grading.labels, grading.pin)
    data = context.data.without_chat_template(task_format)
    result = evaluate_on_other_model(context, engine, data)
    return ExperimentResult(notes=[f"{identity.id}, with no chat template."]) + result


def find_base_model(context: StudyContext) -> ModelIdentity | None:
    if (name := context.settings.base_model) is None:
        return None
    base = find_model(name, None, context.build.project).identity
    tuned, get_shape = context.pack.manifest.model, attrgetter("architecture", "layers", "width")
    if get_shape(base) != get_shape(tuned):
        raise InputError(
            f"--base-model {name} differs from {tuned.id} in architecture, layer count or hidden "
            "size, so the pack's SAEs do not apply. Name the base model of the latter."
        )
    return base


def evaluate_on_other_model(
    context: StudyContext, engine: Engine, data: TaskData, prefix: str = ""
) -> ExperimentResult:
    """Evaluate the pack's features, and newly selected ones, on the weights of `engine`."""
    other = replace(context, data=data, engine=engine, is_own_model=False)
    methods = {f"{prefix}the pack": {context.pack.manifest.variant: context.pack_candidate}}
    reselected = build_candidates_from_statistics(other, load_pack_statistics(other))
    methods |= add_pruned_candidates(other, {f"{prefix}features selected anew": reselected})
    return other.evaluate_candidates(select_best_candidates(other, methods))


def _evaluate_transfer(source: StudyContext, target: StudyContext) -> ExperimentResult:
    unseen = source.exclude_seen_examples(target.data.splits["test"])
    name = f"{source.build.name} on {target.build.name}"
    if unseen.empty:
        return ExperimentResult(notes=[f"{name}: it has seen every test example."])
    variants = [v for v in source.finalists if v in ("A", source.pack.manifest.variant)]
    # Without the trigger, which would not fire on another task's prompts.
    return target.with_splits(test=unseen).evaluate_candidates(
        {f"{name}, {v}": replace(source.finalists[v], trigger=None) for v in variants}
    )
