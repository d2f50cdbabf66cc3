"""Runs one stage through DVC's command line, and locks the project during a build."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from corrsteer.errors import CorrSteerError, TransientError
from corrsteer.pipeline.dvc_recovery import repair_dvc_state
from corrsteer.pipeline.processes import start_subprocess
from corrsteer.pipeline.runner import ERROR_KINDS, FAILURE_FILE_VARIABLE
from corrsteer.pipeline.stage_inputs import STAGES
from corrsteer.project import Project
from corrsteer.utils.console import BAR_LINE, print_status
from corrsteer.utils.io import read_json

# Hints and status lines that DVC repeats for every stage.
IGNORED_LINE_PATTERN = re.compile(
    r"^(> corrsteer |Use `dvc push`|To track the changes|To enable auto staging"
    r"|\s+git add |\s+dvc config |(Updating|Generating) lock file|Data and pipelines are up to date"
    r"|Stage '.*' (didn't change|is cached)|ERROR: failed to reproduce .* exited with"
    r"|WARNING: Process .* had been killed|\s*$)"
)
STAGE_START_PREFIX = "Running stage"
ERROR_FOOTER = "Having any troubles?"
LOCK_ERROR_PATTERN = re.compile(r"is busy|Unable to acquire lock")


def reproduce_stage(project: Project, stage: str, pack: str, log: Callable[[str], None]) -> bool:
    """Reproduce `stage`. Return whether it ran, rather than being up to date or cached."""
    status, lines = _run_dvc(project, f"{stage}@{pack}", log)
    if status and (repairs := list(repair_dvc_state(project, "\n".join(lines)))):
        log(" ".join(repairs))
        status, lines = _run_dvc(project, f"{stage}@{pack}", log)
    if status:
        last_lines = "\n".join([line for line in lines if line and ERROR_FOOTER not in line][-5:])
        is_locked = any(map(LOCK_ERROR_PATTERN.search, lines))
        error_class = TransientError if is_locked else CorrSteerError
        raise error_class(f"The {stage} stage of {pack} failed:\n{last_lines}")
    return any(line.startswith(STAGE_START_PREFIX) for line in lines)


def _run_dvc(project: Project, address: str, log: Callable[[str], None]) -> tuple[int, list[str]]:
    """Return DVC's exit status and output lines. Raise the error that the stage reports, if any."""
    # Deleting this directory also deletes the temporary files of a stage that was killed.
    with tempfile.TemporaryDirectory() as directory:
        failure_path = Path(directory) / "failure.json"
        with start_subprocess(
            [sys.executable, "-P", "-m", "dvc", "repro", "--single-item", address],
            project.root,
            {FAILURE_FILE_VARIABLE: str(failure_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            lines = []
            for line in process.stdout or ():
                lines.append(line.rstrip())
                if line.startswith(STAGE_START_PREFIX):
                    log(_format_heading(address))
                elif not (
                    IGNORED_LINE_PATTERN.match(line) or ERROR_FOOTER in line or _is_redrawn(lines)
                ):
                    log(lines[-1])
            status = process.wait()
        if failure_path.is_file():
            failure = read_json(failure_path)
            raise ERROR_KINDS[failure["kind"]](failure["message"])
    return status, lines


def _format_heading(address: str) -> str:
    stage, _, pack = address.partition("@")
    return f"{pack}: {stage}, stage {STAGES.index(stage) + 1} of {len(STAGES)}"


def _is_redrawn(lines: list[str]) -> bool:
    """Return whether the last line repeats a progress bar, as tqdm does when it closes."""
    return bool(BAR_LINE.search(lines[-1])) and lines[-2:-1] == lines[-1:]


def acquire_project_lock(project: Project) -> AbstractContextManager[object]:
    """Serialize refits and studies, which share dvc.lock and the machine's memory."""
    project.cache.mkdir(parents=True, exist_ok=True)
    lock = FileLock(project.cache / "refit.lock")
    try:
        return lock.acquire(blocking=False)
    except Timeout:
        print_status("Another refit or a study is running in this project. Waiting for it to end.")
        return lock.acquire()
