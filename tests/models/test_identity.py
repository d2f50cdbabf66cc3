import hashlib
import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from corrsteer.errors import CorrSteerError, InputError, ModelNotFoundError, TransientError
from corrsteer.models.identity import ModelIdentity, find_model, has_local_model_changed
from corrsteer.models.loading import load_model
from corrsteer.models.pretrained import load_tokenizer
from corrsteer.project import Project

COMMIT = "c" * 40
HUB_MODEL = ModelIdentity("owner/tiny", COMMIT, "", "llama", 3, 32)
UNRELATED_FILES = ["notes.txt", "all_results.json", "README.md", "optimizer.safetensors"]


@pytest.fixture
def project(synthetic_directory, tmp_path):
    shutil.copytree(synthetic_directory / "model", tmp_path / "model")
    return Project(tmp_path)


def get_identity(project):
    return find_model("model", None, project).identity


def compute_format_2_fingerprint(directory):
    hashes = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in directory.iterdir()
        if path.suffix in {".safetensors", ".json", ".jinja", ".model", ".txt"}
    }
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()


def test_unrelated_files_change_no_fingerprint(project):
    identity = get_identity(project)
    assert identity.fingerprint == compute_format_2_fingerprint(project.root / "model")
    for name in UNRELATED_FILES:
        (project.root / "model" / name).write_text("x")
    assert get_identity(project) == identity
    assert not has_local_model_changed(identity, project)


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "generation_config.json", "model.safetensors", "tokenizer.json"),
        *("tokenizer_config.json", "chat_template.jinja", "merges.txt", "added_tokens.json"),
        *("special_tokens_map.json", "tokenizer.model", "adapter_config.json"),
        *("additional_chat_templates/default.jinja", "adapter_model.bin", "source.spm"),
    ],
)
def test_a_changed_or_added_model_file_changes_the_fingerprint(project, name):
    identity = get_identity(project)
    path = project.root / "model" / name
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write(" ")
    assert get_identity(project).fingerprint != identity.fingerprint
    assert has_local_model_changed(identity, project)


def test_a_shard_of_any_name_is_covered_and_a_deleted_one_is_a_change(project):
    directory = project.root / "model"
    shard = (directory / "model.safetensors").rename(directory / "part_a.safetensors")
    index = {"weight_map": {"lm_head.weight": shard.name}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    identity = get_identity(project)
    assert identity.fingerprint == compute_format_2_fingerprint(directory)
    shard.unlink()
    assert has_local_model_changed(identity, project)


def test_a_format_2_fingerprint_that_covered_unrelated_files_still_matches(project):
    directory = project.root / "model"
    for name in UNRELATED_FILES:
        (directory / name).write_text("x")
    (directory / "source.spm").write_text("A model file that format 2 does not cover.")
    stored = get_identity(project).to_dict() | {
        "fingerprint": compute_format_2_fingerprint(directory)
    }
    identity = ModelIdentity.from_dict(stored, format_version=2)
    (directory / "later.txt").write_text("y")
    (directory / "notes.txt").touch()
    assert not has_local_model_changed(identity, project)
    (directory / "chat_template.jinja").write_text("other")
    assert has_local_model_changed(identity, project)


def test_a_missing_directory_raises_model_not_found(project):
    identity = get_identity(project)
    shutil.rmtree(project.root / "model")
    with pytest.raises(ModelNotFoundError, match="is not a directory"):
        load_model(identity, project.root)


class ModelHubHandler(BaseHTTPRequestHandler):
    """Serves the server's `files`, and answers its `failure` for anything else."""

    def do_GET(self):
        body = self.server.files.get(self.path.rpartition("/")[2])
        status, error_code = self.server.failure if body is None else (200, "")
        if status is None:
            return  # Closes the connection without a response.
        self.send_response(status)
        headers = {"X-Repo-Commit": COMMIT, "ETag": "e" * 40, "X-Error-Code": error_code}
        for name, value in (headers | {"Content-Length": str(len(body or b""))}).items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants, hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), ModelHubHandler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=int))
        server.files = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ((503, ""), TransientError),
        ((429, ""), TransientError),
        ((None, ""), TransientError),
        ((404, "RevisionNotFound"), ModelNotFoundError),
        ((401, "RepoNotFound"), InputError),
        ((403, "GatedRepo"), InputError),
    ],
)
def test_a_hub_failure_raises_the_matching_error_type(hub, tmp_path, failure, expected):
    hub.failure = failure
    for load in (
        lambda: find_model(HUB_MODEL.id, COMMIT, Project(tmp_path)),
        lambda: load_tokenizer(HUB_MODEL, tmp_path),
        lambda: load_model(HUB_MODEL, tmp_path),
    ):
        with pytest.raises(CorrSteerError, match="owner/tiny") as raised:
            load()
        assert raised.type is expected


@pytest.mark.parametrize(
    ("failure", "expected"), [((500, ""), TransientError), ((404, "EntryNotFound"), InputError)]
)
def test_a_failure_after_config_json_raises_the_matching_error_type(
    hub, synthetic_directory, tmp_path, failure, expected
):
    hub.files = {"config.json": (synthetic_directory / "model/config.json").read_bytes()}
    hub.failure = failure
    with pytest.raises(CorrSteerError) as raised:
        load_model(HUB_MODEL, tmp_path)
    assert raised.type is expected


def test_offline_mode_without_a_cached_model_is_a_transient_error(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(TransientError, match="HF_HUB_OFFLINE"):
        find_model(HUB_MODEL.id, None, Project(tmp_path))
    with pytest.raises(TransientError):
        load_model(HUB_MODEL, tmp_path)
