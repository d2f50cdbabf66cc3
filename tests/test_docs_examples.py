"""Extracts the code blocks from the docs and runs them on the synthetic model."""

import os
import re
import shlex
import subprocess
import sys
from unittest import mock

import mlflow
import pytest
import torch
import typer
from ruamel.yaml import YAML

import corrsteer
from corrsteer.cli.app import app
from corrsteer.config.loading import parse_pack
from corrsteer.data import benchmark_catalog
from corrsteer.features import selectors
from corrsteer.graders import registry as graders
from corrsteer.models.sites import Site
from corrsteer.pack.pack import save_pack
from corrsteer.pack.schemas import read_features
from corrsteer.registry.client import open_store
from corrsteer.registry.references import resolve_version
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.steering.interventions import INTERVENTION_TYPES
from corrsteer.utils.io import read_json
from tests.packs import make_pack
from tests.projects import PACK, ProjectFixture
from tests.sources import copy_package
from tests.synthetic_model import build_synthetic_model, build_synthetic_rows, write_rows
from tests.test_docs import PAGES, ROOT
from tests.tiny_models import build_random_arm, build_tiny_model, build_tiny_tokenizer

CONTRIBUTING = ROOT / "docs/contributing.md"
# The examples of contributing.md have dedicated tests, and api.md contains only signatures.
USER_PAGES = [page for page in PAGES if page not in (CONTRIBUTING, ROOT / "docs/api.md")]
# These commands take minutes, never exit, or need a second champion. Other modules test them.
PARSE_ONLY_COMMANDS = {"refit", "serve", "up", "study", "rollback"}
PROMPT = "w30 w31 w2 w4"


def extract_blocks(language, pages=USER_PAGES):
    fence = re.compile(rf"^```(?:{language})\n(.*?)^```$|^```.*?^```$", re.MULTILINE | re.DOTALL)
    return [
        pytest.param(block, id=f"{page.stem}-{index}")
        for page in pages
        for index, block in enumerate(filter(None, fence.findall(page.read_text())), start=1)
    ]


