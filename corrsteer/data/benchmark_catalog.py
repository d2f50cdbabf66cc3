"""Benchmarks: YAML files of task defaults, either bundled or custom."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corrsteer.errors import InputError
from corrsteer.graders.registry import get_grader_class
from corrsteer.prompts.formatting import is_chat
from corrsteer.prompts.template import list_literals, list_template_fields, nest_template
from corrsteer.utils.yaml_io import read_yaml

CATALOG_DIRECTORY = Path(__file__).with_name("benchmarks")
YAML_SUFFIXES = (".yaml", ".yml")
SECTIONS = ("pack", "hub", "folder")
OVER_REFUSAL = "over-refusal"
# A default guard inherits these prompt settings from the task.
SHARED_WITH_GUARDS = ("system", "chat", "thinking_tokens", "thought_tags")
# Settings that hold a path. In a custom benchmark, it is relative to the benchmark's directory.
PATH_SETTINGS = ("data", "json_schema", "grader_model")

Values = dict[str, Any]


def list_benchmark_names() -> list[str]:
    return sorted(path.stem for path in CATALOG_DIRECTORY.glob("*.yaml"))


def is_custom_benchmark(name: str) -> bool:
    return name.lower().endswith(YAML_SUFFIXES)


def load_benchmark(name: str, root: Path, extended_by: tuple[Path, ...] = ()) -> Values:
    """Return the settings of the benchmark `name`, merged over those of its base benchmark."""
    is_custom = is_custom_benchmark(name)
    if not is_custom and name.lower() not in list_benchmark_names():
        raise InputError(
            f'There is no benchmark "{name}". Use a YAML file of your own, or one of: '
            f"{', '.join(list_benchmark_names())}."
        )
    path = (
        root / Path(name).expanduser() if is_custom else CATALOG_DIRECTORY / f"{name.lower()}.yaml"
    )
    if path.resolve() in extended_by:
        raise InputError(f"{path} names itself as its benchmark.")
    values = read_yaml(path)
    if not isinstance(values, dict) or not all(
        isinstance(values.get(key, {}), dict) for key in SECTIONS
    ):
        raise InputError(f"{path} must hold a task's settings, as `task` does in params.yaml.")
    if is_custom:
        guards = values.get("pack", {}).get("guards") or {}
        for section in (values, values.get("folder", {}), *guards.values()):
            _rebase_paths(section, Path(name).parent, root)
    if base := values.pop("benchmark", None):
        base = str(Path(name).parent / base) if str(base).endswith(YAML_SUFFIXES) else str(base)
        return {**load_benchmark(base, root, (*extended_by, path.resolve())), **values}
    return dict(values)


def merge_settings(defaults: Mapping[str, Any], overrides: Mapping[str, Any]) -> Values:
    """Merge nested mappings recursively. A value in `overrides` takes precedence."""
    merged = {**defaults, **overrides}
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(defaults.get(key), dict):
            merged[key] = merge_settings(defaults[key], value)
    return merged


def get_directory_name(benchmark: str, root: Path) -> str | None:
    """Return the name of the benchmark's subdirectory in a directory of several benchmarks."""
    name: str | None = load_benchmark(benchmark, root).get("folder", {}).get("name")
    return name


def expand_pack(pack: Mapping[str, Any], root: Path) -> Values:
    """Return the settings `pack` with its benchmarks' defaults and its default guards added."""
    user_guards = pack.get("guards") or {}
    if not isinstance(pack.get("task"), dict) or not isinstance(user_guards, dict):
        return dict(pack)  # Schema validation reports the error.
    task, defaults = _expand_task(pack["task"], root)
    shared = {key: task[key] for key in SHARED_WITH_GUARDS if key in task}
    guards = {
        name: shared | _normalize_guard(guard) for name, guard in defaults.get("guards", {}).items()
    }
    if get_grader_class(str(task.get("grader"))).needs_over_refusal_guard:
        grader_model = {"grader_model": task["grader_model"]} if task.get("grader_model") else {}
        guards.setdefault(
            OVER_REFUSAL, shared | grader_model | {"benchmark": "xstest-safe", "anchor": True}
        )
    default_names = list(guards)
    for name, guard in user_guards.items():
        overrides = _normalize_guard(guard)
        if isinstance(overrides, dict) and name in guards:
            # A guard that defines a prompt replaces the default guard. Any other extends it.
            is_replacement = "benchmark" not in overrides and (
                "prompt" in overrides or "messages" in overrides
            )
            overrides = ({"anchor": True} if is_replacement else guards[name]) | overrides
        guards[name] = overrides
    expanded = {
        name: _expand_task(guard, root)[0] if isinstance(guard, dict) else guard
        for name, guard in guards.items()
    }
    merged = merge_settings(defaults, pack)
    if merged.get("trigger") == "template":
        expanded |= {name: _nest_guard(expanded[name], task) for name in default_names}
    return merged | {"task": task, "guards": expanded}


def _nest_guard(guard: Any, task: Values) -> Any:
    """Put a default guard's prompts in the task's template, or its trigger would skip them."""
    outer, inner = task.get("prompt"), isinstance(guard, dict) and guard.get("prompt")
    is_template = isinstance(outer, str) or (
        is_chat(outer) and all(isinstance(turn.get("content"), str) for turn in task["prompt"])
    )
    if not is_template or not isinstance(inner, str):
        return guard  # Schema validation reports any error.
    template = task["prompt"]
    if list_literals(inner) == list_literals(template):
        return guard
    shares_fields = set(list_template_fields(template)) <= set(list_template_fields(inner))
    is_same_layout = shares_fields and len(list_template_fields(template)) > 1
    prompt = template if is_same_layout else nest_template(template, inner)
    return guard | {"prompt": prompt, "opener": task.get("opener", "")}


def load_json_schema(task: Values, root: Path) -> Values:
    """Return `task`, with a `json_schema` that names a file replaced by the file's content."""
    if isinstance(schema := task.get("json_schema"), str | Path):
        return task | {"json_schema": read_yaml(root / Path(schema).expanduser())}  # JSON is YAML.
    return task


def _expand_task(task: Mapping[str, Any], root: Path) -> tuple[Values, Values]:
    """Return `task` with its benchmark's defaults, and the defaults for the rest of the pack."""
    values = load_benchmark(str(task["benchmark"]), root) if task.get("benchmark") else {}
    pack_defaults, hub_layout, directory_layout = (values.pop(key, {}) for key in SECTIONS)
    data = task.get("data", values.get("data", directory_layout.get("data")))
    is_local = data is not None and (root / Path(str(data)).expanduser()).exists()
    layout = {key: value for key, value in directory_layout.items() if key != "name"}
    values = {**values, **(layout if is_local else hub_layout), **task}
    return load_json_schema(values, root), pack_defaults


def _normalize_guard(guard: Any) -> Any:
    return {"benchmark": guard} if isinstance(guard, str) else guard


def _rebase_paths(section: object, directory: Path, root: Path) -> None:
    for setting in PATH_SETTINGS:
        if isinstance(section, dict) and isinstance(path_setting := section.get(setting), str):
            is_relative_to_benchmark = (root / directory.expanduser() / path_setting).exists()
            section[setting] = (
                str(directory / path_setting) if is_relative_to_benchmark else path_setting
            )
