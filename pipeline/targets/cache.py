"""The disk cache. An entry that cannot be read or written is a miss, and never an error.

`PIPELINE_CACHE_DIR` moves it. Past `PIPELINE_CACHE_MB`, the entries that were used longest ago go.
"""

import hashlib
import os
import re
import uuid
import warnings
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

KINDS = ("graphs", "kernels", "schedules")

_DEFAULT_MB = 2048
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # the least that a file takes
_OUR_NAMES = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}\.tmp")  # the folder may hold other files too


def directory() -> Path:
    if chosen := os.environ.get("PIPELINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pipeline"


def limit() -> int:
    """In bytes."""
    text = os.environ.get("PIPELINE_CACHE_MB") or str(_DEFAULT_MB)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        message = f"PIPELINE_CACHE_MB must be a number, not {text!r}: using {_DEFAULT_MB}"
        warnings.warn(message, stacklevel=1)
        return _DEFAULT_MB << 20
    return int(float(text) * 2**20)


def _hash_source(root: Path = Path(__file__).parent.parent) -> str:
    digest = hashlib.sha256()
    for path in sorted(root.rglob("*.py")):
        with suppress(OSError):
            digest.update(f"{path.relative_to(root)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


_SOURCE = _hash_source()
_VERSIONS = _version("torch-ttir-pipeline"), _version("torch-mlir")


def is_source_unchanged() -> bool:
    """If it has changed, modules that were imported late may not be those that keys stand for."""
    return _hash_source() == _SOURCE


def key_of(*parts: object) -> str:
    """The key for an entry that `parts` and this package's source decide."""
    return hashlib.sha256(repr((_SOURCE, _VERSIONS, parts)).encode()).hexdigest()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(kind: str, key: str) -> bytes | None:
    path = directory() / kind / key
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(kind: str, key: str, payload: bytes) -> None:
    folder, unique, most = directory() / kind, uuid.uuid4(), limit()
    if len(payload) >= most:
        return
    draft = folder / f"{unique.hex}.tmp"
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)  # entries hold code
        folder.mkdir(exist_ok=True)
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(folder / key)  # atomic, so that a reader sees all of an entry or none
    except OSError:
        with suppress(OSError):
            draft.unlink()
    # Listing the folder is slow. By lot, all processes together do so once in 1/64 of the limit.
    if unique.node * most < 64 * max(len(payload), _BLOCK_BYTES) << 48:
        trim(most * 7 // 8)


class File(NamedTuple):
    last_use: float
    size: int
    path: Path


def files() -> list[File]:
    """The entries, and the drafts that killed processes have left, the oldest first."""
    found = []
    for kind in KINDS:
        with suppress(OSError):
            for path in (directory() / kind).iterdir():
                with suppress(OSError):
                    if _OUR_NAMES.fullmatch(path.name):
                        status = path.stat()
                        found.append(File(status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
    return sorted(found)


def trim(size: int) -> None:
    """Removes the oldest files until at most `size` bytes are left."""
    found = files()
    excess = sum(file.size for file in found) - size
    for file in found:
        if excess <= 0:
            break
        with suppress(OSError):
            file.path.unlink()
        excess -= file.size
