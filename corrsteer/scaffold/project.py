"""Creates a project directory from this repository's own project files."""

import io
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from corrsteer.config.loading import parse_pack
from corrsteer.config.schema import PackSettings
from corrsteer.errors import InputError
from corrsteer.project import PARAMS_FILE, Project
from corrsteer.registry.project_record import delete_local_record
from corrsteer.scaffold.external_data import ConfirmCopy, copy_data, plan_data_copies
from corrsteer.scaffold.pack_config import DEMO_PACK, InitOptions, build_pack_configs
from corrsteer.scaffold.task_inference import Notify
from corrsteer.utils.console import print_status
from corrsteer.utils.io import PACKAGE_DIRECTORY
from corrsteer.utils.yaml_io import read_yaml

# A wheel holds copies of these; a checkout has them at its root. pyproject.toml lists them too.
PROJECT_FILES = (
    "dvc.yaml",
    ".dvc/config",
    ".dvc/.gitignore",
    ".dvcignore",
    "flows/deployments.py",
    "flows/server.yaml",
    "flows/.gitignore",
    "mlflow/server.yaml",
    "mlflow/.gitignore",
    "data/.gitignore",
)
DEMO_FILES = ("data/README.md", "data/support_messages.csv")


def create_project(
    directory: Path,
    options: InitOptions,
    notify: Notify = print_status,
    confirm_copy: ConfirmCopy = lambda _: False,
) -> dict[str, PackSettings]:
    """Create a project in `directory`, and return the settings of its packs.

    Nothing is written until `options` has been validated, and no existing file is replaced.
    `notify` receives notes for the user. `confirm_copy` decides whether the data that is outside
    `directory` is copied into it.
    """
    bundled = PACKAGE_DIRECTORY / "project_files"
    source = bundled if bundled.is_dir() else PACKAGE_DIRECTORY.parent
    root = directory.resolve()
    files = PROJECT_FILES + (DEMO_FILES if options.is_demo else ())
    if root.is_file():
        raise InputError(f"{directory} is a file. Name a new directory.")
    if existing := [name for name in (PARAMS_FILE, *files) if (root / name).exists()]:
        raise InputError(f"{directory} already has {existing[0]}. Name a new directory.")
    if not shutil.which("git"):
        raise InputError("DVC keeps a project in a git repository, and git is not installed.")

    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 4096, True
    # By default `null` is written as an empty value, which looks like an omission.
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    params = yaml.load(source / PARAMS_FILE)
    demo = params["packs"].pop(DEMO_PACK)
    drafts = build_pack_configs(options, demo, source if options.is_demo else root, root, notify)
    for name, values in drafts.items():
        parse_pack(name, values, root)
    copies = plan_data_copies(drafts, root, confirm_copy, notify)
    _set_yaml_styles(drafts)
    params["packs"].update(drafts)
    text = io.StringIO()
    yaml.dump(params, text)

    copy_data(copies, root)
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / file, root / file)
    (root / PARAMS_FILE).write_text(text.getvalue(), encoding="utf-8")
    _ensure_repository(root)
    delete_local_record(Project(root))
    written = read_yaml(root / PARAMS_FILE)["packs"]
    return {name: parse_pack(name, values, root) for name, values in written.items()}


def _set_yaml_styles(values: dict[str, Any]) -> None:
    """Use flow style for lists, and block or double-quoted style for prompts."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            _set_yaml_styles(values[key])
        elif type(value) is list:
            values[key] = CommentedSeq(value)
            values[key].fa.set_flow_style()
        elif key == "prompt" and _is_block_safe(value):
            values[key] = LiteralScalarString(value)
        elif key == "prompt":
            values[key] = DoubleQuotedScalarString(value)


def _is_block_safe(text: str) -> bool:
    """Whether a YAML block scalar, which has no escapes, keeps `text` unchanged."""
    return text == text.strip() and text.replace("\n", "").isprintable()


def _ensure_repository(root: Path) -> None:
    # Exit status 1 means that `root` is in a repository and is not ignored, so DVC can use that.
    ignored = subprocess.run(
        ["git", "check-ignore", "--quiet", "dvc.yaml"], cwd=root, capture_output=True
    )
    if ignored.returncode != 1:
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True, capture_output=True)
