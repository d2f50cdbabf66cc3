"""As a library, CorrSteer changes no global state. Its own processes disable telemetry."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants as hub_constants

from corrsteer.registry.serving_config import ServingConfig
from corrsteer.registry.sqlite import build_sqlite_uri
from corrsteer.serving.backends import TransformersBackend
from corrsteer.serving.model import ServedModel
from corrsteer.utils.privacy import TELEMETRY_OPT_OUT
from tests.projects import PACK

# The libraries' own imports and first calls come before the baseline. MLflow's telemetry client is
# replaced by a recorder, so that nothing is sent.
HOST_PROGRAM = """
import json, logging, os, sys, warnings
import mlflow, mlflow.telemetry.track, transformers
from mlflow.telemetry.client import _set_telemetry_client
from unittest import mock

reference, model_directory = sys.argv[1:]
_set_telemetry_client(telemetry := mock.Mock(config=None, info={"session_id": "0"}))
mlflow.telemetry.track.is_telemetry_disabled = lambda: False
client = mlflow.MlflowClient()
client.create_experiment("the host's"), client.search_registered_models()
assert telemetry.add_record.call_count == 1
model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
logger_names = ["", *logging.root.manager.loggerDict, "mlflow.store"]

def get_global_state():
    loggers = map(logging.getLogger, logger_names)
    return {
        "environment": dict(os.environ),
        "loggers": {log.name: [log.level, log.propagate, len(log.handlers)] for log in loggers},
        "warnings": repr(warnings.filters),
        "progress_bars": transformers.logging.is_progress_bar_enabled(),
        "telemetry_records": telemetry.add_record.call_count,
    }

before = get_global_state()
import corrsteer
corrsteer.load_pack(reference).generate(model, tokenizer, "w1")
corrsteer.follow(reference, model).close()
mlflow.pyfunc.load_model(reference).predict(["w1"])
print(json.dumps([before, get_global_state()]))
"""


def run_python(code, *arguments, **variables):
    """Run `code` without the variables that the test process has set, and parse its output."""
    environment = {k: v for k, v in os.environ.items() if k not in TELEMETRY_OPT_OUT}
    command = [sys.executable, "-c", code, *arguments]
    return json.loads(subprocess.check_output(command, env=environment | variables))


def test_loading_and_following_change_no_global_state_and_report_nothing(
    registry, synthetic_directory
):
    before, after = run_python(
        HOST_PROGRAM,
        f"models:/{PACK}@champion",
        synthetic_directory / "model",
        MLFLOW_TRACKING_URI=build_sqlite_uri(registry.project.store),
    )
    assert after == before


@pytest.mark.parametrize("package", ["corrsteer.cli", "corrsteer.refit"])
def test_an_entry_point_disables_telemetry_before_importing_a_library(package):
    code = f"import json, os, sys, {package}; print(json.dumps([dict(os.environ), [*sys.modules]]))"
    environment, modules = run_python(code)
    assert environment.items() >= TELEMETRY_OPT_OUT.items()
    assert {"mlflow", "prefect", "dvc", "huggingface_hub"}.isdisjoint(modules)


def test_hub_telemetry_is_disabled_only_while_the_served_model_loads(two_versions, monkeypatch):
    settings_during_load = []

    class RecordingBackend(TransformersBackend):
        def __init__(self, *arguments):
            settings_during_load.append(hub_constants.HF_HUB_DISABLE_TELEMETRY)
            super().__init__(*arguments)

    monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_TELEMETRY", False)
    pack_directory = two_versions.build_directory / "pack"
    ServedModel(pack_directory, ServingConfig(), backend_class=RecordingBackend)
    assert settings_during_load == [True] and hub_constants.HF_HUB_DISABLE_TELEMETRY is False
