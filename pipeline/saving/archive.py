"""The container of a program: a zip file with a manifest, and a checksum of every member."""

import hashlib
import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from pipeline.errors import PipelineError
from pipeline.saving import weights

FORMAT = 2
WEIGHTS = "weights.safetensors"
_MANIFEST, _CHECKSUMS = "manifest.json", "checksums.json"
# What `zipfile` and `json` raise on bytes that they cannot make sense of.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError)
_MISSHAPEN = (TypeError, AttributeError)  # and what JSON of another structure leads to


def write(path: Path, manifest: dict[str, Any], members: dict[str, Any]) -> None:
    """Replaces `path` at one stroke, or not at all. Each member is bytes, but for the weights."""
    text = json.dumps({"format": FORMAT, **manifest}, allow_nan=False)
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                checksums = {
                    name: _add(archive, name, weights.encode(data) if name == WEIGHTS else [data])
                    for name, data in {_MANIFEST: text.encode(), **members}.items()
                }
                _add(archive, _CHECKSUMS, [json.dumps(checksums, indent=0).encode()])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _add(archive: zipfile.ZipFile, name: str, pieces: Iterable[Any]) -> str:
    """Writes a member, and gives its checksum."""
    info, digest = zipfile.ZipInfo(name), hashlib.sha256()
    info.compress_type = zipfile.ZIP_STORED if name == WEIGHTS else zipfile.ZIP_DEFLATED
    with archive.open(info, "w", force_zip64=name == WEIGHTS) as member:
        for piece in pieces:
            digest.update(piece)
            member.write(piece)
    return digest.hexdigest()


def read(path: Path, place: Callable[[str], str] = str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The manifest and the members, all checked.

    The weights are tensors of bytes, by name. `place` gives the device for the one that they had.
    """
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise PipelineError(f"{path} is not a program file")
        if not zipfile.is_zipfile(file):
            raise PipelineError(f"{path} is truncated: the end of the archive is missing")
        try:
            with zipfile.ZipFile(file) as archive:
                return _checked(path, archive, place)
        except torch.OutOfMemoryError:
            raise
        except (*_DAMAGE, *_MISSHAPEN) as failure:
            raise PipelineError(f"{path} is damaged or was altered: {failure}") from failure


def _checked(
    path: Path, archive: zipfile.ZipFile, place: Callable[[str], str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    if _MANIFEST not in archive.namelist():
        raise PipelineError(f"{path} is not a program file: it has no {_MANIFEST}")
    devices: dict[str, str] = {}  # of the storages

    def note(item: dict[str, Any]) -> dict[str, Any]:
        if item.keys() >= {"storage", "device", "strides"}:
            devices[item["storage"]] = item["device"]
        return item

    manifest = json.loads(archive.read(_MANIFEST), object_hook=note)
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise PipelineError(f"{path} is not a program file: its manifest names no format")
    if version > FORMAT:
        raise PipelineError(
            f"{path} has format {version}, which is newer than this release's format {FORMAT}: "
            "upgrade torch-ttir-pipeline"
        )
    checksums = json.loads(archive.read(_CHECKSUMS))
    if not isinstance(checksums, dict) or {*checksums, _CHECKSUMS} != set(archive.namelist()):
        raise ValueError(f"its members are not those that {_CHECKSUMS} lists")
    members: dict[str, Any] = {}
    for name, checksum in checksums.items():
        digest, size = hashlib.sha256(), archive.getinfo(name).file_size
        with archive.open(name) as member:
            take = partial(_take, member, digest)
            if name == WEIGHTS:
                members[name] = weights.decode(take, size, lambda key: place(devices[key]))
            else:
                members[name] = take(size)
        if digest.hexdigest() != checksum:
            raise ValueError(f"{name} does not match its checksum")
    return manifest, members


def _take(member: IO[bytes], digest: Any, count: int) -> bytes:
    digest.update(data := member.read(count))
    return data
