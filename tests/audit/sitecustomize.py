"""Imported at startup when this directory is on PYTHONPATH. See `tests/auditing.py`."""

import contextlib
import json
import os
import sys

LOG = os.open(os.environ["CORRSTEER_AUDIT_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
# For each audit event: its kind in the log, and a function from its arguments to its target.
EVENTS = {
    "socket.connect": ("host", lambda _, address: address),
    "socket.sendto": ("host", lambda _, address: address),
    "socket.sendmsg": ("host", lambda _, address: address),
    "socket.getaddrinfo": ("host", lambda host, *_: host),
    "socket.gethostbyname": ("host", lambda host: host),
    "socket.gethostbyaddr": ("host", lambda host: host),
    "pickle.find_class": ("unpickled", lambda module, name: f"{module}.{name}"),
    "open": ("written", lambda path, _, flags: flags & WRITE_FLAGS and to_absolute_path(path)),
    "os.rename": ("written", lambda _source, path, *_: to_absolute_path(path)),
    "sqlite3.connect": ("written", lambda path: to_absolute_path(path)),
}
logged_events = set()


def to_absolute_path(path):
    return not isinstance(path, int) and os.path.abspath(path)  # noqa: PTH100


def log_event(kind, target):
    target = target[0] if isinstance(target, tuple) else target
    if target and (kind, target) not in logged_events:
        logged_events.add((kind, target))
        process = os.environ.get("DVC_STAGE") or " ".join(sys.orig_argv[1:4])
        with contextlib.suppress(OSError):  # A fault injection test fills the disk.
            os.write(LOG, f"{json.dumps([kind, os.fsdecode(target), process])}\n".encode())


def handle_audit_event(event, arguments):
    if event in EVENTS:
        kind, target = EVENTS[event]
        log_event(kind, target(*arguments))


log_event("process", "python")
sys.addaudithook(handle_audit_event)
