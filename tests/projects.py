"""Projects on the synthetic model, run in this process or through the installed command."""

import io
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import chdir, nullcontext, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from dvc.repo import Repo
from ruamel.yaml import YAML

from corrsteer.cli.app import main
from corrsteer.config.loading import load_pack_settings
from corrsteer.pack.manifest import read_manifest
from corrsteer.pipeline.runner import run_stage
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.project import Project
from corrsteer.promotion.monitoring import detect_changes
from corrsteer.promotion.transitions import promote_version
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.versions import load_manifest
from corrsteer.scaffold.pack_config import InitOptions
from corrsteer.scaffold.project import create_project
from corrsteer.utils.io import hash_file, read_json
from tests.synthetic_model import write_rows

PACK = "colours"
ALWAYS_RUN = {"resolve", "register"}
SCRIPTS = Path(sysconfig.get_path("scripts"))
# Small enough for a test, and in float32, in which results are exact.
FAST_SETTINGS = {
    "model.dtype": "float32",
    "task.prompt": "{text}",
    "task.opener": "",
    "task.chat": False,
    "saes.snapshot": {"fit_prompts": 32, "general_prompts": 8},
    "tune": {"features": 8, "search_steps": 24, "refit_steps": 6, "learning_rate": 0.03},
    "variants": ["S", "A", "P"],
    # The synthetic model has no off-task behaviour: general prompts are all unknown tokens.
    "task_only": True,
    "trigger": "none",
    "gate.min_kept": 0.8,
}


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@dataclass(frozen=True)
class ProjectFixture:
    root: Path

    @classmethod
    def create(cls, root, synthetic_directory, rows, empty_store=None):
        root.mkdir(parents=True)
        data = write_rows(root / "rows.csv", rows)
        model, saes = str(synthetic_directory / "model"), str(synthetic_directory / "saes")
        create_project(
            root, InitOptions(str(data), "text", "colour", model=model, saes=saes, name=PACK)
        )
        workspace = cls(root)
        workspace.update_settings(FAST_SETTINGS)
        if empty_store:
            workspace.project.store.parent.mkdir(parents=True)
            shutil.copy(empty_store, workspace.project.store)
        return workspace

    @property
    def project(self):
        return Project(self.root)

    @property
    def build_directory(self):
        return self.project.get_build_directory(PACK)

    def update_settings(self, changes, pack=PACK):
        """Change settings of the pack, each named by its dotted path."""
        yaml, path = YAML(), self.root / "params.yaml"
        params = yaml.load(path)
        for dotted, value in json.loads(json.dumps(changes)).items():
            *sections, key = dotted.split(".")
            section = params["packs"][pack]
            for name in sections:
                section = section.setdefault(name, {})
            section[key] = value
        yaml.dump(params, path)

    def write_rows(self, rows):
        write_rows(self.root / "rows.csv", rows)

    def build(self, until="register", pack=PACK):
        """Run the stages in this process, without DVC, so that imports happen once."""
        for output in self.project.get_build_directory(pack).glob("*/"):
            if output.is_dir() and output.name != "snapshot":
                shutil.rmtree(output)
        for stage in STAGES[: STAGES.index(until) + 1]:
            run_stage(self.project, f"{stage}@{pack}")

    def repro(self, around=nullcontext):
        """Run `dvc repro` in this process, each stage inside `around`. Return the stages run."""
        stages = []

        def run_in_process(_shell, _command, env, **_):
            stages.append(env["DVC_STAGE"].partition("@")[0])
            with around(stages[-1]):
                run_stage(self.project, env["DVC_STAGE"])

        with (
            chdir(self.root),
            mock.patch("dvc.stage.run._run", run_in_process),
            Repo() as repository,
        ):
            repository.reproduce()
        return set(stages)

    def result(self):
        """Return the hashes of the pack and its evidence, which equal builds share."""
        evidence = {
            path.name: hash_file(path) for path in (self.build_directory / "evidence").iterdir()
        }
        return read_manifest(self.build_directory / "pack").hash, evidence

    def get_champion_hash(self):
        """Return the champion's hash, read from the registry."""
        with open_store(self.project) as store:
            return load_manifest(store, resolve_version(store, PACK)).hash

    def copy(self, root, *ignored_patterns):
        return ProjectFixture(
            shutil.copytree(self.root, root, ignore=shutil.ignore_patterns(*ignored_patterns))
        )

    def run_gate(self):
        """Run the steps after a refit's stages. Return the monitoring and promotion results."""
        settings = load_pack_settings(self.project, PACK)
        with open_store(self.project) as store:
            version = resolve_version(
                store, f"{PACK}/{read_json(self.build_directory / 'version.json')['version']}"
            )
            changes = detect_changes(self.project, settings, store, version)
            return changes, promote_version(self.project, settings, store, version, automatic=True)

    def run_cli(self, *arguments):
        """Run a `corrsteer` command in this process."""
        out, err = io.StringIO(), io.StringIO()
        argv = ["corrsteer", *map(str, arguments)]
        with chdir(self.root), mock.patch.object(sys, "argv", argv):
            try:
                with redirect_stdout(out), redirect_stderr(err):
                    main()
            except SystemExit as system_exit:
                return CommandResult(system_exit.code or 0, out.getvalue(), err.getvalue())
        raise AssertionError("The command did not exit.")

    def run_json(self, *arguments):
        result = self.run_cli(*arguments, "--json")
        assert result.status in (0, 1), result.err
        return json.loads(result.out)

    def start(self, program, *arguments, **environment):
        """Start an installed program as a subprocess."""
        path = os.pathsep.join([str(SCRIPTS), os.environ["PATH"]])
        return subprocess.Popen(
            [SCRIPTS / program, *map(str, arguments)],
            cwd=self.root,
            env=os.environ | {"PATH": path} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, program, *arguments, status=0, **environment):
        process = self.start(program, *arguments, **environment)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        return CommandResult(status, out, err)
