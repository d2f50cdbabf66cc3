"""A pack's history: every gate attempt and every change of the champion.

Aliases have no compare-and-set, but a run's parameters can be written only once. So event n is
parameter n of one run, and MLflow rejects the second of two writers of that parameter.
"""

import time
from collections.abc import Callable
from itertools import pairwise

from mlflow.entities import Run
from mlflow.exceptions import MlflowException

from corrsteer.errors import TransientError
from corrsteer.registry.client import RegistryClient, retry_on_insert_conflict
from corrsteer.registry.errors import RESTORE_ADVICE, MissingArtifactError
from corrsteer.registry.events import EVENT_KEY_PREFIX, MOVE_ACTIONS, parse_events
from corrsteer.registry.events import Action as Action
from corrsteer.registry.events import Event as Event
from corrsteer.registry.identity import check_registry, get_recorded_rollbacks, update_record
from corrsteer.registry.project_record import PackRecord
from corrsteer.registry.runs import check_run_active, find_run, set_run_tag
from corrsteer.registry.versions import CHAMPION, EVENT_LOG_TAG, HASH_TAG, list_versions

APPLIED_TAG = "corrsteer.applied_events"
# A slow writer may set the alias to a superseded champion, and corrects it within this delay.
ALIAS_RECHECK_DELAY_SECONDS = 2
# Each conflict is another writer's progress, so this bounds the events written meanwhile.
MAX_WRITE_ATTEMPTS = 30


class WriteConflictError(Exception):
    """Another writer appended an event first, so the event log must be read again."""


class PromotionEventLog:
    def __init__(self, store: RegistryClient, name: str) -> None:
        self._store, self._client, self._name = store, store.client, name
        check_registry(store, name)
        self.run_id: str = self._client.get_registered_model(name).tags[EVENT_LOG_TAG]
        data = self._get_run().data
        self._applied_count = int(data.tags.get(APPLIED_TAG, 0))
        self.events = parse_events(data.params)

    @property
    def attempts(self) -> list[Event]:
        return [event for event in self.events if event.action == "attempt"]

    @property
    def moves(self) -> list[Event]:
        return [event for event in self.events if event.action in MOVE_ACTIONS]

    @property
    def champions(self) -> list[Event]:
        """The promotions that were not rolled back, oldest first."""
        promotions: list[Event] = []
        for event in self.moves:
            if event.action == "rollback":
                while promotions[-1].version != event.version:
                    promotions.pop()
            elif event.action != "resume":
                promotions.append(event)
        return promotions

    @property
    def champion(self) -> int | None:
        return self.moves[-1].version if self.moves else None

    @property
    def paused(self) -> bool:
        """Whether a rollback has paused automatic promotion, until a manual promotion."""
        internal_moves = [event for event in self.moves if event.action != "outside"]
        return bool(internal_moves) and internal_moves[-1].action == "rollback"

    @property
    def rolled_back(self) -> set[int | None]:
        """The versions that were rolled back, and have not been promoted since.

        They include the same pack under a new number, or in a restored or new registry.
        """
        hashes = self._find_rolled_back_hashes()
        versions = list_versions(self._store, self._name) if hashes else []
        return self._replay_rollbacks() | {v.number for v in versions if v.tags[HASH_TAG] in hashes}

    def to_record(self) -> PackRecord:
        return PackRecord.from_events(self.run_id, self.events, self._find_rolled_back_hashes())

    def check_writable(self) -> None:
        """Raise InputError if the history run or its experiment is deleted."""
        check_run_active(self._store, self._get_run())

    def reconcile_alias(self) -> None:
        """Synchronize the alias and the history after a crash, or an alias change in MLflow."""
        if any(event.action in MOVE_ACTIONS for event in self.events[self._applied_count :]):
            if self.champion in (None, *(v.number for v in list_versions(self._store, self._name))):
                self._apply_alias()
            else:
                reason = f"version {self.champion} was deleted in MLflow"
                self.append(Event("outside", self._read_alias(), reason, who="unknown"))
        # The alias is read after the events, so a concurrent move conflicts with this append.
        elif self._read_alias() != self.champion:
            time.sleep(ALIAS_RECHECK_DELAY_SECONDS)
            if (alias := self._read_alias()) == self.champion:
                raise WriteConflictError
            self.append(Event("outside", alias, "the alias was changed in MLflow", who="unknown"))

    def append(self, event: Event) -> None:
        key = f"{EVENT_KEY_PREFIX}{len(self.events) + 1:06d}"
        try:
            self._client.log_param(self.run_id, key, event.to_json())
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":
                raise
            # A deleted run and an invalid value have the same code as a parameter written twice.
            self.check_writable()
            if key in self._get_run().data.params:
                raise WriteConflictError from error
            raise
        self.events.append(event)
        if event.action in MOVE_ACTIONS:
            self._apply_alias()
        update_record(self._store, self._name, self.to_record())

    def _get_run(self) -> Run:
        if (run := find_run(self._store, self.run_id)) is None:
            raise MissingArtifactError(
                f'The run "history" of {self._name} ({self.run_id}) was permanently deleted in '
                f"MLflow, so nothing can be promoted or rolled back. Either {RESTORE_ADVICE}, or "
                "run `corrsteer adopt-registry` to start an empty history."
            )
        return run

    def _replay_rollbacks(self) -> set[int | None]:
        numbers: set[int | None] = set()
        for previous, move in pairwise(self.moves):
            if move.action == "rollback":
                numbers.add(previous.version)
            numbers.discard(move.version)
        return numbers

    def _find_rolled_back_hashes(self) -> set[str]:
        hashes = set(get_recorded_rollbacks(self._store, self._name))
        numbers = self._replay_rollbacks()
        for version in list_versions(self._store, self._name) if hashes or numbers else ():
            if version.number == self.champion:
                hashes.discard(version.tags[HASH_TAG])
            elif version.number in numbers:
                hashes.add(version.tags[HASH_TAG])
        return hashes

    def _read_alias(self) -> int | None:
        aliases = self._client.get_registered_model(self._name).aliases
        return int(aliases[CHAMPION]) if CHAMPION in aliases else None

    def _apply_alias(self) -> None:
        """Set the alias to the history's champion, repeating while other writers append events."""
        for _ in range(MAX_WRITE_ATTEMPTS):
            if self.champion is None:
                self._client.delete_registered_model_alias(self._name, CHAMPION)
            else:
                set_alias = self._client.set_registered_model_alias
                retry_on_insert_conflict(set_alias, self._name, CHAMPION, str(self.champion))
            self._applied_count = len(self.events)
            set_run_tag(self._store, self.run_id, APPLIED_TAG, str(self._applied_count))
            events = parse_events(self._get_run().data.params)
            if len(events) == len(self.events):
                return
            self.events = events
        raise _build_contention_error(self._name)


def run_transaction[Result](
    store: RegistryClient, name: str, update: Callable[[PromotionEventLog], Result]
) -> Result:
    """Call `update` on the current history of pack `name`, and again after a write conflict."""
    with store.lock(name):
        for _ in range(MAX_WRITE_ATTEMPTS):
            try:
                event_log = PromotionEventLog(store, name)
                event_log.check_writable()
                event_log.reconcile_alias()
                return update(event_log)
            except WriteConflictError:
                continue
    raise _build_contention_error(name)


def _build_contention_error(name: str) -> TransientError:
    return TransientError(
        f"The history of {name} changed during each of {MAX_WRITE_ATTEMPTS} attempts to update it. "
        f"`corrsteer history {name}` shows who is writing to it. Run again once they have finished."
    )