def read_contributing_example(subject):
    section = CONTRIBUTING.read_text().partition(f"## Adding {subject}\n")[2]
    return re.search(r"^```\w+\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)[1]


@pytest.fixture(scope="module")
def promoted_project(tmp_path_factory, synthetic_directory, empty_store):
    root = tmp_path_factory.mktemp("docs") / "p"
    workspace = ProjectFixture.create(
        root, synthetic_directory, build_synthetic_rows(300), empty_store
    )
    workspace.update_settings({"saes.layers": [1]})  # llama.cpp cannot steer layer 0.
    workspace.build()
    workspace.run_gate()
    return workspace


@pytest.mark.filterwarnings("error:.*steered nothing")
@pytest.mark.parametrize(
    "code", [block for block in extract_blocks("python") if "lm_eval" not in block.values[0]]
)
def test_python_example_runs(promoted_project, monkeypatch, code):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", build_sqlite_uri(promoted_project.project.store))
    pack = corrsteer.load_pack(PACK)
    namespace = dict.fromkeys(["pack", "routing", "safety"], pack)
    namespace |= dict.fromkeys(["texts", "prompts"], (PROMPT,))
    namespace |= {"corrsteer": corrsteer, "mlflow": mlflow}
    namespace |= {"model": build_synthetic_model(), "tokenizer": build_tiny_tokenizer()}
    # Replace each `...` body with a three-row generation, so that its steering is exercised.
    generate = "output = model.generate(**pack.inputs(tokenizer, texts * 3), **pack.decoding)"
    code = re.sub(r"(?m)^    \.\.\.", f"    {generate}", code)
    exec(re.sub(r"models:/\w+", f"models:/{PACK}", code), namespace)
    if "answers" in namespace:
        assert namespace["answers"] == ["green"]
    if "output" in namespace:
        assert "green" in namespace["tokenizer"].decode(namespace["output"][0])
    if "champion" in namespace:
        with namespace["champion"]:
            assert namespace["answer"](PROMPT) == ["green"]


@pytest.mark.parametrize("text", extract_blocks("yaml"))
def test_yaml_example_is_valid(tmp_path, text):
    settings = YAML(typ="safe").load(text)
    (settings,) = settings["packs"].values() if "packs" in settings else [settings]
    task = {"data": "rows.csv", "prompt": "{text}", "answer": "colour"}
    if "benchmark" in settings.get("task", {}):
        task = {}
    elif "over-refusal" in settings.get("guards", {}):
        task["grader"] = "refusal"
    pack = {
        "model": {"id": "m"} | settings.get("model", {}),
        "task": task | settings.get("task", {}),
    }
    parse_pack(PACK, settings | pack, tmp_path)


@pytest.mark.parametrize(
    "script", [block for block in extract_blocks("sh|", PAGES) if "corrsteer " in block.values[0]]
)
def test_shell_example_succeeds(promoted_project, synthetic_directory, tmp_path, script):
    commands = typer.main.get_command(app).commands
    for line in re.findall(r"(?:^|&& )corrsteer (.*)", script.replace("\\\n", ""), re.MULTILINE):
        name, *arguments = shlex.split(line, comments=True)
        parameters = commands[name].make_context(name, list(arguments)).params
        if name == "init" and parameters["prompt_column"]:
            header = (parameters["prompt_column"], parameters["answer_column"] or "product")
            write_rows(tmp_path / parameters["data"], build_synthetic_rows(300), header)
            result = ProjectFixture(tmp_path).run_cli(
                name, *arguments, "--model", synthetic_directory / "model"
            )
        elif name not in {"init", *PARSE_ONLY_COMMANDS}:
            result = promoted_project.run_cli(
                name, *(re.sub("^(routing|tickets)", PACK, a) for a in arguments)
            )
        else:
            continue
        assert result.status == 0, result.out + result.err


def test_example_benchmark_grader_and_selector_build_pack(workspace, tmp_path, monkeypatch):
    benchmark, grader, selector = map(
        read_contributing_example, ["a benchmark", "a grader", "a selector"]
    )
    (tmp_path / "capitals.yaml").write_text(benchmark)
    monkeypatch.setattr(benchmark_catalog, "CATALOG_DIRECTORY", tmp_path)
    write_rows(workspace.root / "capitals.csv", build_synthetic_rows(300), ("country", "capital"))
    task = {"benchmark": "capitals", "data": "capitals.csv", "grader": "prefix", "chat": False}
    # The synthetic model's vocabulary lacks the words of the benchmark's prompt.
    overrides = {"prompt": "{country}", "opener": " ", "max_new_tokens": 1}
    workspace.update_settings({"task": task | overrides, "selector": "firing"})
    with mock.patch.dict(graders.GRADERS), mock.patch.dict(selectors.SELECTORS):
        exec(grader, dict(vars(graders)))
        exec(selector, dict(vars(selectors)))
        workspace.build("evaluate")
    pack = corrsteer.load_pack(workspace.build_directory / "pack")
    assert pack.manifest.grading.grader == "prefix"
    assert set(read_features(workspace.build_directory / "pack")["chosen_by"]) == {"firing"}
    assert read_json(workspace.build_directory / "metrics/evaluate.json")["steered"] == 1


def test_example_fitting_method_in_one_file_builds_registered_pack(workspace, tmp_path):
    workspace.update_settings({"variants": ["K"], "top_k.count": 1})
    # The subprocess imports the copied package from its working directory.
    code = (
        "import sys, pathlib; from tests.projects import ProjectFixture; "
        "ProjectFixture(pathlib.Path(sys.argv[1])).build()"
    )
    with copy_package(tmp_path / "source") as package:
        method_path = package / "methods/variants/top_k.py"
        method_path.write_text(read_contributing_example("a fitting method"))
        subprocess.run(
            [sys.executable, "-c", code, workspace.root],
            cwd=package.parent,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            check=True,
        )
    pack = corrsteer.load_pack(workspace.build_directory / "pack")
    assert pack.manifest.variant == "K"
    assert list(read_features(workspace.build_directory / "pack")["chosen_by"]) == ["top_k"]
    assert read_json(workspace.build_directory / "metrics/evaluate.json")["steered"] == 1
    with open_store(workspace.project) as store:
        assert resolve_version(store, f"{PACK}/1").tags["variant"] == "K"
    trials = read_json(workspace.build_directory / "plots/trials.json")
    assert [trial["scale"] for trial in trials] == [0.1, 0.3, 1, 2]


def test_example_intervention_removes_direction_from_hidden_state(tmp_path):
    site, model, block_inputs = Site(1), build_tiny_model(), []
    vectors = build_random_arm([site])
    additive_pack = make_pack(tmp_path, vectors)
    with mock.patch.dict(INTERVENTION_TYPES):
        exec(read_contributing_example("an intervention type"), {})
        intervention = INTERVENTION_TYPES["ablation"]({str(site): vectors[site]})
        save_pack(tmp_path, additive_pack.manifest, intervention, additive_pack.features)
        pack = corrsteer.load_pack(tmp_path)
    model.model.layers[2].register_forward_pre_hook(lambda _, args: block_inputs.append(args[0]))
    for scale in (0, 1):
        with pack.steer(model, scale):
            model(torch.tensor([[1, 7, 10]]))
    unsteered, steered = (abs(state[0, -1] @ vectors[site]) for state in block_inputs)
    assert steered < unsteered / 1000


def test_example_serving_backend_handles_request(promoted_project, caplog):
    namespace = {"pack_directory": promoted_project.build_directory / "pack"}
    exec(read_contributing_example("a serving backend"), namespace)
    with caplog.at_level("INFO", logger="latency"):
        assert namespace["served_model"].predict([PROMPT]) == ["green"]
    assert "prompt_count=1" in caplog.text
