import os

import pytest
import torch

from corrsteer.project import Project
from corrsteer.registry.client import open_store
from tests.projects import ProjectFixture
from tests.synthetic_model import build_synthetic_rows, save_synthetic_model

# Tests must never connect to a developer's servers.
for name in ("MLFLOW_TRACKING_URI", "PREFECT_API_URL", "RAY_ADDRESS"):
    os.environ.pop(name, None)
# Each worker has one core, and so do its subprocesses.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def isolate_caches(tmp_path_factory):
    for name in ("CORRSTEER_CACHE", "DVC_SITE_CACHE_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def synthetic_directory(tmp_path_factory):
    return save_synthetic_model(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    """A registry database to copy into projects, since MLflow takes seconds to create one."""
    project = Project(tmp_path_factory.mktemp("store"))
    with open_store(project, create=True):
        return project.store


@pytest.fixture
def workspace(tmp_path, synthetic_directory, empty_store):
    return ProjectFixture.create(
        tmp_path / "my project", synthetic_directory, build_synthetic_rows(300), empty_store
    )


def pytest_collection_modifyitems(items):
    """Schedule the slowest files first, which balances the workers."""
    items.sort(key=lambda item: item.path.name not in ("test_refit.py", "test_up.py"))
