"""The events of a pack's history, and their stored format."""

import getpass
import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, Self, get_args

from corrsteer.registry.errors import RESTORE_ADVICE, RegistryUnavailableError

# "outside" records an alias change that was made directly in MLflow.
Action = Literal["attempt", "promote", "force", "resume", "rollback", "outside"]
MOVE_ACTIONS = frozenset(get_args(Action)) - {"attempt"}
EVENT_KEY_PREFIX = "event."
# Exactly the keys of release 0.1.0, which fails on any other key.
STORED_KEYS = (
    *("action", "version", "reason", "evidence_run", "test_hash", "test_size"),
    *("who", "when", "nonce"),
)


@dataclass(frozen=True)
class Event:
    action: Action
    version: int | None
    reason: str = ""
    evidence_run: str = ""
    test_hash: str = ""
    test_size: int = 0
    who: str = field(default_factory=getpass.getuser)
    when: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    # MLflow accepts an equal value twice, so no two events may be equal.
    nonce: str = field(default_factory=lambda: uuid.uuid4().hex)

    def to_json(self) -> str:
        return json.dumps({key: getattr(self, key) for key in STORED_KEYS}, ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse a stored event, ignoring keys that a later release added."""
        content = json.loads(text)
        return cls(**{key: content[key] for key in STORED_KEYS})


def parse_events(params: Mapping[str, str]) -> list[Event]:
    """Return the events in the parameters of a history run, oldest first."""
    events = []
    for key in sorted(key for key in params if key.startswith(EVENT_KEY_PREFIX)):
        try:
            events.append(Event.from_json(params[key]))
        except (ValueError, KeyError, TypeError) as error:
            raise RegistryUnavailableError(
                f"The parameter {key} of the history run is not a valid event ({error!r}). "
                f"To repair the history, {RESTORE_ADVICE}."
            ) from error
    return events
