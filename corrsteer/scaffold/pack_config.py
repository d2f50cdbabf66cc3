"""Converts the options of `init` into the pack settings of params.yaml."""

import re
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from corrsteer.config.loading import parse_pack
from corrsteer.data.benchmark_catalog import (
    OVER_REFUSAL,
    Values,
    get_directory_name,
    is_custom_benchmark,
    load_benchmark,
    merge_settings,
)
from corrsteer.data.compression import is_compressed
from corrsteer.data.examples import load_examples
from corrsteer.data.settings import SourceSettings
from corrsteer.data.sources import resolve_local_path
from corrsteer.errors import InputError
from corrsteer.gate.settings import GateSettings
from corrsteer.graders.registry import get_grader_class
from corrsteer.models.context_length import get_context_length
from corrsteer.project import NAME_PATTERN, check_name
from corrsteer.prompts.template import has_own_wording
from corrsteer.scaffold.task_inference import Notify, compute_sample_fraction, infer_task
from corrsteer.utils.io import read_json
from corrsteer.utils.yaml_io import read_yaml

DEMO_PACK = "routing"
PAPER = Path(__file__).with_name("paper.yaml")
# With fewer rows, a guard's confidence interval is too wide to pass the gate.
MIN_GUARD_ROWS = 250


@dataclass(frozen=True)
class InitOptions:
    data: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    grader: str | None = None
    pattern: str | None = None
    sheet: str | None = None
    benchmark: str | None = None
    paper: str | None = None
    model: str | None = None
    saes: str | None = None
    name: str | None = None
    limit: int | None = None
    variants: str | None = None
    prompt: str | None = None

    def __post_init__(self) -> None:
        has_prompt = bool(self.prompt_column) or self.prompt is not None
        has_task_options = has_prompt or self.answer_column or self.grader or self.pattern
        if ("pattern" in get_grader_class(self.grader or "").settings) != bool(self.pattern):
            raise InputError("--grader regex and --pattern go together.")
        if self.benchmark or self.paper:
            if has_task_options:
                raise InputError(
                    "A benchmark has its own columns, prompt and grader. Set them in params.yaml."
                )
            if self.name and not self.benchmark:
                raise InputError("--paper makes eight packs, so it takes --benchmark with --name.")
        elif (has_task_options or self.data or self.sheet) and not (self.data and has_prompt):
            raise InputError(
                "--data, --prompt-column and --answer-column go together. Give all three; "
                "--prompt can replace --prompt-column."
            )

    @property
    def is_demo(self) -> bool:
        return not (self.data or self.benchmark or self.paper)


def build_pack_configs(
    options: InitOptions, demo: Values, data_root: Path, root: Path, notify: Notify
) -> dict[str, Values]:
    """Return each pack's settings, based on `demo`. `data_root` is where its data is read from."""
    paper = _load_paper_protocol(options)
    benchmarks = [options.benchmark] if options.benchmark else paper.get("packs", [None])
    packs = {}
    for benchmark in benchmarks:
        name = check_name(options.name or _derive_pack_name(benchmark or options.data))
        pack = packs[name] = deepcopy(demo)
        pack["trigger"] = "none"  # Valid for any task, until `_choose_trigger` has run.
        if benchmark:
            pack["task"] = _build_benchmark_task(benchmark, options, paper, root)
            del pack["schedule"]  # A benchmark gets no new rows.
            # Write the benchmark's defaults explicitly: the demo's values would override them.
            defaults = load_benchmark(pack["task"]["benchmark"], root).get("pack", {})
            defaults.pop("guards", None)
            pack.update(merge_settings(pack, defaults))
        elif options.data:
            pack["task"] = _build_custom_task(options, root, notify)
            # Raises the errors that a refit would raise.
            examples = load_examples(parse_pack(name, pack, root).task, root, seed=0)
            for line in examples.list_notices():
                notify(line)
        pack.update(deepcopy(paper.get("pack", {})))
        _add_default_guards(name, pack, options, paper, root)
        if options.limit:
            _apply_row_limit(name, pack, options.limit, data_root)
        _apply_model_options(options, pack, root)
        if not benchmark:
            _cap_reply_length(pack, root)
        _choose_trigger(name, pack, bool(paper), root)
    return packs


def _choose_trigger(name: str, pack: Values, is_paper: bool, root: Path) -> None:
    """Set `trigger`, unless a custom benchmark has, and the gate's drift limit that suits it."""
    settings = parse_pack(name, pack, root)
    benchmark = load_benchmark(settings.task.benchmark, root) if settings.task.benchmark else {}
    defaults = benchmark.get("pack", {})
    # A probe learns the style of its fit prompts, so a refusal pack would miss other harmful ones.
    is_refusal = settings.task.grader_class.needs_over_refusal_guard
    if "trigger" in defaults:
        pack["trigger"] = defaults["trigger"]
    elif is_paper or is_refusal or settings.task_only or settings.positions == "all":
        pack["trigger"] = "none"
    elif has_own_wording(settings.task.build_prompt_format().template):
        pack["trigger"] = "template"
    else:
        pack["trigger"] = "probe" if "D" in settings.variants else "none"
    if pack["trigger"] == "none" and "min_kept" not in defaults.get("gate", {}):
        pack["gate"]["min_kept"] = GateSettings().min_kept


def _load_paper_protocol(options: InitOptions) -> Values:
    if options.paper is None:
        return {}
    paper: Values = read_yaml(PAPER)
    if (preset := paper["models"].get(options.paper.lower())) is None:
        raise InputError(f'The paper has no "{options.paper}". Use {" or ".join(paper["models"])}.')
    if options.benchmark and options.benchmark not in paper["packs"]:
        raise InputError(f"The paper's benchmarks are: {', '.join(paper['packs'])}.")
    paper["pack"]["model"] = preset["model"]
    if not (options.model or options.saes):
        paper["pack"]["saes"] |= preset["saes"]
    return paper


