"""Subprocesses that terminate when this process exits, even if it is killed."""

import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from corrsteer.project import get_scripts_directory

SHUTDOWN_TIMEOUT_SECONDS = 10
# Waits for EOF on stdin, which any exit of the parent causes, then kills the process group $0.
WATCHDOG_SCRIPT = 'read _; kill -s TERM -- "-$0" && sleep 2 && kill -s KILL -- "-$0"'


@contextmanager
def start_subprocess(
    command: Sequence[str], cwd: Path, environment: Mapping[str, str], **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Run `command` in a new session, and terminate its process group when the block exits."""
    # The scripts directory comes first, so that the virtual environment need not be active.
    search_path = [str(get_scripts_directory()), environment.get("PATH", os.environ.get("PATH"))]
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env={**os.environ, **environment, "PATH": os.pathsep.join(filter(None, search_path))},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        text=True,
        errors="replace",
        **options,
    )
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", WATCHDOG_SCRIPT, str(process.pid)],
        env={"PATH": os.defpath},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    with process, watchdog:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            watchdog.kill()
