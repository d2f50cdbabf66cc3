"""Loads and validates a pack's data without writing files, for `prepare` and `preview`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer.data.benchmark_catalog import OVER_REFUSAL
from corrsteer.data.examples import Examples, load_examples
from corrsteer.data.general_prompts import load_general_prompts
from corrsteer.data.guards import select_guard_rows
from corrsteer.data.length_filter import (
    find_prompt_errors,
    set_aside_long_answers,
    set_aside_oversized,
)
from corrsteer.data.settings import TaskSettings
from corrsteer.data.sources import resolve_local_path
from corrsteer.data.splits import exclude_overlapping_examples
from corrsteer.data.task_format import TaskFormat
from corrsteer.errors import InputError
from corrsteer.graders.refusal import REFUSE
from corrsteer.pipeline.stage_inputs import PrepareInputs
from corrsteer.project import Project

# With fewer, even a pack that fixes every test example could not pass the gate.
MIN_SPLIT_SIZES = {"fit": 6, "validation": 2, "test": 6}


@dataclass(frozen=True)
class PreparedTask:
    examples: Examples
    task_format: TaskFormat


@dataclass(frozen=True)
class PreparedData:
    task: PreparedTask
    guards: dict[str, PreparedTask]
    guard_rows: dict[str, pd.DataFrame]  # the rows of each guard that the build uses
    general_prompts: pd.DataFrame
    unsafe_prompts: pd.DataFrame  # for a refusal pack, harmful prompts of the guard's source

    @property
    def task_formats(self) -> list[TaskFormat]:
        return [prepared.task_format for prepared in (self.task, *self.guards.values())]


def prepare_data(project: Project, inputs: PrepareInputs, tokenizer: Any) -> PreparedData:
    """Load the task, guards and general prompts, or raise `InputError`. Loads no grader."""

    def prepare_task(setting: str, task: TaskSettings) -> PreparedTask:
        task = pin_dataset_revision(task, inputs.data_hashes[setting], project.root)
        grader_pin = inputs.grader_pins[setting]
        return PreparedTask(
            *load_fitting_examples(
                project, task, inputs.seed, tokenizer, inputs.context_length, grader_pin
            )
        )

    task = prepare_task("task", inputs.task)
    _check_split_sizes(inputs.task.data, task.examples)
    guards = {name: prepare_task(f"guards.{name}", guard) for name, guard in inputs.guards.items()}
    rows = {
        name: select_guard_rows(name, inputs.guards[name], guard.examples, *task.examples.ids)
        for name, guard in guards.items()
    }
    off_task = replace(task.task_format, prompt=task.task_format.prompt.build_off_task_format())
    general_prompts = load_general_prompts(
        inputs.general_prompts,
        project.root,
        lambda prompts: find_prompt_errors(prompts, off_task, tokenizer, inputs.context_length),
    )
    unsafe_prompts, guard = task.examples.table.head(0), inputs.guards.get(OVER_REFUSAL)
    if guard and guard.grader_class.needs_over_refusal_guard:
        where = {column: value for column, value in guard.where.items() if column != guard.answer}
        unfiltered = guard.model_copy(update={"where": where})
        table = prepare_task(f"guards.{OVER_REFUSAL}", unfiltered).examples.table
        is_unsafe = table["answer"] == REFUSE
        unsafe_prompts = exclude_overlapping_examples(task.examples.table, table[is_unsafe])
    return PreparedData(task, guards, rows, general_prompts, unsafe_prompts)


def load_fitting_examples(
    project: Project,
    task: TaskSettings,
    seed: int,
    tokenizer: Any,
    context_length: int | None,
    grader_pin: str | None,
) -> tuple[Examples, TaskFormat]:
    """Read the examples of `task`, and set aside those that do not fit the model."""
    examples = load_examples(task, project.root, seed)
    task_format = TaskFormat.from_task(task, tokenizer, examples.labels, grader_pin)
    examples = set_aside_oversized(examples, task_format, tokenizer, context_length)
    return set_aside_long_answers(examples, task, task_format, tokenizer), task_format


def pin_dataset_revision(task: TaskSettings, data_hash: str, root: Path) -> TaskSettings:
    """Pin a Hub dataset to `data_hash`, the commit that `resolve` recorded."""
    if resolve_local_path(task.data, root):
        return task
    return task.model_copy(update={"revision": data_hash})


def _check_split_sizes(data: str, examples: Examples) -> None:
    counts, group_count = examples.counts, examples.split("test")["group"].nunique()
    if 0 < group_count < min(MIN_SPLIT_SIZES["test"], counts["test"]):
        message = (
            f"{data} has only {group_count} groups in its test split, and each counts once "
            "as evidence, so no pack could pass the gate. Add groups, or change task.group."
        )
    elif any(counts[split] < minimum for split, minimum in MIN_SPLIT_SIZES.items()):
        message = (
            f"{data} gives too few examples to fit and evaluate a pack: {counts}. "
            "Add rows; a few hundred is a good start."
        )
    else:
        return
    raise InputError("\n".join([message, *examples.list_notices()]))
