"""Pins the code or model that a grader runs, and authorizes custom graders."""

from corrsteer.config.schema import PackSettings
from corrsteer.data.settings import TaskSettings
from corrsteer.errors import InputError
from corrsteer.graders.base import Grader
from corrsteer.graders.custom import compute_function_hash
from corrsteer.graders.registry import GRADERS, load_grader
from corrsteer.models.identity import pin_model
from corrsteer.pack.manifest import Grading
from corrsteer.project import Project


def compute_grader_pin(project: Project, task: TaskSettings) -> str | None:
    """Return the hash of the grader's source or the revision of its model, if it has either."""
    if task.has_custom_grader:
        return compute_function_hash(task.grader, project.root)
    if (model := task.grader_class.get_model_name(task.grader_options)) is None:
        return None
    _, commit, fingerprint = pin_model(model, None, project)
    return commit or fingerprint


def load_authorized_grader(
    project: Project, settings: PackSettings | None, grading: Grading
) -> Grader:
    """Load a pack's grader. A custom function runs only if params.yaml names the same one."""
    if grading.grader not in GRADERS:
        if settings is None or settings.task.grader != grading.grader:
            raise InputError(
                f"This pack is graded by the function {grading.grader}. Run this in a project "
                "whose params.yaml names that grader for it."
            )
        if grading.pin != compute_grader_pin(project, settings.task):
            raise InputError(
                f"The grader {grading.grader} has changed since this pack was built. "
                "Run `corrsteer refit`."
            )
    return load_grader(grading, project.root)
