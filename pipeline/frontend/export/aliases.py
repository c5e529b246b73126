"""Makes an exported graph's outputs share memory with its arguments where eager's do."""

from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule, Node, map_arg

from pipeline import torch_private
from pipeline.errors import UnsupportedError
from pipeline.frontend.export.strides import is_called_by_model, written_storages
from pipeline.frontend.fx.editing import insert
from pipeline.frontend.fx.nodes import storages
from pipeline.frontend.fx.registry import aten
from pipeline.runtime.plan import Plan
from pipeline.torch_private.exporting import FakeTensor, is_assignment


def tracing_data() -> Any:
    """A context in which `x.data` is traced, as the alias that it is. Export would not see it."""
    original: Any = torch.Tensor.data

    def read(x: torch.Tensor) -> torch.Tensor:
        return x.detach() if is_called_by_model() else original.__get__(x)

    def assign(x: torch.Tensor, new: torch.Tensor) -> None:
        if not is_called_by_model():
            original.__set__(x, new)
        elif _place(x) != _place(new):
            raise UnsupportedError("cannot export an assignment to a tensor's .data: use copy_")

    return patch.object(FakeTensor, "data", property(read, assign))


def _place(x: torch.Tensor) -> Any:
    return x.untyped_storage(), x.dtype, str((x.shape, x.stride(), x.storage_offset()))


def merge_second_names(traced: ExportedProgram) -> None:
    """A written buffer that the model also reaches through another object is traced twice.

    transformers' static caches are so. PyTorch could not make such a graph functional.
    """
    graph = traced.graph
    written = {storage for node in graph.nodes for storage in written_storages(node)}
    owners: dict[Any, Node] = {}
    for spec, node in zip(traced.graph_signature.input_specs, graph.find_nodes(op="placeholder")):
        if spec.kind == InputKind.USER_INPUT or not written & storages(node):
            continue
        owner = owners.setdefault(_place(fake := node.meta["val"]), node)
        if owner is not node and spec.kind == InputKind.CONSTANT_TENSOR:
            node.replace_all_uses_with(owner)
            node.meta["val"] = fake.new_empty(0)
            traced.constants[spec.target] = traced.constants[spec.target].new_empty(0)
            traced.graph_module.recompile()


def keep_replaced_buffers(gm: GraphModule) -> None:
    """`self.buffer = new` leaves the old tensor as it was. Tracing ends with a copy into it."""
    copies = [n for n in gm.graph.nodes if is_assignment(n) and len(storages(n.args)) > 1]
    replaced = storages([copy.args[0] for copy in copies])
    clones: dict[Node, Node] = {}

    def kept(node: Node) -> Node:
        if replaced & storages(node) and node not in clones:
            fake = node.meta["val"].clone()
            clones[node] = insert(copies[0], aten.clone.default, (node,), fake)
            clones[node].meta = copies[0].meta | clones[node].meta
        return clones.get(node, node)

    for copy in copies:
        copy.update_arg(1, map_arg(copy.args[1], kept))
    output = gm.graph.output_node()
    output.args = map_arg(output.args, kept)
    if clones:
        gm.recompile()


def explain_untraceable_writes(gm: GraphModule) -> None:
    """PyTorch cannot make these functional, and its failed assertion does not name the cause."""
    written = {storage for node in gm.graph.nodes for storage in written_storages(node)}
    owners: dict[Any, Node] = {}
    for argument in gm.graph.find_nodes(op="placeholder"):
        for storage in written & storages(argument):
            if (other := owners.setdefault(storage, argument)) is not argument:
                raise UnsupportedError(
                    f"cannot export a model that writes to '{other.name}' or '{argument.name}', "
                    "which share memory: keep one of them, and make the other in forward"
                )
        for user in argument.users:
            is_reshape = torch.Tag.inplace_view in getattr(user.target, "tags", ())
            if is_reshape and user.args[0] is argument and user.target is not aten.detach_.default:
                raise UnsupportedError(
                    f"cannot export {user.target}, which changes the shape or strides of "
                    f"'{argument.name}' in place: use the op that returns a view"
                )


def outputs_on_arguments(gm: GraphModule) -> set[int]:
    """Of a graph that is not yet functional, the positions of those that view an argument."""
    arguments = storages(gm.graph.find_nodes(op="placeholder"))
    results: Any = gm.graph.output_node().args[0]
    return {at for at, result in enumerate(results) if arguments & storages(result)}


def conflated_outputs(gm: GraphModule, plan: Plan) -> tuple[int, ...]:
    """The outputs for which `plan` gives an argument or an earlier output, and eager a view of it.

    As one object, both would change under a caller's `t_` or `requires_grad_`.
    """
    results: Any = gm.graph.output_node().args[0]
    owners: dict[int, Node] = {}
    conflated = []
    for at, (node, value) in enumerate(zip(results, plan.outputs, strict=True)):
        if not storages(node):
            continue
        while (written := _returned_operand(node)) is not None:
            node = written
        is_argument = value < plan.argument_count
        if node.op != "placeholder" if is_argument else owners.setdefault(value, node) is not node:
            conflated.append(at)
    return tuple(conflated)


def _returned_operand(node: Node) -> Node | None:
    written = torch_private.written_arguments(node.target, node.args, node.kwargs)
    is_one = len(written) == 1 and isinstance(written[0], Node)
    return written[0] if is_one and storages(written) == storages(node) else None
