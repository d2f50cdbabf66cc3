"""Runs the pipeline's stages in this process, which avoids each stage's import time."""

import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from ruamel.yaml import YAML

from corrsteer.config.loading import load_pack_settings
from corrsteer.evaluation.answers import TEST
from corrsteer.evaluation.results import Evidence
from corrsteer.evaluation.statistics import compute_score_interval
from corrsteer.gate.inputs import derive_gate_inputs
from corrsteer.gate.rules import evaluate_rules
from corrsteer.pack.manifest import read_manifest
from corrsteer.pipeline.runner import run_stage
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.utils.io import read_json

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared/data"
CLINC = SHARED_DATA / "clinc/topics.csv"
STAGES_BEFORE_REGISTER = STAGES[: STAGES.index("register")]


def update_settings(project, pack, changes):
    """Apply `changes`, keyed by dotted path, to the pack's section of params.yaml."""
    yaml, path = YAML(), project.root / "params.yaml"
    params = yaml.load(path)
    for dotted_path, value in changes.items():
        *sections, key = dotted_path.split(".")
        section = params["packs"][pack]
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    yaml.dump(params, path)


def run_stages(project, pack, stages=STAGES_BEFORE_REGISTER):
    seconds = {}
    for stage in stages:
        start = time.perf_counter()
        run_stage(project, f"{stage}@{pack}")
        seconds[stage] = round(time.perf_counter() - start)
        print(f"{pack}: {stage} took {seconds[stage]} s", file=sys.stderr)
    return seconds


def summarize_build(project, pack):
    """Return the evidence, and the rules that fail on a first attempt with no champion."""
    settings, build_directory = load_pack_settings(project, pack), project.get_build_directory(pack)
    evidence = Evidence.load(build_directory / "evidence")
    manifest = read_manifest(build_directory / "pack")
    gate_inputs = derive_gate_inputs(
        evidence.result, manifest.variant, manifest.grading, settings.task_only, settings.guards
    )
    test_answers = evidence.answers[evidence.answers["benchmark"] == TEST]
    return evidence.summary.to_dict() | {
        "refused_by": [
            c.rule for c in evaluate_rules(gate_inputs, settings.gate).checks if not c.passed
        ],
        "mean_recall": gate_inputs.recall and gate_inputs.recall.mean,
        "intervals": {
            arm: compute_score_interval(rows["score"], rows["group"])
            for arm, rows in test_answers.groupby("arm")
        },
        "trials": [
            trial
            for trial in read_json(build_directory / "plots/trials.json")
            if trial["variant"] in "DT"
        ],
    }


@contextmanager
def open_project_directory(output_directory=None):
    with tempfile.TemporaryDirectory() as directory:
        yield Path(output_directory or directory).resolve()
