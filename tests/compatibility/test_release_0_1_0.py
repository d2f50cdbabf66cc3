"""A project exactly as release 0.1.0 (commit fe421d9) wrote it, and that release's interface.

The archive has two promoted versions and one guard; only Prefect's database and logs are left out.
The JSON file is the output of `interface.py` on that release. Never regenerate either.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.compatibility.interface import (
    describe_default_settings,
    extract_project,
    flatten_json,
    list_json_keys,
    list_options,
)
from tests.projects import PACK, ProjectFixture

RELEASED = json.loads(Path(__file__).with_name("release_0_1_0_interface.json").read_text())
CHAMPION_HASH = "1b33a54ab6edc2ec2a345d484a1551008a215b3a2c843d34f8757e203b60a986"


@pytest.fixture
def project(tmp_path):
    return ProjectFixture(extract_project(tmp_path / "moved"))


def test_every_released_command_keeps_its_arguments_and_options():
    current = list_options()
    for command, options in RELEASED["options"].items():
        assert set(options) <= set(current[command]), command


def test_every_released_setting_keeps_its_name_and_default(project):
    current = describe_default_settings(project)
    # `init` writes these two differently, as the changelog says. Their defaults are unchanged.
    expected = RELEASED["settings"] | {"variants": ["S", "A", "P", "D"], "gate.min_kept": 0.98}
    assert {key: current.get(key, "missing") for key in RELEASED["settings"]} == expected


def test_every_released_json_key_is_still_printed(project):
    for command, keys in list_json_keys(project).items():
        assert set(RELEASED["json_keys"][command]) <= set(keys), command


def test_the_project_lists_shows_and_generates(project):
    (pack,) = project.run_json("list")["packs"]
    versions = [(v["version"], v["gate"], v["aliases"]) for v in pack["versions"]]
    assert versions == [(1, "passed", []), (2, "passed", ["champion"])]
    assert project.run_json("show", PACK)["pack"]["hash"] == CHAMPION_HASH
    replies = project.run_json("generate", PACK, "w30 w31 w2 w7", "--compare")
    assert replies == {"unsteered": "dark", "steered": "green"}


def test_the_champion_loads_through_its_stored_mlflow_loader(project):
    assert project.run_cli("list").status == 0
    code = (
        "import mlflow; model = mlflow.pyfunc.load_model('models:/colours@champion'); "
        "print(model.predict(['w30 w31 w2 w7', 'w30 w31 w3 w6']))"
    )
    uri = f"sqlite:///{project.root}/mlflow/store/mlflow.db"
    assert project.run("python", "-c", code, MLFLOW_TRACKING_URI=uri).out == "['green', 'blue']\n"


def test_the_released_deployments_file_serves_the_refit_flow(project):
    code = (
        "import prefect, runpy; "
        "prefect.serve = lambda *served, **_: print([(d.name, d.entrypoint) for d in served]); "
        "runpy.run_path('flows/deployments.py', run_name='__main__')"
    )
    result = project.run("python", "-c", code, PREFECT_HOME=str(project.root / "flows/.prefect"))
    assert result.out == "[('colours', 'corrsteer.refit.flow.refit')]\n"


def test_a_refit_through_the_released_dvc_yaml_gives_the_same_vectors(project):
    released = load_file(project.build_directory / "pack/vectors.safetensors")
    released = {site: vector.clone() for site, vector in released.items()}
    document = json.loads(project.run("corrsteer", "refit", "--json").out)
    torch.testing.assert_close(
        load_file(project.build_directory / "pack/vectors.safetensors"), released
    )
    # Equal to the champion and so no better, which leaves production as it is.
    assert (document["packs"][0]["outcome"], project.get_champion_hash()) == (
        "refused",
        CHAMPION_HASH,
    )
    assert set(RELEASED["json_keys"]["refit"]) <= set(flatten_json(document))
