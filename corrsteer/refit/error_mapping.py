"""Translates library exceptions during a refit into errors that name the cause."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from corrsteer.errors import CorrSteerError, InputError, TransientError
from corrsteer.utils.privacy import redact_credentials

DISK_FULL_PATTERN = re.compile(r"No space left on device|Disk quota exceeded|disk is full")
# Prefect's server reports a full disk only as an internal error.
MIN_FREE_DISK_BYTES = 16 * 2**20


@contextmanager
def translate_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = redact_credentials(str(error))
        if DISK_FULL_PATTERN.search(cause) or shutil.disk_usage(root).free < MIN_FREE_DISK_BYTES:
            raise CorrSteerError(
                f"{cause}\nThe disk is full. Free up space, then run again. Finished work is kept."
            ) from None
        if isinstance(error, RuntimeError) and "Failed to reach API" in cause:
            raise TransientError(
                f"{cause} Start that Prefect server, or unset PREFECT_API_URL."
            ) from None
        if isinstance(error, httpx.HTTPError):
            raise TransientError(
                f"A request to {error.request.url.netloc.decode()} failed: {cause}\n"
                "Check that server and its password, then run again. Finished work is kept."
            ) from None
        raise
