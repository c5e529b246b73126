"""The weights of a program file, as safetensors of bytes. They pass through a piece at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

_PIECE = 4 << 20


def encode(storages: Mapping[str, torch.Tensor]) -> Iterator[Any]:
    table, end = {}, 0
    for name, data in storages.items():
        table[name] = {"dtype": "U8", "shape": [len(data)], "data_offsets": [end, end + len(data)]}
        end += len(data)
    header = json.dumps(table).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for data in storages.values():
        # A storage that NumPy has seen cannot be resized, nor watched for writes.
        yield from (piece.to("cpu", copy=True).numpy() for piece in data.split(_PIECE))


def decode(
    read: Callable[[int], bytes], size: int, device_of: Callable[[str], str]
) -> dict[str, torch.Tensor]:
    """Reads all `size` bytes. Raises `ValueError` if they are not what `encode` gives."""
    length = int.from_bytes(read(8), "little")
    table = json.loads(read(min(length, size)))
    storages, position, staging = {}, 0, torch.empty(_PIECE, dtype=torch.uint8, device="cpu")
    for (start, end), name in sorted((item["data_offsets"], name) for name, item in table.items()):
        if not position == start <= end <= size:
            raise ValueError("its weights are not laid end to end")
        storages[name] = torch.empty(end - start, dtype=torch.uint8, device=device_of(name))
        for piece in storages[name].split(_PIECE):
            staged = staging[: len(piece)]
            staged.numpy().data[:] = read(len(piece))
            piece.copy_(staged)
        position = end
    if 8 + length + position != size:
        raise ValueError("its weights do not have the size that their header gives")
    return storages
