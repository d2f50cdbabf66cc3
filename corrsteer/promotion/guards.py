"""Loads guards, as params.yaml currently defines them, to evaluate a registered pack."""

from collections.abc import Iterable

from corrsteer.config.definitions import Definitions
from corrsteer.config.grader_pinning import compute_grader_pin
from corrsteer.config.schema import PackSettings
from corrsteer.data.guards import select_guard_rows
from corrsteer.data.sources import compute_source_hash
from corrsteer.data.task_data import Dataset
from corrsteer.engine.engine import Engine
from corrsteer.evaluation.results import Evidence
from corrsteer.graders.registry import load_grader
from corrsteer.pipeline.prepared_data import load_fitting_examples, pin_dataset_revision
from corrsteer.project import Project
from corrsteer.utils.console import print_status
from corrsteer.utils.io import read_json


def load_guard_datasets(
    project: Project,
    settings: PackSettings,
    names: Iterable[str],
    engine: Engine,
    evidence: Evidence,
    data_hashes: dict[str, str],
) -> dict[str, Dataset]:
    """Return the test rows of each guard in `names`.

    `evidence` identifies the rows that the pack was fitted on. A Hub guard is read at
    its commit in `data_hashes`, or else at the commit that its `revision` names now.
    """
    datasets = {}
    for name in names:
        guard = settings.guards[name]
        data_hash = data_hashes.get(name) or compute_source_hash(guard, project.root)
        examples, task_format = load_fitting_examples(
            project,
            pin_dataset_revision(guard, data_hash, project.root),
            settings.seed,
            engine.tokenizer,
            engine.context_length,
            compute_grader_pin(project, guard),
        )
        for line in examples.list_notices():
            print_status(f"{guard.data}: {line}")
        rows = select_guard_rows(
            name, guard, examples, evidence.seen["id"], evidence.examples["id"]
        )
        grader = load_grader(task_format.grading, project.root)
        datasets[name] = Dataset(rows[rows["split"] == "test"], task_format, grader)
    return datasets


def find_guard_data_hashes(
    project: Project, settings: PackSettings, pack_name: str, measured: Definitions | None = None
) -> dict[str, str]:
    """Return the recorded data hash of each guard whose definition has not changed since.

    `measured`, the definitions of a version's evidence, takes precedence over the latest build.
    """
    path = project.get_build_directory(pack_name) / "inputs/prepare.json"
    built = Definitions.from_prepare_inputs(read_json(path)) if path.is_file() else None
    current = Definitions.from_settings(project, settings)
    return {
        name: str(recorded.guards[name]["data"])
        for recorded in filter(None, [built, measured])
        for name in current.guards.keys() - current.find_changed_guards(recorded.guards)
    }
