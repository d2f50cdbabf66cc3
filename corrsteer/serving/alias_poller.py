"""Polls a registry alias, and keeps the last valid pack while the registry is unavailable."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from corrsteer.errors import InputError, TransientError
from corrsteer.pack.pack import Pack
from corrsteer.pack.references import resolve_pack_directory
from corrsteer.project import Project
from corrsteer.registry.client import get_registry_uri, get_tracking_uri, open_store
from corrsteer.registry.downloads import get_cache_directory, get_cached_pack
from corrsteer.registry.errors import RegistryUnavailableError
from corrsteer.registry.references import resolve_version
from corrsteer.registry.serving_config import POLL_INTERVAL_SECONDS
from corrsteer.utils.io import hash_value, read_json, write_json

REJECTED_PACK_BACKOFF_FACTOR = 12
logger = logging.getLogger("corrsteer")


def follow(
    reference: str, model: Any = None, *, every: float = POLL_INTERVAL_SECONDS
) -> AliasPoller:
    """Load a pack from the registry, and reload it whenever its alias changes.

    Args:
        reference: A registry reference, such as `routing@champion`.
        model: If set, a new pack that is incompatible with this model is skipped.
        every: The polling interval, in seconds.

    Returns:
        A running poller. Read its `pack` once for each request, and `close` it when done.

    Example:
        with corrsteer.follow("routing@champion", model) as champion:
            answers = champion.pack.generate(model, tokenizer, prompts)
    """
    return AliasPoller(
        reference, every, lambda pack: None if model is None else pack.check_model(model)
    )


class AliasPoller:
    """Polls the registry in a background thread, so that no request waits for it.

    Attributes:
        pack: The current pack.
        error: The error of the last poll, or None if that succeeded.
    """

    pack: Pack
    error: Exception | None = None

    def __init__(self, reference: str, every: float, accept: Callable[[Pack], object]) -> None:
        """`accept` is called with each new pack before it is used, and rejects it by raising."""
        if resolve_pack_directory(reference):
            raise InputError(f"{reference} is a directory, which has no alias to follow.")
        if not every > 0:
            raise InputError(
                f"The polling interval 'every' must be above 0 seconds, not {every!r}."
            )
        self._reference, self._accept, self._uri = reference, accept, get_tracking_uri()
        self._project, self._registry_uri = Project.find_nearest(), get_registry_uri()
        key = hash_value([self._registry_uri, reference])
        self._last_pack_file = get_cache_directory() / "followed" / f"{key}.json"
        self._pack_directory: Path | None = None
        self._poll_lock, self._closed = threading.Lock(), threading.Event()
        try:
            self._poll()
        except TransientError as error:
            if not self._last_pack_file.is_file():
                raise
            self._load_pack(get_cache_directory() / "packs" / read_json(self._last_pack_file))
            self._record_error(error)
        threading.Thread(target=self._poll_until_closed, args=(every,), daemon=True).start()

    def refresh(self) -> Pack:
        """Poll now and return `pack`. A failure sets `error` and keeps the previous pack."""
        try:
            self._poll()
            self.error = None
        except Exception as error:
            self._record_error(error)
        return self.pack

    def close(self) -> None:
        """Stop polling. `pack` remains usable."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _poll_until_closed(self, every: float) -> None:
        delay = every
        while not self._closed.wait(delay):
            self.refresh()
            # Back off after a rejected pack, since each retry may reload a model.
            is_rejected = self.error and not isinstance(self.error, TransientError)
            delay = every * (REJECTED_PACK_BACKOFF_FACTOR if is_rejected else 1)

    def _poll(self) -> None:
        with self._poll_lock:
            reference = f"models:/{self._reference.removeprefix('models:/')}"
            try:
                with open_store(
                    self._project, uri=self._uri, registry_uri=self._registry_uri
                ) as store:
                    version = resolve_version(store, reference)
                    directory = get_cached_pack(store, version)
            except RegistryUnavailableError as error:
                if self._pack_directory is None and not self._last_pack_file.is_file():
                    raise
                raise TransientError(str(error)) from error
            if directory != self._pack_directory:
                self._load_pack(directory)
                with suppress(OSError):  # `get_cached_pack` warns of a read-only cache.
                    write_json(self._last_pack_file, directory.name)
                logger.info("%s is now %s.", self._reference, version)

    def _load_pack(self, directory: Path) -> None:
        pack = Pack.load(directory)
        self._accept(pack)
        self.pack, self._pack_directory = pack, directory

    def _record_error(self, error: Exception) -> None:
        if type(error) is not type(self.error):
            logger.warning("Keeping %r for %s: %s", self.pack, self._reference, error)
        self.error = error
