"""Writes the files that make a pack directory a self-contained MLflow pyfunc model."""

import platform
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from mlflow import pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ParamSchema, ParamSpec

from corrsteer.pack.manifest import Manifest
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.utils.io import PACKAGE_DIRECTORY, write_json
from corrsteer.utils.source_hash import (
    collect_source_files,
    find_module_files,
    list_package_imports,
)

# Never corrsteer itself: that name on PyPI is not ours. Its code is bundled instead.
REQUIREMENTS = ("mlflow", "torch", "transformers", "safetensors", "jinja2", "filelock", "tqdm")
# A version bundles every module of these packages, and the modules that they import.
BUNDLED_PACKAGES = ("pack", "serving", "steering")
LOADER = "corrsteer_model"
# The type and default of each request parameter. max_new_tokens 0 selects the pack's own limit.
PARAMETERS = {
    "scale": ("double", 1.0),
    "max_new_tokens": ("long", 0),
    "temperature": ("double", 0.0),
    "raw": ("boolean", False),
}
# MLflow lets a caller override only the keys that a version lists. Empty ones keep their defaults.
CONFIG = dict.fromkeys(asdict(ServingConfig()), "")


def list_bundled_files() -> list[Path]:
    paths = (path for name in BUNDLED_PACKAGES for path in (PACKAGE_DIRECTORY / name).rglob("*.py"))
    modules = (
        ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts) for path in paths
    )
    roots = find_module_files(modules, [str(PACKAGE_DIRECTORY.parent)])
    return sorted(set(collect_source_files(roots, list_package_imports).values()))


def write_flavors(
    directory: Path, manifest: Manifest, run_id: str, config: Mapping[str, str]
) -> None:
    """Write `MLmodel`, the environment files and the bundled code beside the pack's files."""
    # No input schema: one schema can accept texts or chats, but not both.
    specs = [ParamSpec(name, dtype, default) for name, (dtype, default) in PARAMETERS.items()]
    signature = ModelSignature(params=ParamSchema(specs))
    model = Model(run_id=run_id, artifact_path=directory.name, signature=signature)
    model.add_flavor("corrsteer", format_version=manifest.format_version, pack_hash=manifest.hash)
    environments = {"conda_env": "conda.yaml", "python_env": "python_env.yaml"}
    pyfunc.add_to_model(
        model, LOADER, code="code", model_config=CONFIG | dict(config), **environments
    )
    model.save(directory / "MLmodel")

    # Without a local suffix such as +cpu, which PyPI does not have.
    requirements = [f"{name}=={version(name).partition('+')[0]}" for name in REQUIREMENTS]
    (directory / "requirements.txt").write_text("\n".join(requirements) + "\n", encoding="utf-8")
    python, pip_arguments = platform.python_version(), ["-r requirements.txt"]
    python_env = {"python": python, "build_dependencies": ["pip"], "dependencies": pip_arguments}
    conda_dependencies = [f"python={python}", "pip", {"pip": requirements}]
    conda_env = {"channels": ["conda-forge"], "dependencies": conda_dependencies}
    # JSON is valid YAML.
    write_json(directory / "python_env.yaml", python_env)
    write_json(directory / "conda.yaml", conda_env)

    (directory / "code").mkdir()
    shutil.copyfile(PACKAGE_DIRECTORY / "serving/loader.py", directory / f"code/{LOADER}.py")
    bundle_path = directory / "code/carried.zip"
    with ZipFile(bundle_path, "w", ZIP_DEFLATED, strict_timestamps=False) as bundle:
        for path in list_bundled_files():
            bundle.write(path, path.relative_to(PACKAGE_DIRECTORY.parent))
