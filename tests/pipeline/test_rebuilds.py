"""A change rebuilds what depends on it and nothing else, and leaves no result stale."""

import shutil

import pandas as pd
import pytest
from ruamel.yaml import YAML

from corrsteer.models.sites import Site
from corrsteer.pipeline.runner import run_stage
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.utils.io import read_json, write_json
from tests.projects import ALWAYS_RUN, PACK, ProjectFixture
from tests.sources import copy_package, edit_module
from tests.synthetic_model import (
    PLANTED,
    build_axis_sae,
    build_synthetic_model,
    build_synthetic_rows,
)

CACHED_STAGES = set(STAGES) - ALWAYS_RUN


@pytest.fixture(scope="module")
def original(tmp_path_factory, synthetic_directory, empty_store):
    root = tmp_path_factory.mktemp("rebuilds") / "p"
    workspace = ProjectFixture.create(
        root, synthetic_directory, build_synthetic_rows(150), empty_store
    )
    shutil.copytree(synthetic_directory, root, dirs_exist_ok=True)
    sae = build_axis_sae(Site(0))
    sae.b_dec[PLANTED] = 0.25
    sae.save_model(root / "saes/0")
    workspace.update_settings(
        {"model.id": "model", "saes.folder": "saes", "variants": ["S", "A", "T"]}
    )
    workspace.update_settings({"saes.min_variance_explained": None})
    workspace.update_settings(
        {"task.max_new_tokens": 1, "tune.search_steps": 20, "tune.refit_steps": 2}
    )
    assert workspace.repro() == set(STAGES)
    return workspace


@pytest.fixture
def built(original, tmp_path):
    return original.copy(tmp_path / "changed")


def add_rows(workspace):
    workspace.write_rows(build_synthetic_rows(180))


def change_test_answer(workspace):
    text = pd.read_parquet(workspace.build_directory / "examples/test.parquet")["message"][0]
    next_label = {"red": "green", "green": "blue", "blue": "red"}
    workspace.write_rows(
        [(t, next_label[label] if t == text else label) for t, label in build_synthetic_rows(150)]
    )


def change_prompt(workspace):
    workspace.update_settings({"task.prompt": "w40 {text}"})


def change_grader(workspace):
    workspace.update_settings(
        {"task.grader": "regex", "task.labels": [], "task.pattern": "(red|green)"}
    )


def change_model_weights(workspace):
    model = build_synthetic_model()
    model.model.embed_tokens.weight.data[:, PLANTED] *= 1.5
    model.save_pretrained(workspace.root / "model")


def change_sae_weights(workspace):
    sae = build_axis_sae(Site(0))
    sae.W_enc *= 1.25
    sae.save_model(workspace.root / "saes/0")


def change_sae_config(workspace):
    path = workspace.root / "saes/0/cfg.json"
    write_json(path, read_json(path) | {"apply_b_dec_to_input": False})


def change_variants(workspace):
    workspace.update_settings({"variants": ["A", "T"]})


@pytest.mark.parametrize(
    ("change", "stages"),
    [
        (add_rows, CACHED_STAGES - {"saes"}),
        (change_test_answer, {"prepare", "evaluate"}),
        (change_prompt, CACHED_STAGES),
        (change_grader, CACHED_STAGES - {"saes"}),
        (change_model_weights, CACHED_STAGES),
        (change_sae_weights, CACHED_STAGES - {"prepare"}),
        (change_sae_config, CACHED_STAGES - {"prepare"}),
        (change_variants, {"calibrate", "evaluate"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_change_reruns_dependent_stages_and_matches_a_cold_build(
    original, built, tmp_path, change, stages
):
    change(built)
    assert built.repro() - ALWAYS_RUN == stages
    cold = built.copy(tmp_path / "cold", "build", "cache")
    if change in (add_rows, change_test_answer):  # These keep the SAEs' training prompts.
        shutil.copytree(built.build_directory / "snapshot", cold.build_directory / "snapshot")
    cold.build("evaluate")
    assert built.result() == cold.result() != original.result()


def test_gate_thresholds_and_the_schedule_rerun_nothing(built):
    built.update_settings({"gate.min_gain": 0.05, "schedule.cron": "0 4 * * *"})
    assert built.repro() == ALWAYS_RUN
    assert built.run_json("show", f"{PACK}/latest")["version"] == 1


def test_a_code_change_with_equal_outputs_reruns_no_later_stage(built, tmp_path):
    with (
        copy_package(tmp_path) as package,
        edit_module(package, "corrsteer.pipeline.stages.select"),
    ):
        assert built.repro() == ALWAYS_RUN | {"select"}


def run_on_declared_dependencies(built, root, stage):
    """Run `stage` in a copy of the project that has only the files that dvc.yaml lists for it."""
    declared = YAML(typ="safe").load(built.root / "dvc.yaml")["stages"][stage]["do"]["deps"]
    bare = built.copy(root, "build", "cache", "store")
    for dependency in declared:
        source, target = (
            workspace.root / dependency.replace("${key}", PACK) for workspace in (built, bare)
        )
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source)
    run_stage(bare.project, f"{stage}@{PACK}")


# `resolve` and `register` always run, so no file that they read can leave their output stale.
@pytest.mark.parametrize("stage", sorted(CACHED_STAGES - {"saes"}))
def test_a_stage_reads_only_its_declared_dependencies(original, tmp_path, stage):
    run_on_declared_dependencies(original, tmp_path / "bare", stage)


def test_the_only_undeclared_dependency_of_saes_is_the_task_format(original, tmp_path):
    """A change to the prompt reaches `saes` through the snapshot's key; see `change_prompt`."""
    with pytest.raises(FileNotFoundError, match=r"examples/format\.json"):
        run_on_declared_dependencies(original, tmp_path / "bare", "saes")
    bare = ProjectFixture(tmp_path / "bare")
    (bare.build_directory / "examples").mkdir()
    shutil.copy(
        original.build_directory / "examples/format.json", bare.build_directory / "examples"
    )
    run_stage(bare.project, f"saes@{PACK}")
