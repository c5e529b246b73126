"""The container of a program: a zip file with a manifest, and a checksum of every member."""

import hashlib
import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

from pipeline.errors import PipelineError

FORMAT = 1
WEIGHTS = "weights.safetensors"
_MANIFEST, _CHECKSUMS = "manifest.json", "checksums.json"
# What `zipfile` and `json` raise on bytes that they cannot make sense of.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, KeyError)


def write(path: Path, manifest: dict[str, Any], members: dict[str, bytes]) -> None:
    """Replaces `path` at one stroke, or not at all."""
    text = json.dumps({"format": FORMAT, **manifest}, allow_nan=False)
    members = {_MANIFEST: text.encode(), **members}
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in members.items()}
    members[_CHECKSUMS] = json.dumps(checksums, indent=0).encode()
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, data in members.items():
                    method = zipfile.ZIP_STORED if name == WEIGHTS else zipfile.ZIP_DEFLATED
                    archive.writestr(zipfile.ZipInfo(name), data, method)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest and the members, all checked."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise PipelineError(f"{path} is not a program file")
        if not zipfile.is_zipfile(file):
            raise PipelineError(f"{path} is truncated: the end of the archive is missing")
        try:
            with zipfile.ZipFile(file) as archive:
                return _checked(path, archive)
        except _DAMAGE as failure:
            raise PipelineError(f"{path} is damaged or was altered: {failure}") from failure


def _checked(path: Path, archive: zipfile.ZipFile) -> tuple[dict[str, Any], dict[str, bytes]]:
    if _MANIFEST not in archive.namelist():
        raise PipelineError(f"{path} is not a program file: it has no {_MANIFEST}")
    manifest = json.loads(archive.read(_MANIFEST))
    version = manifest.get("format") if isinstance(manifest, dict) else None
    if type(version) is not int or version < 1:
        raise PipelineError(f"{path} is not a program file: its manifest names no format")
    if version > FORMAT:
        raise PipelineError(
            f"{path} has format {version}, which is newer than this release's format {FORMAT}: "
            "upgrade torch-ttir-pipeline"
        )
    checksums = json.loads(archive.read(_CHECKSUMS))
    members = {name: archive.read(name) for name in archive.namelist() if name != _CHECKSUMS}
    if not isinstance(checksums, dict) or checksums.keys() != members.keys():
        raise ValueError(f"its members are not those that {_CHECKSUMS} lists")
    for name, data in members.items():
        if hashlib.sha256(data).hexdigest() != checksums[name]:
            raise ValueError(f"{name} does not match its checksum")
    return manifest, members
