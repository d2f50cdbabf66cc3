import os
import pickle
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

from corrsteer.engine import loading
from corrsteer.engine.engine import Engine
from corrsteer.executors import ray_executor
from corrsteer.executors.ray_executor import RayExecutor
from corrsteer.features.collection import PoolingConfig
from corrsteer.features.shard_job import ShardJob
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.runner import run_stage
from corrsteer.pipeline.stages import generate
from tests.classifiers import save_classifier
from tests.projects import PACK
from tests.synthetic_model import build_synthetic_model
from tests.tiny_models import build_tiny_tokenizer

RAY_SETTINGS = {"ray": {"workers": 2, "cpus": 1, "gpus": 0}}
# On workers, this grader blocks until two are running. The first to reach 20 calls kills itself.
GRADER = """
import os, pathlib, signal, time
from worker_rules import same

MARKERS, calls = pathlib.Path({markers!r}), 0

def grade(reply, answer):
    global calls
    if os.getpid() != {driver}:
        copies = list(pathlib.Path(__file__).parents[1].glob("*/config.json"))
        (MARKERS / f"{{os.getpid()}}.worker").write_text(str(len(copies)))
        while len(list(MARKERS.glob("*.worker"))) < 2:
            time.sleep(0.1)
        if (calls := calls + 1) == 20:
            try:
                (MARKERS / "killed").touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
    return same(reply, answer)
"""


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


def run_stages(workspace, *stages):
    for stage in ("resolve", *stages):
        run_stage(workspace.project, f"{stage}@{PACK}")


def forbid_loading(monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda *_: pytest.fail("The driver loaded a model."))


def test_shards_match_local_run_without_shared_files_and_with_a_killed_worker(
    workspace, synthetic_directory, tmp_path, monkeypatch, capsys
):
    source_directory, markers = (
        shutil.copytree(synthetic_directory, tmp_path / "source"),
        tmp_path / "markers",
    )
    markers.mkdir()
    (workspace.root / "on_workers.py").write_text(
        GRADER.format(markers=str(markers), driver=os.getpid())
    )
    (workspace.root / "worker_rules.py").write_text("def same(a, b): return a.strip() == b")
    workspace.update_settings(
        {"model.id": str(source_directory / "model"), "saes.folder": str(source_directory / "saes")}
    )
    workspace.update_settings(
        {"model.dtype": "auto", "task.grader": "on_workers:grade", "task.labels": []}
    )
    workspace.update_settings({"task.max_new_tokens": 1})
    monkeypatch.setattr(generate, "SHARD_EXAMPLES", 16)
    monkeypatch.setattr(sys, "path", list(sys.path))
    workspace.build("generate")
    shards = read_files(workspace.build_directory / "shards")
    inputs = read_files(workspace.build_directory / "inputs")
    cache_directories = list(workspace.project.cache.glob(f"{PACK}/shards/*"))
    for directory in (*cache_directories, workspace.build_directory / "shards"):
        shutil.rmtree(directory)

    original_map = RayExecutor.map

    def map_after_deleting_sources(executor, *arguments):
        # An empty map uploads the model, so that the workers need none of these files.
        assert not list(original_map(executor, None, []))
        shutil.rmtree(source_directory)
        for source in workspace.root.glob("*.py"):
            source.unlink()
        return original_map(executor, *arguments)

    monkeypatch.setattr(RayExecutor, "map", map_after_deleting_sources)
    forbid_loading(monkeypatch)
    workspace.update_settings(RAY_SETTINGS)
    run_stages(workspace, "generate")

    assert (markers / "killed").exists() and "worker was lost" in capsys.readouterr().err
    assert len(shards) > 6 and read_files(workspace.build_directory / "shards") == shards
    assert {marker.read_text() for marker in markers.glob("*.worker")} == {"1"}
    # DVC's dependencies and the shard cache key do not depend on the executor.
    assert read_files(workspace.build_directory / "inputs") == inputs
    assert list(workspace.project.cache.glob(f"{PACK}/shards/*")) == cache_directories


@pytest.mark.parametrize("settings", [{}, {"variants": ["D"], "trigger": "probe"}])
def test_pack_and_evidence_match_local_run(workspace, monkeypatch, settings):
    workspace.update_settings({"model.batch_tokens": 256, "task_only": False} | settings)
    workspace.build("evaluate")
    expected = [read_files(workspace.build_directory / name) for name in ("pack", "evidence")]
    for name in ("pack", "evidence"):
        shutil.rmtree(workspace.build_directory / name)
    forbid_loading(monkeypatch)
    for stage, workers in {"calibrate": 1, "evaluate": 2}.items():
        workspace.update_settings(RAY_SETTINGS | {"ray.workers": workers})
        run_stages(workspace, stage)
    assert [
        read_files(workspace.build_directory / name) for name in ("pack", "evidence")
    ] == expected


def test_last_two_shard_caches_are_retained_and_start_no_cluster(workspace, monkeypatch, capsys):
    workspace.build("saes")
    for pooling, activations in [
        ("max", "all"),
        ("mean", "all"),
        ("max", "all"),
        ("max", "context"),
    ]:
        workspace.update_settings({"pooling": pooling, "activations": activations})
        run_stages(workspace, "generate")
    assert len(list(workspace.project.cache.glob(f"{PACK}/shards/*"))) == 2
    monkeypatch.setattr(
        ray_executor, "start_local_cluster", lambda *_: pytest.fail("Ray was started.")
    )
    workspace.update_settings(RAY_SETTINGS | {"activations": "all"})
    capsys.readouterr()
    run_stages(workspace, "generate")
    assert capsys.readouterr().err.startswith("0 fit examples to answer")


def test_grader_model_is_shared_with_workers(workspace, tmp_path):
    class CopyingEngine(Engine):
        def share_directory(self, directory, files):
            copy = tempfile.mkdtemp(dir=tmp_path)
            for path in files:
                shutil.copy(path, copy)
            return partial(Path, copy)

    save_classifier(workspace.root / "judge", ["LABEL_0"])
    workspace.update_settings(
        {"task.grader": "similarity", "task.grader_model": "judge", "task.labels": []}
    )
    workspace.update_settings({"task.max_new_tokens": 1})
    workspace.build("generate")
    build = BuildArtifacts(workspace.project, PACK)
    engine = CopyingEngine(build_synthetic_model(), build_tiny_tokenizer())
    saes = pd.read_parquet(build / "saes/saes.parquet")
    work = pickle.dumps(
        ShardJob(engine, workspace.project, saes, build.read_task_format(), PoolingConfig())
    )
    shutil.rmtree(workspace.root / "judge")
    shard = pickle.loads(work)(engine, build.read_examples("fit"), lambda _: None)
    expected = pd.read_parquet(build / "fit_answers.parquet").set_index("id")["score"]
    assert {answer.id: answer.score for answer in shard.answers} == expected.to_dict()
