"""Counts a pack's attempts at the gate, from its history."""

from collections.abc import Sequence

from corrsteer.gate.attempts import AttemptForecast
from corrsteer.registry.event_log import Event

# The growth of the test split is estimated from this many recent attempts.
GROWTH_WINDOW = 7


def count_attempts(
    events: Sequence[Event], version: int, test_hash: str, test_size: int
) -> tuple[int, AttemptForecast]:
    """Return the attempt number of `version` on the test split `test_hash`, and the next one.

    The same version on other test rows is another attempt, unless it is the champion: that
    keeps the number at which it was last a challenger.
    """
    champion, attempts = _replay_attempts(events)
    challenges = [event for event, was_champion in attempts if not was_champion]
    numbers = [
        number
        for number, event in enumerate(challenges, 1)
        if event.version == version and (event.test_hash == test_hash or version == champion)
    ]
    sizes = [event.test_size for event in challenges]
    if not numbers:
        sizes.append(test_size)
    recent = sizes[-GROWTH_WINDOW:]
    growth = max(0, recent[-1] - recent[0]) / max(1, len(recent) - 1)
    return numbers[-1] if numbers else len(sizes), AttemptForecast(len(sizes) + 1, growth)


def is_recorded(events: Sequence[Event], version: int, test_hash: str) -> bool:
    """Whether `events` has an attempt of `version` on this test split, in its current role."""
    champion, attempts = _replay_attempts(events)
    return any(
        version == champion or not was_champion
        for event, was_champion in attempts
        if (event.version, event.test_hash) == (version, test_hash)
    )


def _replay_attempts(events: Sequence[Event]) -> tuple[int | None, list[tuple[Event, bool]]]:
    """Return the current champion, and each attempt with whether its version was champion then."""
    champion, attempts = None, []
    for event in events:
        if event.action == "attempt":
            attempts.append((event, event.version == champion))
        else:
            champion = event.version
    return champion, attempts
