"""`conj` and its imaginary part only set a bit, which no `Layout` has. Kernels compute them."""

from torch.fx import Graph

from pipeline.frontend.fx.nodes import calls_of, fake_of
from pipeline.frontend.fx.registry import aten
from pipeline.frontend.importer.values import is_strided

_COMPUTED = {
    aten._conj.default: aten._conj_physical.default,
    aten._neg_view.default: aten.neg.default,
}


def compute_conjugates(graph: Graph) -> None:
    """Before an op uses such a view, PyTorch resolves the bit with a `clone`, or flips it back."""
    for view in calls_of(graph, *_COMPUTED):
        if view.target not in _COMPUTED:
            continue
        (source,) = view.args
        for user in list(view.users):
            if isinstance(source, complex):  # as in the gradient of a product with a number
                user.args = tuple(source.conjugate() if x is view else x for x in user.args)
            elif is_strided(fake_of(source)) and user.target is aten.clone.default:
                user.target, user.args, user.kwargs = _COMPUTED[view.target], (source,), {}
            elif is_strided(fake_of(source)) and user.target is view.target:
                user.target, user.args = aten.alias.default, (source,)
        if not view.users:
            graph.erase_node(view)
