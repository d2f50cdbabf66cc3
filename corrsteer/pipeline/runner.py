"""Runs one stage in this process, on behalf of DVC."""

import os
from importlib import import_module
from pathlib import Path

from corrsteer.errors import CorrSteerError, InputError, TransientError
from corrsteer.pipeline.artifacts import BuildArtifacts
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.project import Project
from corrsteer.utils.io import write_json

# Names the file for the stage's error, since DVC reports only the exit status.
FAILURE_FILE_VARIABLE = "CORRSTEER_FAILURE_FILE"
# The exception class for each "kind" in that file. Subclasses precede their base class.
ERROR_KINDS = {
    "InputError": InputError,
    "TransientError": TransientError,
    "CorrSteerError": CorrSteerError,
}


def run_stage(project: Project, address: str) -> None:
    """Run the stage at `address`, which has DVC's syntax: `STAGE@PACK`."""
    stage, _, pack = address.rpartition(":")[2].partition("@")
    if stage not in STAGES or not pack:
        raise InputError(f'"{address}" is not STAGE@PACK. The stages are: {", ".join(STAGES)}.')
    try:
        import_module(f"corrsteer.pipeline.stages.{stage}").run_stage(BuildArtifacts(project, pack))
    except CorrSteerError as error:
        if failure_file := os.environ.get(FAILURE_FILE_VARIABLE):
            kind = next(kind for kind, cls in ERROR_KINDS.items() if isinstance(error, cls))
            write_json(Path(failure_file), {"kind": kind, "message": str(error)})
            raise SystemExit(error.exit_status) from error
        raise
