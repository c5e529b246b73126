"""Updates happen in place where that is safe, and give eager's results and aliases everywhere."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, check, check_steps, recording

import pipeline


def by_integers(cache, key, at):
    cache[1, :, 5] = key[:, 0]


def by_slices(cache, key, at):
    cache[1, :, 5:6] = key


def by_index(cache, key, at):
    cache[1][:, at] = key


def by_index_copy(cache, key, at):
    cache[1].index_copy_(1, at, key)


def by_index_copy_with_gaps(cache, key, at):
    cache[1, :, 2:9].index_copy_(1, at, key)


def by_transposed_view(cache, key, at):
    cache.transpose(1, 2)[1, 5] += key[:, 0]


def by_scatter(cache, key, at):
    cache[1].scatter_(1, at.expand(key.shape), key)


UPDATES = [by_integers, by_slices, by_index, by_index_copy, by_index_copy_with_gaps]
UPDATES += [by_transposed_view, by_scatter]


def cache_and_key(device):
    cache, key = torch.randn(2, 3, 256, 8, device=device), torch.randn(3, 1, 8, device=device)
    return cache, key, torch.tensor([4], device=device)


def assert_cache_is_not_copied(record):
    one_head = 256 * 8 * 4
    assert sum(kernel.bytes_moved for kernel in record.kernels) < one_head


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("update", UPDATES)
def test_update_of_one_row_does_not_copy_the_cache(device, update, dynamic):
    def fn(cache, key, at):
        update(cache, key, at)
        update(cache, key * 2, at + 1)
        return F.scaled_dot_product_attention(key[None], cache[1:], cache[:1])

    assert_cache_is_not_copied(check(fn, *cache_and_key(device), dynamic=dynamic))


def test_returned_view_of_an_updated_cache_is_no_copy(device):
    def fn(cache, key, at):
        cache[1][:, at] = key
        return cache[1, :, :200]

    assert_cache_is_not_copied(check(fn, *cache_and_key(device), exact=True))


def test_old_value_that_is_still_needed_survives(device):
    def fn(x, at):
        doubled = x @ x
        updated = doubled.index_fill(0, at, 0).slice_scatter(doubled[:2], 0, 3, 5)
        before = x.clone()
        x[at] = 7.0
        return updated, doubled[1:], before

    check(fn, torch.randn(6, 6, device=device), torch.tensor([1, 4], device=device))


def test_result_that_is_copied_to_its_source_stays_apart_from_it(device):
    def fn(x, y, at):
        updated = x.index_fill(0, at, 1)
        x.copy_(updated * 2)
        y.copy_(updated)
        return updated

    x, y = torch.randn(2, 6, 4, device=device)
    check(fn, x.clone(), y.clone(), torch.tensor([1, 4], device=device), exact=True)


def test_input_that_is_not_mutated_is_left_alone(device):
    x, at = torch.randn(6, 4, device=device), torch.tensor([1, 4], device=device)
    check(lambda x, at: x.index_fill(0, at, 1).select_scatter(x[0], 0, 2).sum(0), x, at)


def test_updates_that_read_what_they_overwrite(device):
    def fn(x, y, order):
        x[order] = x.clone()
        y[1:] = y[:-1] * 2
        y.diagonal().add_(y[0])
        order[order.clone()] = torch.arange(order.shape[0], device=x.device)
        return x + y

    x, y = torch.randn(70, 70, device=device), torch.randn(70, 70, device=device)
    check(fn, x, y, torch.randperm(70, device=device), exact=True)


def test_long_chain_of_row_writes(device):
    def fn(x):
        rows = x.new_zeros(12, 5)
        for step in range(1, 12):
            rows[step] = rows[step - 1] * 0.5 + x[step]
        return rows

    check(fn, torch.randn(12, 5, device=device), exact=True)


def test_mutation_of_inputs_that_share_memory(device):
    def fn(a, b):
        a.mul_(2)
        return b + 1

    whole = torch.randn(40, device=device)
    check(fn, whole[:30], whole[10:], exact=True)


def test_mutation_of_unusual_layouts(device):
    def fn(image, gapped, scalar, empty, at):
        image[:, at] += 1
        gapped.index_add_(0, at, gapped[:2] * 2)
        scalar.add_(image[0, 0, 0, 0])
        empty[at] = 1.0
        return image[1], gapped.t()

    image = torch.randn(2, 4, 5, 3, device=device).permute(0, 3, 1, 2)
    gapped, scalar = torch.randn(9, 11, device=device)[1::2, 1:8], torch.randn((), device=device)
    check(fn, image, gapped, scalar, gapped.new_empty(3, 0), torch.tensor([2, 0], device=device))


def test_later_call_that_is_aligned_differently(device):
    def fn(cache, rows, at):
        cache[at] = rows * 2
        return cache.sum(0)

    compiled = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})
    at = torch.tensor([3, 1], device=device)
    for offset in (0, 1, 2):
        cache, rows = (torch.randn(n * 64 + 2, device=device) for n in (5, 2))
        cache, rows = cache[offset:][:320].view(5, 64), rows[offset:][:128].view(2, 64)
        expected = cache.clone()
        assert_equal(compiled(cache, rows, at), fn(expected, rows, at))
        assert_equal(cache, expected, exact=True)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_returned_view_of_a_mutated_input_with_dynamic_sizes(device, whole, requires_grad):
    def fn(x):
        pairs = x.flatten(1, 2).unflatten(1, (-1, 2))
        (x if whole else pairs[:, :, :-1]).mul_(2)
        return pairs, pairs.split(5, 1)[1]

    compiled = pipeline.compile(fn, fullgraph=True, options={"fallback": "error"})
    data = torch.randn(200, device=device, requires_grad=requires_grad)
    for offset in (3, 5):
        ours, theirs = (data.clone().as_strided((3, 5, 4), (48, 4, 1), offset) for _ in range(2))
        torch._dynamo.mark_dynamic(ours, 0)
        for got, want in zip(compiled(ours), fn(theirs)):
            assert_equal(got, want, exact=True)
        assert_equal(ours, theirs, exact=True)


def test_autograd_sees_that_a_saved_tensor_was_overwritten(device):
    for _ in range(2):  # the second graph comes from the cache
        torch._dynamo.reset()
        weight, x = torch.ones(4, device=device, requires_grad=True), torch.ones(4, device=device)
        product = weight * x
        pipeline.compile(lambda x: x.mul_(2).sum(), fullgraph=True, options={"fallback": "error"})(
            x
        )
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            product.sum().backward()


def fill_transposed(y):
    y.t().masked_fill_(y.t() > 0, 1)


def fill_reshaped(y):
    y.view(-1).view(7, 4).t().masked_fill_(y > 0, 1)


def put_transposed(y):
    y.t()[torch.arange(2, device=y.device)] = 3


def add_to_windows(y):
    y[0].unfold(0, 2, 3).add_(1)
    y[1].unfold(0, 2, 3)[1].fill_(5)
    y.t().unfold(0, 2, 2).mul_(2)


def scale_each_of_several_windows(y):
    torch._foreach_mul_([y.unfold(1, 1, 3), y.unfold(1, 1, 4)[:, 1:]], 3)


def fill_expanded(y):
    y[:2].expand(3, 2, 7).fill_(1)


def write_to_one_copy(y):
    y[0].expand(1, 7).fill_(1e-9)
    y[1].expand(3, 7)[2].sub_(y[2])


VIEW_WRITES = [fill_transposed, fill_reshaped, put_transposed]
VIEW_WRITES += [add_to_windows, scale_each_of_several_windows, fill_expanded, write_to_one_copy]


@pytest.mark.parametrize("write", VIEW_WRITES)
def test_write_to_a_view_keeps_the_strides_and_the_rest_of_its_base(device, write):
    def fn(x):
        y = x * 2
        write(y)
        return y, y + 1

    check(fn, torch.randn(4, 7, device=device), exact=True)


def test_write_to_windows_with_dynamic_sizes_and_gradients(device):
    def fn(x):
        y = x * 2
        y.t().unfold(0, 2, 3).mul_(3)
        return y

    check(fn, torch.randn(4, 7, device=device, requires_grad=True), dynamic=True, backward=True)


def test_indexed_write_to_a_transposed_cache_does_not_copy_it(device):
    def fn(cache, key, at):
        cache.transpose(0, 1).index_copy_(0, at, key)

    cache, key = torch.randn(8, 64, 16, device=device), torch.randn(1, 8, 16, device=device)
    record = check(fn, cache, key, torch.tensor([5], device=device), exact=True)
    assert record.launches == 1
    assert not record.graphs[0].plan.named("host.alloc")


def after_a_dead_reduction(x, z):
    x.add_(torch.ones_like(z).gather(0, z.argmax(0, True))[0])


def beside_a_dead_reduction(x, z):
    after_a_dead_reduction(x, z)
    return z + 1


def through_an_expansion(x, z):
    x.expand(3, -1, -1).fill_(1)


@pytest.mark.parametrize(
    "fn", [after_a_dead_reduction, beside_a_dead_reduction, through_an_expansion]
)
def test_an_update_happens_once(device, fn):
    check(fn, torch.randn(4, 7, device=device), torch.randn(3, 4, 7, device=device), exact=True)


def update_then_read(a, b):
    a.add_(1)
    return b * 2


def assert_right_for_rows(compiled, rows, device):
    """Each call gets a matrix and one of its rows, or for None a vector of its own."""
    for row in rows:
        results = []
        for function in (compiled, update_then_read):
            a = torch.arange(48.0, device=device).view(12, 4).clone()
            results.append((function(a, a[0].clone() if row is None else a[row]), a))
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("rows", [(None, 1, None, 1), (0, 1, 2, None, 0)])
def test_inputs_may_overlap_otherwise_in_a_later_call(device, rows, dynamic):
    strict = {"fullgraph": True, "dynamic": dynamic, "options": {"fallback": "error"}}
    assert_right_for_rows(pipeline.compile(update_then_read, **strict), rows, device)


def test_ever_new_overlaps_go_to_pytorch_or_are_refused(device, monkeypatch):
    monkeypatch.setattr("pipeline.frontend.capture.overlaps._MOST_GRAPHS", 1)
    assert_right_for_rows(pipeline.compile(update_then_read), (None, 3), device)
    torch._dynamo.reset()
    strict = pipeline.compile(update_then_read, options={"fallback": "error"})
    with pytest.raises(pipeline.UnsupportedError, match="has overlapped the others"):
        assert_right_for_rows(strict, (None, 3), device)


@pytest.mark.parametrize("views_first", [False, True])
def test_an_absolute_offset_after_a_write_is_right_or_refused(device, views_first):
    def fn(x):
        early = x.as_strided((3,), (1,), 4)[1:]
        x.mul_(2)
        return (early if views_first else x.view(2, 4).as_strided((3,), (1,), 4)) + 1

    whole = torch.arange(12.0, device=device)
    check(fn, whole[:8], exact=True)
    torch._dynamo.reset()
    with pytest.raises(Exception, match="as_strided with a storage offset"):
        check(fn, whole[2:10], exact=True)


def test_a_write_to_a_slice_of_an_empty_expansion(device):
    def fn(x):
        y = x.unsqueeze(1).expand(-1, 17, -1).float()
        y[:, 1:].fill_(1)
        return y.sum(0)

    check(fn, torch.empty(0, 8, dtype=torch.float16, device=device), dynamic=True)


@pytest.mark.parametrize(("p", "training"), [(0.5, False), (0.0, True)])
def test_a_dropout_that_drops_nothing_is_its_input(device, p, training):
    def fn(x):
        hidden = x * 2
        torch.dropout(hidden, p, training).relu_()
        return hidden + 1, torch.dropout(x, p, training)

    x = torch.randn(4, 5, device=device)
    check(fn, x, exact=True)
    check(fn, x.clone().requires_grad_(), exact=True, backward=True)
    assert torch.equal(pipeline.export(fn, (x,))(x)[0], fn(x)[0])


def test_a_returned_input_replaces_no_other_output(device):
    def fn(x, y, z):
        x.mul_(2)
        return z + 1, z * 2, y.add_(1)

    def steps(fn):
        leaf, y, z = torch.randn(3, 4, 4, device=device)
        x = leaf.clone().requires_grad_() * 1
        outputs = fn(x, y := y.clone(), z.clone())
        assert outputs[2] is y
        return outputs, x

    check_steps(steps, fn)


MODULE_CHANGES = {
    "strides": lambda model: model.to(memory_format=torch.channels_last),
    "dtype": lambda model: model.half(),
    "sizes": lambda model: setattr(model[0].weight, "data", model[0].weight[:1, :, :1].clone()),
    "hook": lambda model: model[0].register_forward_hook(lambda module, inputs, y: y * 2),
    "pre-hook": lambda model: model[0].register_forward_pre_hook(lambda module, x: x[0] + 1),
    "global hook": lambda _: torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, y: y * 2 if isinstance(module, Scale) else None
    ),
}


class Scale(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 3, 4, 5, device=device))

    def forward(self, x):
        return x * self.weight


@pytest.mark.parametrize("change", MODULE_CHANGES)
@torch.no_grad()
def test_a_module_may_change_between_calls(device, change):
    model, x = torch.nn.Sequential(Scale(device)), torch.randn(2, 3, 4, 5, device=device)
    fast = pipeline.compile(model, fullgraph=True, options={"fallback": "error"})
    fast(x), fast(x)
    handle = MODULE_CHANGES[change](model)
    with handle if change.endswith("hook") else nullcontext():
        assert torch.equal(fast(x), model(x))
    assert torch.equal(fast(x), model(x))


@torch.no_grad()
def test_modules_that_share_a_graph_change_apart(device):
    models = [torch.nn.Sequential(Scale(device)) for _ in range(2)]
    x = torch.randn(2, 3, 4, 5, device=device)
    fast = pipeline.compile(
        lambda model, x: model(x), fullgraph=True, options={"fallback": "error"}
    )
    with recording() as record:
        fast(models[0], x), fast(models[1], x), fast(models[1], x)
        MODULE_CHANGES["strides"](models[1])
        for model in models[::-1]:
            assert torch.equal(fast(model, x), model(x))
    assert len(record.graphs) == 2


def test_a_weight_may_come_to_need_a_gradient(device):
    model, x = Scale(device).requires_grad_(False), torch.randn(2, 3, 4, 5, device=device)
    fast = pipeline.compile(model, fullgraph=True, options={"fallback": "error"})
    fast(x), fast(x)
    fast.requires_grad_()(x).sum().backward()
    assert torch.equal(model.weight.grad, x)
