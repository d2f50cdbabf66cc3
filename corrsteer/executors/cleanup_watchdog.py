"""Cleans up a local Ray cluster even if its parent process is killed.

Otherwise Ray's two agents run for another minute, and its copies of the model stay on disk.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def start_cleanup_watchdog(directory: str, process_ids: list[int]) -> Iterator[None]:
    """Kill `process_ids` and delete `directory` when the block or this process exits."""
    command = [sys.executable, "-P", __file__, directory, *map(str, process_ids)]
    # A new session, so that signals to this process group do not reach it.
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        yield


def _clean_up_on_eof(directory: str, *process_ids: str) -> None:
    # Create the handles now, so that psutil can detect a reused process id later.
    processes = []
    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(process_id)))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    _clean_up_on_eof(*sys.argv[1:])
