"""Importing this lets `torch.compiler.save_cache_artifacts` and `load_cache_artifacts` carry the
entries of the disk cache. An artifact's key is "kind/key", and its content is the payload.
"""

from pipeline.targets import cache
from pipeline.torch_private import artifacts


def _load(name: str, payload: bytes) -> None:
    kind, _, key = name.partition("/")
    cache.adopt(kind, key, payload)


_record = artifacts.recorder("pipeline", _load)
cache.observers.append(lambda kind, key, payload: _record(f"{kind}/{key}", payload))
