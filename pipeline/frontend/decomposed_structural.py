"""Rarer structural ops and losses, for which PyTorch's decomposition serves in place of a rule."""

from pipeline.frontend.registry import aten

OPS = [
    aten.affine_grid_generator,
    aten.as_strided_copy,
    aten.block_diag,
    aten.channel_shuffle,
    aten.col2im,
    aten.grid_sampler_2d,
    aten.im2col,
    aten.max_unpool2d,
    aten.max_unpool3d,
    aten.multi_margin_loss,
    aten.multilabel_margin_loss_forward,
    aten.rot90,
    aten.soft_margin_loss,
    aten.soft_margin_loss_backward,
]
