"""No untrusted code runs, and no credential leaks. `test_refit.py` audits a whole refit."""

import shutil
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
from ruamel.yaml import YAML

from corrsteer.errors import CorrSteerError, InputError
from corrsteer.registry.client import open_store
from corrsteer.utils.io import read_json, write_json
from corrsteer.utils.privacy import redact_credentials
from tests.projects import PACK
from tests.synthetic_model import build_synthetic_model


@pytest.fixture
def model(workspace, synthetic_directory):
    workspace.update_settings({"model.id": "model"})
    return shutil.copytree(synthetic_directory / "model", workspace.root / "model")


def test_pickled_weights_are_rejected(workspace, model):
    (model / "model.safetensors").unlink()
    torch.save(build_synthetic_model().state_dict(), model / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"cannot be loaded: .*model\.safetensors"):
        workspace.build("saes")


def test_custom_model_code_is_never_run(workspace, model):
    (model / "own.py").write_text(f"open({str(workspace.root / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = read_json(model / "config.json") | {"model_type": "own", "auto_map": classes}
    write_json(model / "config.json", config)
    with pytest.raises(InputError, match="custom code"):
        workspace.build("saes")
    assert not (workspace.root / "ran").exists()


@pytest.mark.parametrize("name", ["../../kept", "a;touch ran", "$(touch ran)"])
def test_a_pack_name_allows_no_path_traversal_or_shell_injection(workspace, name):
    yaml, path = YAML(), workspace.root / "params.yaml"
    sentinel = workspace.root / "kept/inputs/file"
    yaml.dump({"packs": {name: yaml.load(path)["packs"][PACK]}}, path)
    write_json(sentinel, "DVC deletes a stage's outputs first")
    (workspace.root / "data/build").mkdir()
    for command in (["refit"], ["preview", name], ["rollback", name], ["show", name]):
        assert workspace.run_cli(*command).status == 2
    with workspace.start("dvc", "repro") as dvc:
        assert "ERROR" in dvc.communicate()[1]
    assert sentinel.exists() and not list(workspace.root.rglob("ran"))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("at https://me:secret@host/api", "at https://host/api"),
        ("postgresql://me:se/cr@et@host/db", "postgresql://host/db"),
        (
            "postgresql://host/db?user=me&password=secret&a=1",
            "postgresql://host/db?user=me&password=***&a=1",
        ),
        ("sqlite:////home/me@work/mlflow.db", "sqlite:////home/me@work/mlflow.db"),
    ],
)
def test_credentials_are_redacted_from_a_url(url, expected):
    assert redact_credentials(url) == expected


@pytest.fixture
def http_401_server():
    """Yield the server's URL with credentials, and the Authorization headers that it receives."""
    headers = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            headers.add(self.headers["Authorization"])
            self.send_error(401)

        do_POST = do_PUT = do_GET

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://me:secret@127.0.0.1:{server.server_port}", headers
        server.shutdown()


def test_the_prefect_password_is_sent_to_the_server_and_not_printed(workspace, http_401_server):
    url, headers = http_401_server
    variables = {
        "PREFECT_API_URL": f"{url}/api",
        "PREFECT_HOME": str(workspace.root / "prefect"),
    }
    result = workspace.run("corrsteer", "refit", status=3, **variables)
    assert headers == {f"Basic {b64encode(b'me:secret').decode()}"}
    assert "401" in result.err and "secret" not in result.err and "Traceback" not in result.err


def test_a_failed_mlflow_upload_does_not_print_the_password(workspace, http_401_server):
    with pytest.raises(CorrSteerError, match="401") as raised, open_store(uri=http_401_server[0]):
        HttpArtifactRepository(http_401_server[0]).log_artifact(workspace.root / "rows.csv")
    assert "secret" not in str(raised.value)
