"""Hashes the settings, data and grader of a task and its guards, to detect changes."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from corrsteer.config.grader_pinning import compute_grader_pin
from corrsteer.config.schema import PackSettings
from corrsteer.data.settings import GuardSettings, TaskSettings
from corrsteer.data.sources import compute_source_hash
from corrsteer.graders.registry import GRADER_SETTINGS
from corrsteer.project import Project
from corrsteer.utils.io import hash_value

# The hashes of "settings", "data" and "grader", where available.
type Definition = dict[str, str | None]

# The task settings that determine the prompt, and how a completion is scored.
PROMPT_AND_GRADER_SETTINGS = {
    *("prompt", "messages", "options", "opener", "system", "chat"),
    *("max_new_tokens", "stop", "thinking_tokens", "thought_tags"),
    *("grader", *GRADER_SETTINGS),
}


class Definitions(NamedTuple):
    task: Definition  # without its data, which changes at every refit
    guards: dict[str, Definition]

    @classmethod
    def from_settings(cls, project: Project, settings: PackSettings) -> Self:
        """Describe the current settings without a network request: only local files are hashed."""

        def build_definition(task: TaskSettings, keys: set[str] | None) -> Definition:
            values = task.model_dump(mode="json")
            definition: Definition = {"settings": _hash_settings(values, keys)}
            if task.has_custom_grader:
                definition["grader"] = compute_grader_pin(project, task)
            if keys is None and project.resolve_path(task.data).exists():
                definition["data"] = compute_source_hash(task, project.root)
            return definition

        guards = {name: build_definition(guard, None) for name, guard in settings.guards.items()}
        return cls(build_definition(settings.task, PROMPT_AND_GRADER_SETTINGS), guards)

    @classmethod
    def from_prepare_inputs(cls, content: Mapping[str, Any]) -> Self:
        """Describe a build, from the `content` of its inputs/prepare.json."""
        pins = content.get("grader_pins", {})  # Format 1 has none.
        task_hash = _hash_settings(content["task"], PROMPT_AND_GRADER_SETTINGS)
        guards = {
            name: {
                "settings": _hash_settings(values, None),
                "data": content["data_hashes"][f"guards.{name}"],
                "grader": pins.get(f"guards.{name}"),
            }
            for name, values in content["guards"].items()
        }
        return cls({"settings": task_hash, "grader": pins.get("task")}, guards)

    def find_changed_guards(self, earlier: Mapping[str, Definition]) -> list[str]:
        """Return the names of the guards that are new, or differ from the `earlier` ones."""
        return [
            name
            for name, definition in self.guards.items()
            if not definition.items() <= earlier.get(name, {}).items()
        ]


def _hash_settings(values: Mapping[str, Any], keys: set[str] | None) -> str:
    """Hash the non-default `values`, so that a setting added by a later release changes no hash."""
    defaults = GuardSettings.model_construct(data="").model_dump(mode="json")
    return hash_value(
        {
            key: value
            for key, value in values.items()
            if value != defaults.get(key) and (keys is None or key in keys)
        }
    )
