"""MLflow loads a version of a moved or copied project before any CorrSteer command has run."""

import shutil

import mlflow
import pytest

from corrsteer.errors import InputError
from corrsteer.registry.sqlite import build_sqlite_uri
from tests.projects import PACK, ProjectFixture
from tests.registry.helpers import extract_released_project
from tests.synthetic_model import build_synthetic_rows

TEXT = "w30 w31 w2 w4"


@pytest.fixture(autouse=True)
def run_outside_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    mlflow.set_tracking_uri(None)


@pytest.fixture
def released_project(tmp_path):
    return extract_released_project(tmp_path / "restored")


def load_first_version(workspace, **model_config):
    mlflow.set_tracking_uri(build_sqlite_uri(workspace.project.store))
    return mlflow.pyfunc.load_model(f"models:/{PACK}/1", model_config=model_config)


def test_a_version_from_release_0_1_0_loads_in_a_restored_project(released_project):
    assert load_first_version(released_project).predict([TEXT]) == ["green"]


def test_a_copy_uses_its_own_model_and_a_moved_project_still_loads(
    tmp_path, synthetic_directory, empty_store
):
    original = ProjectFixture.create(
        tmp_path / "original", synthetic_directory, build_synthetic_rows(150), empty_store
    )
    shutil.copytree(synthetic_directory / "model", original.root / "model")
    original.update_settings({"model.id": "model", "variants": ["S"], "calibrate.scales": [1]})
    original.build()
    copy = original.copy(tmp_path / "a copy")
    (original.root / "model/model.safetensors").write_bytes(b"")
    assert load_first_version(copy).predict([TEXT]) == ["green"]
    shutil.rmtree(original.root)
    moved = ProjectFixture(copy.root.rename(tmp_path / "moved"))
    assert load_first_version(moved).predict([TEXT]) == ["green"]


def test_an_explicit_root_is_not_overridden(released_project, tmp_path):
    with pytest.raises(InputError, match=r"is not at .*elsewhere/model\. Set CORRSTEER_MODEL"):
        load_first_version(released_project, root=str(tmp_path / "elsewhere"))
