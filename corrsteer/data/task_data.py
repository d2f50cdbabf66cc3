"""The data that fitting, model selection and evaluation take, independent of where it is stored."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import pandas as pd

from corrsteer.data.task_format import TaskFormat
from corrsteer.graders.base import Grader
from corrsteer.graders.registry import load_grader


class LazyMapping[Value](Mapping[str, Value]):
    """Calls `load` at each lookup, so that a stage reads only the files that it uses."""

    def __init__(self, list_keys: Callable[[], Iterable[str]], load: Callable[[str], Value]):
        self._list_keys, self._load = list_keys, load

    def __getitem__(self, key: str) -> Value:
        return self._load(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._list_keys())

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Dataset(NamedTuple):
    """Examples, with the format that builds their prompts and the grader that scores replies."""

    examples: pd.DataFrame
    task_format: TaskFormat
    grader: Grader


class Guard(NamedTuple):
    examples: pd.DataFrame  # all splits
    task_format: TaskFormat


@dataclass(frozen=True)
class TaskData:
    project_root: Path  # where custom graders and local grader models are found
    task_format: TaskFormat
    splits: Mapping[str, pd.DataFrame]
    guards: Mapping[str, Guard] = field(default_factory=dict)
    general_prompts: Mapping[str, list[str]] = field(default_factory=dict)  # by part

    def get_dataset(self, split: str, guard_name: str | None = None) -> Dataset:
        """Return `split` of the task, or of the guard `guard_name`, and load its grader."""
        if guard_name is None:
            examples, task_format = self.splits[split], self.task_format
        else:
            examples = self.get_guard_split(guard_name, split)
            task_format = self.guards[guard_name].task_format
        return Dataset(examples, task_format, load_grader(task_format.grading, self.project_root))

    def get_guard_split(self, guard_name: str, split: str) -> pd.DataFrame:
        examples = self.guards[guard_name].examples
        return examples[examples["split"] == split]

    def encode_general_prompts(self, tokenizer: Any, part: str) -> list[list[int]]:
        return self.task_format.prompt.build_off_task_format().encode(
            tokenizer, self.general_prompts[part]
        )

    def without_chat_template(self, task_format: TaskFormat) -> Self:
        """Replace the task's format by `task_format`, and turn `chat` off for every guard."""
        guards = {
            name: Guard(examples, replace(old, prompt=replace(old.prompt, chat=False)))
            for name, (examples, old) in self.guards.items()
        }
        return replace(self, task_format=task_format, guards=guards)