def _get_paper_settings(benchmark: str, paper: Values) -> Values:
    return deepcopy(paper["task"] | paper["benchmarks"][benchmark]) if paper else {}


def _build_custom_task(options: InitOptions, root: Path, notify: Notify) -> Values:
    assert options.data
    source = {"data": _format_data_setting(options.data, root)}
    source |= {"sheet": options.sheet} if options.sheet else {}
    columns = (options.prompt_column, options.answer_column)
    pattern = {"pattern": options.pattern} if options.pattern else {}
    settings = SourceSettings.model_validate(source)
    task = infer_task(settings, root, *columns, options.grader, options.prompt, notify)
    return source | pattern | task


def _build_benchmark_task(
    benchmark: str, options: InitOptions, paper: Values, root: Path
) -> Values:
    is_custom = is_custom_benchmark(benchmark)
    task = {"benchmark": _format_path_setting(Path(benchmark), root) if is_custom else benchmark}
    if options.data:
        subdirectory = Path(options.data, get_directory_name(task["benchmark"], root) or "")
        task["data"] = _format_data_setting(
            str(subdirectory) if subdirectory.is_dir() else options.data, root
        )
    if options.sheet:
        task["sheet"] = options.sheet
    return task | _get_paper_settings(benchmark, paper)


def _add_default_guards(
    name: str, pack: Values, options: InitOptions, paper: Values, root: Path
) -> None:
    """Add the default guards to `pack`, with local data if it is next to the task's data."""
    settings = parse_pack(name, pack, root)
    is_custom = is_custom_benchmark(settings.task.benchmark or "")
    task_directory_name = settings.task.benchmark and get_directory_name(
        settings.task.benchmark, root
    )
    data_path = (
        Path(options.data).absolute() if options.data and Path(options.data).exists() else None
    )
    for guard_name, guard in settings.guards.items():
        # A custom benchmark defines the data paths of its guards.
        if guard.benchmark is None or (guard_name != OVER_REFUSAL and is_custom):
            continue
        values: Values = {"benchmark": guard.benchmark, "anchor": guard.anchor}
        if data_path and (directory_name := get_directory_name(guard.benchmark, root)):
            candidates = [
                parent / directory_name
                for parent in (data_path, data_path.parent, data_path.parent.parent)
            ]
            if directory_name == task_directory_name:
                values["data"] = settings.task.data
            elif directory := next(
                filter(Path.is_dir, candidates[: 2 + data_path.is_file()]), None
            ):
                values["data"] = _format_path_setting(directory, root)
        pack.setdefault("guards", {})[guard_name] = values | _get_paper_settings(
            guard.benchmark, paper
        )


def _apply_row_limit(name: str, pack: Values, limit: int, root: Path) -> None:
    settings = parse_pack(name, pack, root)
    pack["task"]["sample"] = compute_sample_fraction(settings.task, root, limit)
    for guard_name, values in pack.get("guards", {}).items():
        # The over-refusal guard has only `MIN_GUARD_ROWS` rows, and the Hub may be unreachable.
        if not settings.guards[guard_name].grader_class.needs_over_refusal_guard:
            guard_limit = max(limit, MIN_GUARD_ROWS)
            values["sample"] = compute_sample_fraction(
                settings.guards[guard_name], root, guard_limit
            )


def _apply_model_options(options: InitOptions, pack: Values, root: Path) -> None:
    is_hub_model = options.model and not Path(options.model).is_dir()
    if options.model:
        pack["model"]["id"] = (
            options.model if is_hub_model else _format_path_setting(Path(options.model), root)
        )
    if options.variants:
        pack["variants"] = re.findall(r"[^,\s]+", options.variants.upper())
    if options.saes and Path(options.saes).is_dir():
        pack.setdefault("saes", {})["folder"] = _format_path_setting(Path(options.saes), root)
    elif options.saes or is_hub_model:
        from corrsteer.saes.pretrained import find_release, list_sae_series

        if release := options.saes or find_release(options.model or ""):
            pack.setdefault("saes", {}).update(release=release, sae_id=list_sae_series(release)[0])


def _cap_reply_length(pack: Values, root: Path) -> None:
    """Limit a drafted `max_new_tokens` to half of a local model's context length."""
    config_path = root / pack["model"]["id"] / "config.json"
    task = pack["task"]
    if "max_new_tokens" in task and config_path.is_file():
        config = read_json(config_path)
        if context_length := get_context_length(config.get("text_config") or config):
            task["max_new_tokens"] = min(task["max_new_tokens"], context_length // 2)


def _format_data_setting(data: str, root: Path) -> str:
    path = resolve_local_path(data, Path())
    return data if path is None else _format_path_setting(path, root)


def _format_path_setting(path: Path, root: Path) -> str:
    """Return `path` relative to `root` if it is inside, so that the project can be moved."""
    # A symlink is not resolved, because the user may point it at newer data.
    path = path.absolute().parent.resolve() / path.name if path.is_symlink() else path.resolve()
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def _derive_pack_name(data: str | None) -> str:
    if data is None:
        return DEMO_PACK
    path = Path(Path(data).stem) if is_compressed(Path(data)) else Path(data)
    stem = re.sub(r"[^A-Za-z0-9_-]+", "-", path.stem).strip("-_")
    return stem if re.fullmatch(NAME_PATTERN, stem) else "pack"
