"""Records the hosts that a command and its Python children contact, and what they unpickle.

    python CHECKOUT/tests/auditing.py corrsteer refit

It uses Python's audit events, so it misses native code such as the Hub's Xet client.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path


def build_audit_environment(log, python_path=None):
    """Return the environment variables with which every Python process writes to `log`."""
    directories = [str(Path(__file__).resolve().with_name("audit")), python_path]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, directories)),
        "CORRSTEER_AUDIT_LOG": str(log),
    }


def read_audit_log(log, kind):
    """Map each target of `kind` (`host`, `unpickled`, `written`, `process`) to its processes."""
    processes_by_target = defaultdict(set)
    for event_kind, target, process in map(json.loads, log.read_text().splitlines()):
        if event_kind == kind:
            processes_by_target[target].add(process)
    return dict(processes_by_target)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as file:
        variables = build_audit_environment(file.name, os.environ.get("PYTHONPATH"))
        status = subprocess.run(sys.argv[1:], env=os.environ | variables).returncode
        for kind in ("process", "host", "unpickled"):
            for target, processes in sorted(read_audit_log(Path(file.name), kind).items()):
                print(f"{kind} {target}: {', '.join(sorted(processes))}", file=sys.stderr)
    sys.exit(status)
