"""One pack's directory under data/build: the files that the stages exchange."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from corrsteer.data.examples import EXAMPLES
from corrsteer.data.general_prompts import GENERAL_PROMPTS, PART_BY_QUARTILE, filter_prompts
from corrsteer.data.splits import SPLITS
from corrsteer.data.task_data import Guard, LazyMapping, TaskData
from corrsteer.data.task_format import TaskFormat
from corrsteer.project import Project
from corrsteer.utils.io import read_json, write_atomically, write_json
from corrsteer.utils.parquet import read_table


@dataclass(frozen=True)
class BuildArtifacts:
    project: Project
    name: str

    def __truediv__(self, path: str) -> Path:
        return self.project.get_build_directory(self.name) / path

    def read_examples(self, split: str) -> pd.DataFrame:
        return read_table(self / f"examples/{split}.parquet", EXAMPLES)

    def read_task_format(self) -> TaskFormat:
        return TaskFormat.from_dict(read_json(self / "examples/format.json"))

    @property
    def task_data(self) -> TaskData:
        """The outputs of `prepare`. Each table is read when it is looked up."""
        return TaskData(
            self.project.root,
            self.read_task_format(),
            LazyMapping(lambda: SPLITS, self.read_examples),
            LazyMapping(lambda: read_json(self / "guards/names.json"), self._read_guard),
            LazyMapping(lambda: dict.fromkeys(PART_BY_QUARTILE), self._read_general_prompts),
        )

    def _read_guard(self, name: str) -> Guard:
        return Guard(
            read_table(self / f"guards/{name}/examples.parquet", EXAMPLES),
            TaskFormat.from_dict(read_json(self / f"guards/{name}/format.json")),
        )

    def read_unsafe_prompts(self) -> pd.DataFrame:
        return read_table(self / "guards/unsafe_prompts.parquet", EXAMPLES)

    def _read_general_prompts(self, part: str) -> list[str]:
        return filter_prompts(read_table(self / "examples/general.parquet", GENERAL_PROMPTS), part)

    def read_version_reference(self) -> str:
        """Return the reference of the version that `register` last recorded."""
        return f"models:/{self.name}/{read_json(self / 'version.json')['version']}"

    def write_metrics(self, stage: str, metrics: dict[str, Any]) -> None:
        write_json(self / f"metrics/{stage}.json", metrics)

    def write_plot(self, name: str, points: pd.DataFrame) -> None:
        with write_atomically(self / f"plots/{name}.json") as temporary_path:
            points.to_json(temporary_path, orient="records", indent=1)
