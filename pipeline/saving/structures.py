"""How a call nests its inputs and outputs, as JSON. A leaf is null."""

import importlib
import json
from collections import namedtuple
from contextlib import suppress
from typing import Any

import torch

from pipeline import torch_private
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.torch_private import pytree

_PLAIN: dict[str, Any] = {"tuple": tuple, "list": list, "dict": dict}


def encode(structure: Any, is_input: bool) -> Any:
    if structure.is_leaf():
        return None
    kind, keys = structure.type, structure.context
    items = [encode(child, is_input) for child in structure.children()]
    if kind is namedtuple and not is_input:  # an input's class would have to be the caller's
        return {"type": "namedtuple", "name": keys.__name__, "keys": keys._fields, "items": items}
    if kind.__module__ == "torch.return_types":
        return {"type": "return_type", "name": kind.__name__, "keys": None, "items": items}
    name = torch_private.container_name(kind)
    if name is None or not _survives_json(keys):
        label = (keys if kind is namedtuple else kind).__name__
        raise UnsupportedError(
            f"cannot save a program whose {'inputs' if is_input else 'outputs'} hold this {label}: "
            "use tuples, lists, dicts with string keys, or a pytree class with a serialized name"
        )
    if kind in _PLAIN.values():
        return {"type": kind.__name__, "keys": keys, "items": items}
    return {"type": name, "module": kind.__module__, "keys": keys, "items": items}


def _survives_json(keys: Any) -> bool:
    try:
        return json.loads(json.dumps(keys, allow_nan=False)) == keys
    except (TypeError, ValueError):
        return False


def decode(item: Any) -> Any:
    if item is None:
        return pytree.tree_structure(0)
    name, keys, children = item["type"], item["keys"], list(map(decode, item["items"]))
    if name == "return_type":
        return pytree.TreeSpec(getattr(torch.return_types, item["name"]), keys, children)
    if name == "namedtuple":
        return pytree.TreeSpec(namedtuple, namedtuple(item["name"], keys), children)  # type: ignore[misc]
    return pytree.TreeSpec(_PLAIN.get(name) or _registered(name, item["module"]), keys, children)


def _registered(name: str, module: str) -> Any:
    if torch_private.container_named(name) is None:
        with suppress(ImportError):
            importlib.import_module(module)
    if (kind := torch_private.container_named(name)) is None:
        raise PipelineError(f"the program takes or returns a {name}: register it before loading")
    return kind
