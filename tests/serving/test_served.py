"""The version as an MLflow model: in this process, over HTTP, and in a new environment."""

import itertools
import json
import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import pandas as pd
import psutil
import pytest
import torch
from mlflow.exceptions import MlflowException

import corrsteer
from corrsteer.errors import InputError
from corrsteer.evaluation.results import Evidence
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.serving.request_parsing import convert_to_builtins, extract_prompts
from corrsteer.utils.io import PACKAGE_DIRECTORY
from tests.environments import create_environment, install_wheel
from tests.projects import PACK, SCRIPTS
from tests.servers import find_free_port, run_server, wait_until
from tests.synthetic_model import build_synthetic_model
from tests.tiny_models import build_tiny_tokenizer

TEXT, HARD_TEXT = "w30 w31 w2 w4", "w30 w31 w2 w7"
CHAT = [{"role": "user", "content": TEXT}]
SERVING_CONFIG_KEYS = [
    *("follow", "follow_seconds", "root", "model_folder", "device", "dtype"),
    *("max_prompts", "max_prompt_tokens", "max_new_tokens", "max_body_bytes"),
]


def load_recorded_replies(workspace):
    """Return version 2's test prompts, and the replies that `evaluate` recorded."""
    evidence = Evidence.load(workspace.build_directory / "evidence")
    pairs = evidence.examples.merge(evidence.pack_answers, on="id")
    assert pairs["reply"].nunique() > 1
    return list(pairs["message"]), list(pairs["reply"])


def post_request(client, **body):
    response = client.post("/invocations", json=body)
    assert response.status_code == 200, response.text
    return response.json()["predictions"] if "predictions" in response.json() else response.json()


def find_version_directory(workspace):
    return next(workspace.project.store.parent.rglob("MLmodel")).parent


@pytest.fixture
def pyfunc(registry):
    mlflow.set_tracking_uri(build_sqlite_uri(registry.project.store))
    yield mlflow.pyfunc.load_model(f"models:/{PACK}@champion", model_config={"max_prompts": 8})
    mlflow.set_tracking_uri(None)


def test_model_generate_reproduces_the_recorded_replies(registry):
    prompts, replies = load_recorded_replies(registry)
    model, tokenizer = build_synthetic_model(), build_tiny_tokenizer()
    pack = corrsteer.load_pack(f"{PACK}/2")
    with pack.steer(model):
        output = model.generate(**pack.inputs(tokenizer, prompts), **pack.decoding)
    assert tokenizer.batch_decode(output[:, -1:]) == replies
    assert pack.generate(model, tokenizer, prompts) == replies


def test_the_loaded_model_takes_prompts_chats_and_parameters(pyfunc):
    table = pd.DataFrame({"prompt": [TEXT]})
    for request in (TEXT, [TEXT], table, {"text": TEXT}, CHAT, [CHAT], {"messages": CHAT}):
        assert pyfunc.predict(request) == ["green"]
    assert pyfunc.get_raw_model().dtype == torch.float32
    assert pyfunc.predict([TEXT, HARD_TEXT], {"scale": 2}) == ["green", "green"]
    assert pyfunc.predict(TEXT, {"scale": 0, "max_new_tokens": 3}) == ["dark dark dark"]
    assert len(set(pyfunc.predict([TEXT] * 8, {"temperature": 50.0, "max_new_tokens": 4}))) > 1


@pytest.mark.parametrize(
    ("prompts", "parameters", "message"),
    [
        ("w1 " * 300, {}, "may have 255 tokens"),
        ("x" * 10**6, {}, "too long"),
        ([TEXT] * 9, {}, "may hold 8 prompts"),
        (TEXT, {"max_new_tokens": 5000}, "from 1 to 1,024"),
        (TEXT, {"scale": float("nan")}, "scale must be"),
        (TEXT, {"temperature": -1.0}, "temperature must be"),
        ({"prompt": TEXT, "stream": True}, {}, "does not stream"),
        ([{"text": TEXT, "scale": 0}], {}, "Give it under params"),
        (pd.DataFrame({"text": [TEXT, None]}), {}, "is not a prompt"),
        ([7], {}, "is not a prompt"),
        ({"question": "a", "other": "b"}, {}, "Unexpected field 'question'"),
        ({"prompt": TEXT, "scael": 0}, {}, "Unexpected field 'scael'"),
        ({"inputs": [TEXT], "scale": 0}, {}, "Give it under params"),
        ({"prompt": TEXT, "params": {"scale": 0}}, {"scale": 2}, "scale has two values"),
        (pd.DataFrame({"text": [TEXT], "strength": [0]}), {}, "Unexpected field 'strength'"),
        ([{"role": "assistant", "content": "a"}], {}, "the last of them the user's"),
    ],
    ids=range(16),
)
def test_an_invalid_request_is_rejected_with_the_cause(pyfunc, prompts, parameters, message):
    with pytest.raises(MlflowException, match=message) as caught:
        pyfunc.predict(prompts, parameters)
    assert caught.value.get_http_status_code() == 400


def test_a_request_may_fill_several_fields():
    row, fields = {"q": "Which?", "options": ["a", "b"]}, ["q", "options", "letters"]
    by_column = {name: [value] * 2 for name, value in row.items()}
    assert extract_prompts(row, fields, 2) == [row]
    for inputs in (by_column, convert_to_builtins(pd.DataFrame(by_column))):
        assert extract_prompts(inputs, fields, 2) == [row] * 2
    with pytest.raises(InputError, match="Unexpected field 'hint' in a prompt"):
        extract_prompts([row | {"hint": "b"}], fields, 2)


