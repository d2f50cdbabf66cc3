"""The requests that `corrsteer serve` accepts and rejects, over a real connection."""

import http.client
import json
import shutil
import threading
import tracemalloc

import httpx
import mlflow
import pandas as pd
import pytest
import transformers as hf
import uvicorn

from corrsteer.errors import InputError
from corrsteer.models.identity import find_model
from corrsteer.models.sites import Site
from corrsteer.project import Project
from corrsteer.registry.serving_config import ServingConfig
from corrsteer.serving.model import ServedModel
from corrsteer.serving.server import create_app, open_listener
from tests.packs import make_pack
from tests.servers import wait_until
from tests.tiny_models import HIDDEN_SIZE, LLAMA_LIKE, build_random_arm, build_tiny_tokenizer

TEXT = "w30 w31 w2 w4"
CHAT = [{"role": "user", "content": TEXT}]
TEXT_PART = {"type": "text", "text": TEXT}
STEERED, UNSTEERED = "green", "dark"
MAX_BODY_BYTES = 200_000
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"


@pytest.fixture(scope="module")
def served(two_versions):
    return ServedModel(
        two_versions.build_directory / "pack", ServingConfig(max_body_bytes=MAX_BODY_BYTES)
    )


@pytest.fixture(scope="module")
def client(served):
    server = uvicorn.Server(uvicorn.Config(create_app(served), log_config=None))
    with open_listener("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        wait_until(lambda: server.started)
        with httpx.Client(base_url=base_url, timeout=60, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


def post_body(client, content, content_type=JSON):
    return client.post("/invocations", content=content, headers={"Content-Type": content_type})


def assert_rejected(response, message):
    assert response.status_code == 400, response.text
    assert message in response.json()["message"]
    assert len(response.content) < 1000 and "Traceback" not in response.text


@pytest.mark.parametrize(
    "request_body",
    [
        {"inputs": TEXT},
        {"inputs": [TEXT]},
        {"inputs": [{"text": TEXT}]},
        {"inputs": {"text": [TEXT]}},
        {"inputs": [CHAT]},
        {"inputs": {"messages": CHAT}},
        {"instances": [{"prompt": TEXT}]},
        {"dataframe_records": [{"any name": TEXT}]},
        {"dataframe_records": [{"messages": CHAT}]},
        {"dataframe_split": {"columns": ["text"], "data": [[TEXT]], "index": [7]}},
        {"dataframe_split": {"data": [[TEXT]]}},
    ],
    ids=json.dumps,
)
def test_each_mlflow_input_format_is_answered_under_predictions(client, request_body):
    for parameters, expected in (({}, STEERED), ({"params": {"scale": 0}}, UNSTEERED)):
        response = client.post("/invocations", json=request_body | parameters)
        assert response.json() == {"predictions": [expected]}


@pytest.mark.parametrize(
    ("request_body", "expected"),
    [
        ({"prompt": TEXT}, [STEERED]),
        ({"prompt": [TEXT, TEXT], "scale": 0}, [UNSTEERED] * 2),
        ({"prompt": TEXT, "params": {"scale": 0}, "stream": False}, [UNSTEERED]),
        ({"input": TEXT, "temperature": None, "raw": True}, [STEERED]),
        ({"messages": CHAT, "scale": 0, "max_tokens": 2}, ["dark dark"]),
        ({"messages": CHAT, "scale": 0, "max_completion_tokens": 2}, ["dark dark"]),
        ({"messages": [{"role": "user", "content": [TEXT_PART]}]}, [STEERED]),
    ],
    ids=json.dumps,
)
def test_a_prompt_or_chat_with_inline_parameters_gets_a_list(client, request_body, expected):
    assert client.post("/invocations", json=request_body).json() == expected


def test_csv_and_parquet_bodies_are_answered(client):
    table = pd.DataFrame({"question": [TEXT] * 2}, index=[5, 9])
    bodies = {f"{CSV}; charset=UTF-8": table.to_csv(index=False), PARQUET: table.to_parquet()}
    for content_type, body in bodies.items():
        assert post_body(client, body, content_type).json() == {"predictions": [STEERED] * 2}


def test_the_health_and_version_routes_answer_as_mlflows_do(client):
    assert [client.get(path).status_code for path in ("/ping", "/health")] == [200, 200]
    assert client.get("/version").text == mlflow.__version__


@pytest.mark.parametrize("content_type", ["text/plain", "", f"{JSON}; charset=latin-1"])
def test_an_unsupported_content_type_gets_415(client, content_type):
    assert post_body(client, json.dumps({"prompt": TEXT}), content_type).status_code == 415


@pytest.mark.parametrize(
    ("request_body", "message"),
    [
        ({"inputs": [TEXT], "scale": 0}, "Give it under params"),
        ({"inputs": [TEXT], "max_tokens": 2}, '"params": {"max_new_tokens"'),
        ({"inputs": [TEXT], "parameters": {"scale": 0}}, "'parameters'"),
        ({"inputs": [TEXT], "params": {"scael": 0}}, "'scael' in params"),
        ({"inputs": [TEXT], "params": [0]}, "params must be an object"),
        ({"inputs": [TEXT], "instances": [TEXT]}, "'instances'"),
        ({"inputs": [TEXT], "prompt": TEXT}, "exactly one"),
        ({"inputs": [{"text": TEXT, "Scale": 0}]}, "'Scale'"),
        ({"inputs": [{"txet": TEXT}]}, "'txet'"),
        ({"inputs": {"messages": CHAT, "params": {"scale": 0}}}, "'params'"),
        ({"prompt": TEXT, "strength": 0}, "'strength'"),
        ({"prompt": {"text": TEXT, "scale": 0}}, "Give it under params"),
        ({"prompt": TEXT, "scale": 0, "params": {"scale": 1}}, "two values"),
        ({"prompt": TEXT, "max_tokens": 1, "max_new_tokens": 2}, "two values"),
        ({"prompt": TEXT, "scale": "0"}, "scale must be"),
        ({"prompt": TEXT, "scale": False}, "scale must be"),
        ({"prompt": TEXT, "params": {"raw": "false"}}, "raw must be"),
        ({"prompt": TEXT, "temperature": 10**400}, "temperature must be"),
        ({"prompt": TEXT, "max_tokens": 1.5}, "max_new_tokens must be"),
        ({"prompt": "\ud83d"}, "not valid Unicode"),
        ({"messages": [CHAT[0] | {"scale": 0}]}, "in a chat message"),
        ({"messages": [{"role": "user", "content": [TEXT_PART | {"raw": 1}]}]}, "in a text part"),
        ({"dataframe_records": [{"text": TEXT, "scael": 0}]}, "'scael'"),
        ({"dataframe_split": {"data": [[TEXT]], "scale": 0}}, "in dataframe_split"),
        ({"dataframe_split": {"columns": ["text"], "data": [[TEXT, 0]]}}, "has 2 cells"),
        ({"inputs": [TEXT], "k" * 50_000: 0}, "Unexpected field 'kkk"),
        ({"inputs": ["w1 " * 20_000]}, "too long"),
        ({"text": TEXT}, "For example"),
        ([TEXT], "must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_field_gets_400_with_the_cause(client, request_body, message):
    assert_rejected(post_body(client, json.dumps(request_body)), message)


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        ('{"inputs": ["' + "w1 " * 20_000, JSON, "not valid JSON"),
        (b'{"prompt": "\xff"}', JSON, "not valid JSON"),
        ('{"prompt": "w1", "scale": 0, "scale": 1}', JSON, "more than once"),
        ('{"prompt": ' * 5_000 + '"w1"' + "}" * 5_000, JSON, "nested too deeply"),
        (f"text,scale\n{TEXT},0\n", CSV, "Give it under params"),
        (f"text\n{TEXT}, and more\n", CSV, "has 2 cells"),
        ("", CSV, "with a header"),
        (b"PAR1", PARQUET, "not valid Parquet"),
        (pd.DataFrame({"text": ["x" * 100_000] * 9}).to_parquet(), PARQUET, "max_body_bytes"),
    ],
    ids=range(9),
)
def test_a_malformed_body_gets_400_and_is_not_echoed(client, body, content_type, message):
    assert_rejected(post_body(client, body, content_type), message)


def test_a_parameter_in_the_query_string_gets_400(client):
    assert_rejected(client.post("/invocations?scale=0", json={"prompt": TEXT}), "query string")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_oversized_body_is_rejected_before_it_is_complete(client, is_chunked):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    connection.putrequest("POST", "/invocations")
    connection.putheader("Content-Type", JSON)
    if is_chunked:
        connection.putheader("Transfer-Encoding", "chunked")
        connection.endheaders(b"%x\r\n%s\r\n" % (MAX_BODY_BYTES + 1, b" " * (MAX_BODY_BYTES + 1)))
    else:
        connection.putheader("Content-Length", MAX_BODY_BYTES + 1)
        connection.endheaders()
    response = connection.getresponse()
    assert response.status == 400 and b"max_body_bytes" in response.read()
    connection.close()


def test_one_long_text_among_many_short_ones_needs_little_memory(client):
    body = json.dumps({"inputs": ["x" * 40_000, *["y"] * 5_000]})
    tracemalloc.start()
    try:
        response = post_body(client, body)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_rejected(response, "max_prompts")
    assert peak_bytes < 10_000_000  # A fixed-width array would take 800 MB.


def test_a_model_failure_gets_500_without_its_details(client, served, monkeypatch):
    def raise_error(*_args, **_kwargs):
        raise RuntimeError("private detail")

    monkeypatch.setattr(served.get_raw_model(), "forward", raise_error)
    response = client.post("/invocations", json={"prompt": TEXT})
    assert response.status_code == 500 and "private detail" not in response.text


def test_a_changed_tokenizer_is_rejected_at_startup(two_versions, synthetic_directory, tmp_path):
    model_directory = shutil.copytree(synthetic_directory / "model", tmp_path / "model")
    tokenizer_path = model_directory / "tokenizer.json"
    tokenizer = json.loads(tokenizer_path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["w4"], vocabulary["w5"] = vocabulary["w5"], vocabulary["w4"]
    tokenizer_path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match="tokenizer"):
        ServedModel(
            two_versions.build_directory / "pack", ServingConfig(model_folder=str(model_directory))
        )


def test_a_longrope_prompt_past_the_original_context_is_rejected(tmp_path):
    factors = [1.0] * (HIDDEN_SIZE // LLAMA_LIKE["num_attention_heads"] // 2)
    config = hf.Phi3Config(
        **LLAMA_LIKE | {"max_position_embeddings": 256},
        original_max_position_embeddings=16,
        rope_parameters={"rope_type": "longrope", "short_factor": factors, "long_factor": factors},
    )
    for part in (hf.AutoModelForCausalLM.from_config(config), build_tiny_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    identity = find_model("model", None, Project(tmp_path)).identity
    make_pack(tmp_path / "pack", build_random_arm([Site(1)]), model=identity)
    served = ServedModel(tmp_path / "pack", ServingConfig(root=str(tmp_path)))
    assert len(served.answer_prompts("w1 " * 10, [])) == 1
    with pytest.raises(InputError, match="may have 15 tokens"):
        served.answer_prompts("w1 " * 20, [])
