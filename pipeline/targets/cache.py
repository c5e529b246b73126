"""The disk cache. An entry that cannot be read or written is a miss, and never an error."""

import hashlib
import os
import uuid
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("PIPELINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pipeline"


@cache
def _version() -> str:
    try:
        return metadata.version("torch-ttir-pipeline")
    except metadata.PackageNotFoundError:
        return "source"


def key_of(*parts: object) -> str:
    """The key for an entry that `parts` and this package's version decide."""
    return hashlib.sha256(repr((_version(), parts)).encode()).hexdigest()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(kind: str, key: str) -> bytes | None:
    try:
        entry = (directory() / kind / key).read_bytes()
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def write(kind: str, key: str, payload: bytes) -> None:
    folder = directory() / kind
    draft = folder / f"{uuid.uuid4().hex}.tmp"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(_checksum(key, payload) + payload)
        draft.replace(folder / key)  # atomic, so that a reader sees all of an entry or none
    except OSError:
        with suppress(OSError):
            draft.unlink()
