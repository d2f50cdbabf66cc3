import pytest

from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import HARD_SIGNALS, SIGNALS, build_synthetic_rows


@pytest.fixture(scope="session")
def two_versions(tmp_path_factory, synthetic_directory, empty_store):
    root = tmp_path_factory.mktemp("serving") / "project"
    workspace = ProjectFixture.create(
        root, synthetic_directory, build_synthetic_rows(400, [*SIGNALS, *HARD_SIGNALS]), empty_store
    )
    for scale in (1, 2):
        workspace.update_settings({"variants": ["S"], "calibrate.scales": [scale]})
        workspace.build()
    assert workspace.run_cli("promote", f"{PACK}/1").status == 0
    return workspace


@pytest.fixture
def registry(two_versions, tmp_path, monkeypatch):
    """A project whose champion is version 1. Version 2 is twice as strong, and fixes `w7`."""
    workspace = two_versions.copy(tmp_path / "project")
    monkeypatch.chdir(workspace.root)
    monkeypatch.setenv("CORRSTEER_CACHE", str(tmp_path / "cache"))
    assert workspace.run_cli("list").status == 0  # This relocates the store's artifact paths.
    return workspace
