"""Loss functions and their gradients."""

import pytest
import torch
import torch.nn.functional as F
from helpers import check

each_reduction = pytest.mark.parametrize(
    ("reduction", "dynamic"), [("none", False), ("mean", False), ("mean", True), ("sum", False)]
)


@each_reduction
def test_class_losses(device, reduction, dynamic):
    def fn(x, target, weight):
        return (
            F.cross_entropy(x[..., 0], target[:, 0], reduction=reduction, ignore_index=-7),
            F.nll_loss(x, target, weight, reduction=reduction, ignore_index=-7),
            F.nll_loss(x[0, :, 0], target[0, 0], weight, reduction=reduction),
        )

    x = torch.randn(6, 9, 3, device=device, requires_grad=True)
    target = torch.randint(9, (6, 3), device=device)
    target[2] = -7
    check(fn, x, target, torch.rand(9, device=device), backward=True, dynamic=dynamic)


def test_mean_over_no_targets_is_nan_with_no_gradient(device):
    x = torch.randn(4, 5, device=device, requires_grad=True)
    check(
        lambda x, t: F.cross_entropy(x, t), x, torch.full((4,), -100, device=device), backward=True
    )


def test_losses_of_an_empty_batch(device):
    x, target = (
        torch.randn(0, 3, device=device, requires_grad=True),
        torch.zeros(0, device=device).long(),
    )
    check(
        lambda x, t: (F.cross_entropy(x, t), F.smooth_l1_loss(x.detach(), x.detach() * 2)),
        x,
        target,
        backward=True,
    )


@each_reduction
def test_elementwise_losses(device, reduction, dynamic):
    def fn(x, target, weight):
        return (
            F.mse_loss(x, target, reduction=reduction),
            F.l1_loss(x, target, reduction=reduction),
            F.smooth_l1_loss(x, target, reduction=reduction, beta=0.5),
            F.huber_loss(x, target, reduction=reduction, delta=0.7),
            F.binary_cross_entropy(
                x.sigmoid(), target, None if dynamic else weight, reduction=reduction
            ),
            F.binary_cross_entropy_with_logits(x, target, pos_weight=weight, reduction=reduction),
            F.kl_div(x, target, reduction="sum"),
        )

    x, target = (
        torch.randn(6, 9, device=device, requires_grad=True),
        torch.rand(6, 9, device=device),
    )
    check(fn, x, target, torch.rand(9, device=device), backward=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loss_over_two_softmaxes_reads_its_rows_in_one_kernel(device, dynamic):
    def loss(student, teacher):
        return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean")

    student, teacher = torch.randn(2, 300, 200, device=device)
    record = check(loss, student, teacher, dynamic=dynamic)
    assert [k.bytes_moved >= student.nbytes for k in record.kernels].count(True) == 1


@pytest.mark.parametrize("whole", [torch.amax, torch.var, torch.argmax, torch.sum])
def test_any_reduction_of_all_rows_may_follow_their_own(device, whole):
    x = torch.randn(150, 200, device=device)
    check(lambda x: whole(x * x.amax(1, keepdim=True)), x)
