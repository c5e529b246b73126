"""A matrix product whose result has rows that do not start at aligned addresses.

Padding it would cost a copy of the result. But every eighth row of 16-bit numbers is misaligned
alike, so each of those eight sets is an aligned product of its own, after a few columns.
"""

import torch
from torch import Tensor

from pipeline.dialects.kern import ALIGNMENT
from pipeline.torch_private import reinterpret_tensor as view


def multiply_wide(a: Tensor, b: Tensor) -> Tensor:
    (rows, depth), columns = a.shape, b.shape[1]
    sets = ALIGNMENT // a.itemsize
    shift, each = -columns % sets, rows // sets
    width = (columns - shift * (sets - 1)) // sets * sets
    edge = -((width - columns) // sets) * sets
    if not each or not 0 < edge <= width:
        return torch.mm(a, b)
    result = a.new_empty(rows, columns)
    (a_row, a_step), (b_step, b_column) = a.stride(), b.stride()
    # Set i is rows i, i + sets, ... from column i * shift on.
    torch.bmm(
        view(a, (sets, each, depth), (a_row, sets * a_row, a_step), 0),
        view(b, (sets, depth, width), (shift * b_column, b_step, b_column), 0),
        out=view(result, (sets, each, width), (columns + shift, sets * columns, 1), 0),
    )
    # The first and the last `edge` columns are a batch of two.
    edges = torch.bmm(
        view(a, (2, rows, depth), (0, a_row, a_step), 0),
        view(b, (2, depth, edge), ((columns - edge) * b_column, b_step, b_column), 0),
    )
    view(result, (2, rows, edge), (columns - edge, columns, 1), 0).copy_(edges)
    if rows % sets:
        torch.mm(a[each * sets :], b, out=result[each * sets :])
    return result


_library = torch.library.Library("pipeline", "FRAGMENT")
_library.define("wide_mm(Tensor a, Tensor b) -> Tensor")
_library.impl("wide_mm", multiply_wide, "CompositeExplicitAutograd")
wide_mm = torch.ops.pipeline.wide_mm.default
