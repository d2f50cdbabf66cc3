import pytest

from tests.projects import PACK, ProjectFixture
from tests.synthetic_model import HARD_SIGNALS, build_synthetic_rows


@pytest.fixture(scope="session")
def project_with_two_promotions(tmp_path_factory, synthetic_directory, empty_store):
    root = tmp_path_factory.mktemp("registry") / "project"
    rows = build_synthetic_rows(300, ["w0", "w4", *HARD_SIGNALS])
    workspace = ProjectFixture.create(root, synthetic_directory, rows, empty_store)
    for scale in (1.5, 2):
        workspace.update_settings({"variants": ["S"], "calibrate.scales": [scale]})
        workspace.build()
        assert workspace.run_json("promote", f"{PACK}/latest")["outcome"] == "promoted"
    return workspace


@pytest.fixture
def workspace(project_with_two_promotions, tmp_path):
    """A project with nothing committed, whose versions 1 and 2 were promoted in that order."""
    return project_with_two_promotions.copy(tmp_path / "my project")
