"""The disk cache. An entry that cannot be read or written is a miss, and never an error.

`PIPELINE_CACHE_DIR` moves it. Past `PIPELINE_CACHE_MB`, the entries that were used longest ago go.
"""

import hashlib
import logging
import os
import re
import stat
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

KINDS = ("graphs", "kernels", "schedules")

_DEFAULT_MB = 2048
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 4096  # the least that a file takes
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_OUR_NAMES = re.compile(r"[0-9a-f]{64}|[0-9a-f]{32}\.tmp")  # the folder may hold other files too

# Each is told the kind, the key and the payload of every entry that this process finds or makes.
observers: list[Callable[[str, str, bytes], None]] = []
_adopted: dict[tuple[str, str], bytes] = {}  # those that the folder would not take


def directory() -> Path:
    if chosen := os.environ.get("PIPELINE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pipeline"


def is_disabled() -> bool:
    """The switch is PyTorch's, which the tools that work on IR alone never import."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.compiler.config.force_disable_caches)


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


@cache
def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


_SOURCE = _hash_source()
_VERSIONS = version("torch-ttir-pipeline"), version("torch-mlir")


def is_source_unchanged() -> bool:
    """If it has changed, modules that were imported late may not be those that keys stand for."""
    return _hash_source() == _SOURCE


def stamp(path: str) -> tuple[object, ...]:
    """For a key: a file's name, and what changes when the file does."""
    try:
        status = os.stat(path)
    except OSError:
        return (path,)
    return path, status.st_size, status.st_mtime_ns


def key_of(*parts: object) -> str:
    """The key for an entry that `parts` and this package's source decide."""
    return hashlib.sha256(repr((_SOURCE, _VERSIONS, parts)).encode()).hexdigest()


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user, or root, can have written a file or a folder."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _OTHERS_WRITE


@contextmanager
def _opened(path: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o644, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _folder(kind: str, create: bool = False) -> Iterator[int]:
    """Entries hold code, so a folder that others can write is not used.

    What is checked is the open folder, which nobody can swap for another afterwards.
    """
    path = directory()
    if create:
        path.mkdir(0o700, parents=True, exist_ok=True)
    with _opened(path, os.O_DIRECTORY) as root:
        status = os.fstat(root)
        if not (status.st_uid == 0 and status.st_mode & stat.S_ISVTX):  # such as /tmp
            _require_trusted(status, path)
        if create:
            with suppress(FileExistsError):
                os.mkdir(kind, 0o755, dir_fd=root)
        with _opened(kind, os.O_DIRECTORY | os.O_NOFOLLOW, root) as folder:
            status = os.fstat(folder)
            if status.st_uid == os.geteuid() and not _is_trusted(status):
                os.fchmod(folder, stat.S_IMODE(status.st_mode) & ~_OTHERS_WRITE)
                _empty(folder)
            _require_trusted(os.fstat(folder), path / kind)
            yield folder


def _empty(folder: int) -> None:
    for name in filter(_OUR_NAMES.fullmatch, os.listdir(folder)):
        with suppress(OSError):
            os.unlink(name, dir_fd=folder)


def _require_trusted(status: os.stat_result, path: Path) -> None:
    if not _is_trusted(status):
        _announce_distrust(path)
        raise PermissionError(path)


@cache
def _announce_distrust(path: Path) -> None:
    logging.getLogger("pipeline").warning(
        "pipeline: nothing is cached in %s, because another user can write there. Run `chmod go-w` "
        "on it, or set PIPELINE_CACHE_DIR to a folder of your own",
        path,
    )


def read(kind: str, key: str) -> bytes | None:
    if is_disabled():
        return None
    if payload := _read_file(kind, key) or _adopted.get((kind, key)):
        _announce(kind, key, payload)
    return payload


def write(kind: str, key: str, payload: bytes) -> None:
    if not is_disabled():
        _write_file(kind, key, payload)
        _announce(kind, key, payload)


def adopt(kind: str, key: str, payload: bytes) -> None:
    """Takes an entry of another cache, which the user has asked for and so vouches for."""
    if kind not in KINDS or not re.fullmatch("[0-9a-f]{64}", key):
        raise ValueError(f"{kind}/{key} is not the name of an entry in pipeline's cache")
    if not is_disabled() and not _write_file(kind, key, payload):
        _adopted[kind, key] = payload


def _announce(kind: str, key: str, payload: bytes) -> None:
    for observer in observers:
        observer(kind, key, payload)


def _read_file(kind: str, key: str) -> bytes | None:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with _folder(kind) as folder, _opened(key, flags, folder) as descriptor:
            if not _is_trusted(os.fstat(descriptor)):
                return None
            with open(descriptor, "rb", closefd=False) as file:
                entry = file.read()
            with suppress(OSError):
                os.utime(descriptor)
    except OSError:
        return None
    checksum, payload = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return payload if checksum == _checksum(key, payload) else None


def _write_file(kind: str, key: str, payload: bytes) -> bool:
    unique, most = uuid.uuid4(), limit()
    if len(payload) >= most:
        return False
    draft, flags = f"{unique.hex}.tmp", os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with _folder(kind, create=True) as folder:
            try:
                with _opened(draft, flags, folder) as new, open(new, "wb", closefd=False) as file:
                    file.write(_checksum(key, payload) + payload)
                # This is atomic, so a reader sees all of an entry or none.
                os.replace(draft, key, src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(draft, dir_fd=folder)
                raise
    except OSError:
        return False
    # Listing the folder is slow. By lot, all processes together do so once in 1/64 of the limit.
    if unique.node * most < 64 * max(len(payload), _BLOCK_BYTES) << 48:
        trim(most * 7 // 8)
    return True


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
