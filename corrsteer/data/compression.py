"""Opens data files, decompressing them by their suffix."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from corrsteer.errors import InputError

OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
COMPRESSION_SUFFIXES = (*OPENERS, ".zip")
# zipfile raises RuntimeError for an encrypted member or an unsupported method.
DECOMPRESSION_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
)
CHUNK_BYTES = 2**20


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix of the decompressed content: ".csv" for rows.CSV.gz."""
    if path.suffix.lower() == ".zip":
        with _translate_errors(path), zipfile.ZipFile(path) as archive:
            suffix = PurePath(_get_only_member(path, archive)).suffix
        return (suffix or PurePath(path.stem).suffix).lower()
    return (PurePath(path.stem) if is_compressed(path) else path).suffix.lower()


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSION_SUFFIXES


def is_hidden(relative_path: PurePath) -> bool:
    """Whether an editor, an archiver or the operating system generated this file."""
    return any(name.startswith((".", "~$", "__")) for name in relative_path.parts)


def read_content(path: Path) -> bytes:
    with _open_content(path) as file:
        return file.read()


def get_content_size(path: Path, max_bytes: int) -> int:
    """Return the decompressed size. Decompression stops soon after `max_bytes`."""
    if not is_compressed(path):
        return path.stat().st_size
    size = 0
    with _open_content(path) as file:
        while size <= max_bytes and (chunk := file.read(CHUNK_BYTES)):
            size += len(chunk)
    return size


@contextmanager
def _open_content(path: Path) -> Iterator[IO[bytes]]:
    suffix = path.suffix.lower()
    with _translate_errors(path):
        if suffix == ".zip":
            with (
                zipfile.ZipFile(path) as archive,
                archive.open(_get_only_member(path, archive)) as file,
            ):
                yield file
        else:
            with OPENERS[suffix](path) if suffix in OPENERS else path.open("rb") as file:
                yield file


def _get_only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and not is_hidden(PurePath(n))]
    if len(names) != 1:
        raise InputError(
            f"{path} holds {len(names)} files ({', '.join(names)[:200]}), and a ZIP archive is "
            "read only if it holds one. Extract it, and set data to the directory."
        )
    return names[0]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DECOMPRESSION_ERRORS as error:
        raise InputError(
            f"{path} cannot be read: {error}. Check that it is complete and readable, and that "
            "its suffix names its format."
        ) from error
