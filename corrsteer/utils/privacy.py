"""Disables third-party telemetry, and redacts credentials from messages."""

import os
import re

URI_CREDENTIALS = re.compile(r"://([^/\s]*|[^/\s:]*:\S*)@")
SECRET_QUERY_PARAMETER = re.compile(
    r"([?&;]\w*(?:password|pwd|token|secret)=)[^&\s]*", re.IGNORECASE
)
TELEMETRY_OPT_OUT = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "DVC_NO_ANALYTICS": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "DISABLE_SAFETENSORS_CONVERSION": "1",
    # The libraries' progress bars would overwrite CorrSteer's.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}


def disable_telemetry() -> None:
    """Set each unset variable of `TELEMETRY_OPT_OUT`. Call it before importing those libraries.

    Only for CorrSteer's own processes: library code must not change its host's environment.
    """
    for name, value in TELEMETRY_OPT_OUT.items():
        os.environ.setdefault(name, value)


def redact_credentials(text: str) -> str:
    """Remove each URI's username and password, and mask secrets in its query."""
    return SECRET_QUERY_PARAMETER.sub(r"\1***", URI_CREDENTIALS.sub("://", text))
