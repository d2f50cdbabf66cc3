"""Summarises a pack's data with the build's own checks, without loading model weights."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from corrsteer.data.examples import Examples
from corrsteer.data.row_errors import list_set_aside_rows
from corrsteer.graders.base import Grader, list_answers
from corrsteer.graders.registry import load_grader
from corrsteer.pipeline.prepared_data import PreparedData, prepare_data
from corrsteer.pipeline.stage_inputs import PrepareInputs, SaesInputs
from corrsteer.pipeline.stages.resolve import resolve_inputs
from corrsteer.project import Project
from corrsteer.saes.memory import GIB, estimate_memory_bytes
from corrsteer.scaffold.light_tokenizer import open_tokenizer

SAMPLE_SIZE = 3


@dataclass(frozen=True)
class Preview:
    data: PreparedData
    labels: dict[str, int]  # the row count of each label
    sample_examples: list[dict[str, Any]]
    guards: dict[str, int]  # the test row count of each guard
    memory_gib: dict[str, float]  # by dtype

    @classmethod
    def from_project(cls, project: Project, name: str) -> Self:
        """Preview the pack `name`. Raises the errors of the stages `resolve` and `prepare`."""
        stage_inputs = resolve_inputs(project, name)
        inputs, sae_inputs = stage_inputs["prepare"], stage_inputs["saes"]
        assert isinstance(inputs, PrepareInputs) and isinstance(sae_inputs, SaesInputs)
        with open_tokenizer(inputs.identity, project.root) as tokenizer:
            data = prepare_data(project, inputs, tokenizer)
        for task_format in data.task_formats:
            if task_format.grader_class.get_model_name(task_format.grading.options) is None:
                load_grader(task_format.grading, project.root)  # The others would load weights.

        examples, prompt_format = data.task.examples, data.task.task_format.prompt
        shown = [
            {
                "id": row["id"],
                "prompt": prompt_format.render_plain_text(row["message"]),
                "answer": row["answer"],
                "answers": list_answers(row["answer"], row["alternatives"]),
            }
            for row in examples.split("fit").head(SAMPLE_SIZE).to_dict("records")
        ]
        guards = {
            key: int((rows["split"] == "test").sum()) for key, rows in data.guard_rows.items()
        }
        sae_arguments = (inputs.identity, sae_inputs.parameters, sae_inputs.saes)
        memory = {
            dtype: round(estimate_memory_bytes(*sae_arguments, item_size) / GIB, 1)
            for dtype, item_size in (("bfloat16", 2), ("float32", 4))
        }
        return cls(data, _count_labels(examples, inputs.task.grader_class), shown, guards, memory)

    def list_set_aside_rows(self) -> list[dict[str, Any]]:
        """Return the set-aside rows of the task, and then those of each guard."""
        return [
            row | {"guard": guard}
            for guard, prepared in [(None, self.data.task), *self.data.guards.items()]
            for row in list_set_aside_rows(prepared.examples.set_aside_rows)
        ]


def _count_labels(examples: Examples, grader: type[Grader]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for answer, row_count in Counter(examples.table["answer"].tolist()).items():
        counts.update(dict.fromkeys(grader.parse_labels(answer, examples.labels), row_count))
    return {label: counts[label] for label in examples.labels}