def test_a_version_lists_every_key_that_the_served_model_reads(two_versions):
    flavors = mlflow.models.Model.load(find_version_directory(two_versions)).flavors
    assert set(flavors["python_function"]["config"]) == set(SERVING_CONFIG_KEYS)


def test_mlflow_serves_a_version_from_its_requirements_and_bundled_code(registry, tmp_path):
    directory = find_version_directory(registry)
    environment_files = [
        directory / name for name in ("requirements.txt", "conda.yaml", "python_env.yaml")
    ]
    assert not any("corrsteer" in path.read_text().lower() for path in environment_files)
    python = create_environment(tmp_path / "new", environment_files[0].read_text().split())
    assert subprocess.run([python, "-c", "import corrsteer"], capture_output=True).returncode
    launcher = python.with_name("uvicorn")
    launcher.write_text(f"#!{python}\nimport uvicorn\nuvicorn.main()")
    launcher.chmod(0o755)

    port, (prompts, replies) = find_free_port(), load_recorded_replies(registry)
    command = [python, "-m", "mlflow", "models", "serve", "-m", f"models:/{PACK}/2", "-p", port]
    environment = os.environ | {
        "MLFLOW_TRACKING_URI": build_sqlite_uri(registry.project.store),
        "PATH": f"{python.parent}:/bin",
    }
    with run_server(
        [*command, "--env-manager", "local"], port, env=environment, cwd=tmp_path
    ) as client:
        assert post_request(client, inputs=prompts) == replies
        assert post_request(client, messages=CHAT) == post_request(client, prompt=TEXT) == ["green"]
        assert post_request(client, inputs={"messages": CHAT}, params={"scale": 0}) == ["dark"]
        assert post_request(client, prompt=TEXT, params={"scale": 0}) == ["dark"]
        assert post_request(client, dataframe_records=[{"messages": CHAT}]) == ["green"]
        assert post_request(client, messages=CHAT, scale=0, max_tokens=2) == ["dark dark"]
        misspelt = client.post("/invocations", json={"prompt": TEXT, "scael": 0})
        assert misspelt.status_code == 400


def test_concurrent_clients_get_sequential_answers_during_a_promotion(registry):
    model, tokenizer, port = build_synthetic_model(), build_tiny_tokenizer(), find_free_port()
    requests = list(itertools.product([TEXT, HARD_TEXT, "w1 w6", "w3 w5"], [0, 0.3, 1, 2]))
    sequential_answers = [
        {key: pack.generate(model, tokenizer, *key, max_new_tokens=3) for key in requests}
        for pack in (corrsteer.load_pack(f"{PACK}/{version}") for version in (1, 2))
    ]
    assert sequential_answers[0] != sequential_answers[1]
    received, stop_event = {key: [] for key in requests}, threading.Event()

    def request_until_stopped(key):
        while not stop_event.is_set():
            received[key].append(
                post_request(client, inputs=key[0], params={"scale": key[1], "max_new_tokens": 3})
            )

    def has_received_version(version):
        failed = any(future.done() for future in futures)
        return failed or all(
            received[key][-2:] == [sequential_answers[version][key]] * 2 for key in requests
        )

    command = [SCRIPTS / "corrsteer", "serve", PACK, "--port", port]
    environment = os.environ | {"CORRSTEER_FOLLOW_SECONDS": "0.2"}
    with run_server(command, port, env=environment) as client, ThreadPoolExecutor(16) as pool:
        sockets = psutil.Process(client.process.pid).net_connections()
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        futures = [pool.submit(request_until_stopped, key) for key in requests]
        try:
            wait_until(lambda: has_received_version(0))
            assert registry.run_cli("promote", f"{PACK}/2").status == 0
            wait_until(lambda: has_received_version(1))
        finally:
            stop_event.set()
        rejected = client.post("/invocations", json={"message": TEXT})
        assert rejected.status_code == 400 and "For example" in rejected.text
        client.log.seek(0)
        assert re.findall(r"is now (\S+)\.", client.log.read()) == [f"{PACK}/1", f"{PACK}/2"]
    assert [future.exception() for future in futures] == [None] * 16
    for key, answers in received.items():
        distinct_answers = [answer for answer, _ in itertools.groupby(answers)]
        assert distinct_answers in (
            [sequential_answers[0][key], sequential_answers[1][key]],
            [sequential_answers[1][key]],
        )


def test_the_documented_serving_install_steers_and_verifies(
    registry, synthetic_directory, tmp_path
):
    page = (PACKAGE_DIRECTORY.parent / "docs/production.md").read_text()
    requirements = re.search(r"^pip install (torch[^#\n]*)", page, re.MULTILINE)[1].split()
    python = create_environment(tmp_path / "slim", requirements)
    install_wheel(python)
    code = """
import corrsteer, importlib.util, json, sys, transformers as hf
import corrsteer.registry.downloads
model, tokenizer = (kind.from_pretrained(sys.argv[2]) for kind in (hf.AutoModelForCausalLM, hf.AutoTokenizer))
installed = [name for name in ("dvc", "prefect", "pandas", "sae_lens") if importlib.util.find_spec(name)]
print(json.dumps([installed, corrsteer.load_pack(sys.argv[1]).generate(model, tokenizer, sys.argv[3])]))
"""  # noqa: E501
    directory = find_version_directory(registry)
    output = subprocess.check_output(
        [python, "-c", code, directory, synthetic_directory / "model", TEXT]
    )
    assert json.loads(output) == [[], ["green"]]
    command = [Path(python).with_name("corrsteer"), "verify", directory, "--json"]
    assert json.loads(subprocess.check_output(command))["ok"]
