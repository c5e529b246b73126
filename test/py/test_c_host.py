"""`Program.save_c`: the library against a stand-in driver, and the example on a GPU."""

import importlib.util
import os
import re
import shutil
from ctypes import CDLL, byref, c_char, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch
from helpers import needs_gpu
from stand_in_cuda import DTYPES, STREAM, Driver, Library, Refusal, describe, pip_cuda, shell
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import pipeline
from pipeline.c_host.binaries import LIBRARY
from pipeline.c_host.rebuild import for_c
from pipeline.errors import PipelineError, UnsupportedError
from pipeline.runtime import cuda
from pipeline.runtime.covering import cover

EXAMPLE = Path(__file__).parents[2] / "examples" / "deploy"
OLD_DRIVER = r"supports CUDA 11\.8, but this program needs 1\d\.0: install driver 5\d\d or newer"


def export(model, *args, shapes=None):
    return pipeline.export(model, args, dynamic_shapes=shapes, options={"fallback": "error"})


def example_script():
    spec = importlib.util.spec_from_file_location("deploy_export", EXAMPLE / "export.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return Driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def block():
    return example_script().Block().requires_grad_(False)


@pytest.fixture(scope="module")
def mlp(block, driver, tmp_path_factory):
    program = export(block, torch.randn(16, 512), shapes=({0: Dim("batch", max=64)},))
    return Library(program, tmp_path_factory.mktemp("mlp"), driver, "mlp")


def test_block_with_a_users_kernel_equals_eager(mlp, block, driver):
    held, program = driver.variable("held").value, mlp.load()
    for batch in (0, 1, 5, 16):
        x = torch.randn(batch, 512)
        torch.testing.assert_close(mlp.run(program, *mlp.prepare(x)), [block(x)])
    assert "cap_kernel" in {variant.binary("sm_90").name for variant in driver.launched}
    mlp.function("free")(program)
    assert driver.variable("held").value == held


def test_header_serves_cpp_and_only_the_interface_is_exported(mlp):
    shell("c++", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", mlp.folder / "include/mlp.h")
    symbols = shell("nm", "-Dj", "--defined-only", mlp.folder / "lib.so").split()
    names = ["load", "free", "error", "output_sizes", "workspace_size", "run", "seed"]
    names += ["input_count", "input_dtype", "output_count", "output_dtype"]
    assert {name for name in symbols if name[0] != "_"} == {f"mlp_{name}" for name in names}
    for side in ("input", "output"):
        assert mlp.function(f"{side}_count")() == 1
        dtypes = [DTYPES[mlp.function(f"{side}_dtype")(index)] for index in (-1, 0, 1)]
        assert dtypes == [None, torch.float32, None]


def test_temporaries_share_the_workspace(mlp):
    sizes = [len(mlp.prepare(torch.zeros(batch, 512))[2]) for batch in (32, 64)]
    assert (sizes[1] - sizes[0]) / (32 * 4) <= 3 * 1408  # gate, up and their product


def test_bad_calls_name_the_cause(mlp):
    for x, message in (
        (torch.zeros(65, 512), r"requires s\d+ <= 64, but .* dimension 0 of input 'x'\) is 65"),
        (torch.zeros(2, 511), "dimension 1 of input 'x' must be 512, not 511"),
        (torch.zeros(512), "input 'x' must have 2 dimensions, not 1"),
        (torch.zeros(2, 512).half(), "input 'x' must be float32, not float16"),
    ):
        with pytest.raises(Refusal, match=message):
            mlp.prepare(x)
    program, ([x], [y], workspace) = mlp.load(), mlp.prepare(torch.zeros(2, 512))
    shifted = torch.zeros(1025)[1:].view(2, 512)
    for arguments, message in (
        ((None, [x], [y], workspace), "program is a null pointer"),
        ((program, [x], [y], workspace[:-1]), "the workspace has .* bytes, but these sizes need"),
        ((program, [x], [y[:1]], workspace), "dimension 0 of output 0 must be 2, not 1"),
        ((program, [x], [x], workspace), "output 0 shares memory with input 'x'"),
        ((program, [shifted], [y], workspace), "address of input 'x' must be a multiple of 16"),
    ):
        with pytest.raises(Refusal, match=message):
            mlp.run(*arguments)
    mlp.function("free")(program)


def test_bad_loads_name_the_cause_and_hold_nothing(mlp, driver, tmp_path):
    held, weights = driver.variable("held").value, (mlp.folder / "mlp.weights").read_bytes()
    (tmp_path / "short").write_bytes(weights[:-1])
    (tmp_path / "other").write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    for name, message in (("none", "cannot open"), ("short", "truncated"), ("other", "altered")):
        with pytest.raises(Refusal, match=message):
            mlp.load(tmp_path / name)
    with pytest.raises(Refusal, match="while finding GPU 3"):
        mlp.load(device=3)
    for name, value, message in (
        ("capability", 86, "compiled for sm_90, but GPU 0 is sm_86"),
        ("version", 11080, OLD_DRIVER),
    ):
        with driver.setting(name, value), pytest.raises(Refusal, match=message):
            mlp.load()
    assert driver.variable("held").value == held


def test_python_names_a_driver_that_is_too_old(mlp, driver, monkeypatch):
    monkeypatch.setattr(cuda, "driver", lambda: driver.library)
    binary = mlp.variants[0].binary("sm_90")
    with driver.setting("version", 11080), pytest.raises(PipelineError, match=OLD_DRIVER):
        cuda._load.__wrapped__(binary, 0)
    newer = binary._replace(ptx="//\n.version 9.0\n")
    with driver.setting("version", 12080), pytest.raises(PipelineError, match="driver 580"):
        cuda._load.__wrapped__(newer, 0)


@pytest.fixture(scope="module")
def noisy(driver, tmp_path_factory):
    """Its replays must follow the sizes, the addresses, the data and the seed."""

    def model(x, w, bias):
        return torch.addmm(bias[::2], x, w), torch.rand(x.shape)

    shapes, options = ({0: Dim("n", min=2, max=8)}, None, None), {"mode": "reduce-overhead"}
    program = pipeline.export(model, operands(4), dynamic_shapes=shapes, options=options)
    return Library(program, tmp_path_factory.mktemp("noisy"), driver)


def operands(rows):
    return torch.randn(rows, 8), torch.randn(8, 3), torch.randn(6)


def run_noisy(library, program, inputs, outputs, workspace):
    """Checks the product of new data, and gives the random numbers."""
    x, w, bias = (x.normal_() for x in inputs)
    y, noise = library.run(program, inputs, outputs, workspace)
    torch.testing.assert_close(y, x @ w + bias[::2])
    return noise.flatten().tolist()


def test_random_numbers_follow_the_seed(noisy):
    first, second, memory = noisy.load(), noisy.load(), noisy.prepare(*operands(4))

    def draws(program, seed=None):
        if seed is not None:
            noisy.call("seed", program, c_uint64(seed), c_void_p(STREAM))
        return [tuple(run_noisy(noisy, program, *memory)) for _ in range(3)]

    assert len({*draws(first), *draws(second)}) == 6
    assert draws(first, 7) == draws(second, 7) == draws(first, 7)
    assert len({x for seed in (7, 8, 7 + 2**32) for x in draws(first, seed)}) == 9
    with pytest.raises(Refusal, match="program is a null pointer"):
        draws(None, 7)


def test_a_run_that_comes_again_is_one_graph(noisy, driver):
    held, program = driver.variable("held").value, noisy.load()
    inputs, outputs, workspace = whole = noisy.prepare(*operands(4))
    fewer = [inputs[0][:3], *inputs[1:]], [y[:3] for y in outputs], workspace
    elsewhere = inputs, [noisy.empty(y.shape, y.dtype) for y in outputs], workspace

    def queued(memory):
        """Whether it made launches of its own, and whether it launched a graph."""
        before = len(driver.launched), len(driver.replayed)
        run_noisy(noisy, program, *memory)
        return len(driver.launched) > before[0], len(driver.replayed) > before[1]

    for expected in ((True, False), (True, True), (False, True)):
        assert [queued(memory) for memory in (whole, fewer, elsewhere)] == [expected] * 3

    driver.captures[STREAM], replays = [], len(driver.replayed)  # as the caller's own capture
    noisy.run(program, *whole)
    assert len(driver.captures.pop(STREAM)) == 4 and len(driver.replayed) == replays

    for _ in range(32):
        noisy.run(program, [noisy.empty((4, 8), torch.float32), *inputs[1:]], outputs, workspace)
    assert queued(whole) == (True, False)  # it was forgotten
    noisy.function("free")(program)
    assert driver.variable("held").value == held


def test_older_libraries_get_plain_launches_and_products(noisy, driver):
    with driver.setting("version", 12020), driver.setting("has_epilogues", 0):
        program, memory, replays = noisy.load(), noisy.prepare(*operands(4)), len(driver.replayed)
        assert (c_char * 32).in_dll(driver.library, "opened").value == b"libcublas.so.12"
        for _ in range(3):
            run_noisy(noisy, program, *memory)
    assert len(driver.replayed) == replays


def test_the_real_cublas_has_every_function():
    """The library looks for those of cuBLASLt among what cuBLAS loads."""
    real = CDLL(str(next(pip_cuda("*/lib/libcublas.so.*").glob("libcublas.so.*"))))
    names = re.findall(r"F\((cublas\w+)", (LIBRARY / "driver.h").read_text())
    assert "cublasLtMatmul" in names and not [name for name in names if not hasattr(real, name)]


def test_products_views_and_mutation(driver, tmp_path):
    def model(x, w, cube, total):
        n, y = x.shape[0], x @ w
        total.add_(1)
        stacked = x.expand(3, n, 8)
        return (
            *(y, y, y.t(), y[:, 1], x, cube.permute(4, 3, 2, 1, 0)),
            x.t() @ x,
            x[:, ::2] @ w[::2, 1:5],
            x[:1].expand(n, 8) @ w[:, :1],
            x[:, :0] @ w[:0],
            torch.addmm(x[:, :1], x, w, alpha=0.5, beta=-2),
            torch.baddbmm(w[0], stacked, w.expand(3, 8, 6)),
            torch.bmm(stacked.transpose(1, 2), stacked),
            x.bfloat16() @ w.bfloat16(),
            x.double() @ w.double(),
            y * (n / 3),
        )

    def inputs(n):
        shapes = (n, 8), (8, 6), (2, 3, 2, 3, 2), (4,)
        return [torch.randint(-4, 5, shape).float() for shape in shapes]

    program = export(model, *inputs(4), shapes=({0: Dim("n")}, None, None, None))
    library = Library(program, tmp_path, driver)
    loaded = library.load()
    for n in (1, 7):
        given = inputs(n)
        placed, outputs, workspace = library.prepare(*given)
        torch.testing.assert_close(library.run(loaded, placed, outputs, workspace), model(*given))
        torch.testing.assert_close(placed, given)
    huge = describe(placed)
    huge[0].sizes[0] = 2**54
    with pytest.raises(Refusal, match="too large"):
        library.call("workspace_size", huge, byref(c_size_t()))


def test_sizes_of_0_and_1_give_eagers_result_or_are_refused(driver, tmp_path):
    def model(x):
        return x[:2].sum(0) + x[0], x.squeeze(0) * 2

    library = Library(
        export(model, torch.randn(6, 4), shapes=({0: Dim("n", max=8)},)), tmp_path, driver
    )
    loaded = library.load()
    for x in (torch.randn(1, 4), torch.randn(2, 4)):
        torch.testing.assert_close(library.run(loaded, *library.prepare(x)), model(x))
    with pytest.raises(Refusal, match=r"dimension 0 of input 'x' is 0: .*IndexError"):
        library.prepare(torch.zeros(0, 4))


def test_a_size_that_overflows_a_dtype_is_refused(driver, tmp_path):
    def model(x, index):
        return torch.full_like(x, x.shape[0]) + x[index]

    def inputs(n):
        return torch.ones(n, dtype=torch.int8), torch.zeros(n, dtype=torch.int64)

    n = Dim("n")
    library = Library(export(model, *inputs(4), shapes=({0: n}, {0: n})), tmp_path, driver)
    loaded = library.load()
    assert library.run(loaded, *library.prepare(*inputs(100)))[0].tolist() == [101] * 100
    with pytest.raises(Refusal, match="to 127"):
        library.run(loaded, *library.prepare(*inputs(200)))
    here = bytes(Path(__file__).parent)
    assert not any(here in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_refusals_name_the_cause_and_write_nothing(tmp_path):
    def factors(x):
        return torch.geqrf(x)[0]

    folder, x = tmp_path / "out", torch.randn(4, 3)
    line = factors.__code__.co_firstlineno + 1
    for program, message in (
        (
            pipeline.export(factors, (x,)),
            rf"aten\.geqrf\.\w+ at .*test_c_host\.py:{line} needs PyTorch",
        ),
        (export(lambda x: x @ x.t(), x.long()), r"aten\.mm\.default .* for torch\.int64"),
        (export(lambda x: attend(x, x, x), x.double()), r"attention.default at .*test_c_host"),
        (export(lambda x: x + 1, x.t()), "input 'x' is not contiguous"),
        (export(lambda x: (x + 1, 3), x), "output 1 is not a tensor"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            program.save_c(folder)
    with pytest.raises(ValueError, match="name must be a C identifier"):
        program.save_c(folder, name="my-model")
    assert not folder.exists()


def test_a_loaded_program_says_why_it_needs_pytorch(tmp_path):
    export(lambda x: x.sort().values, torch.randn(4)).save(tmp_path / "file")
    with pytest.raises(UnsupportedError, match=r"(?s)aten\.sort.*program that export returned"):
        pipeline.load(tmp_path / "file").save_c(tmp_path / "out")


def test_the_config_that_timing_chose_reaches_c(block):
    program = export(block, torch.randn(2, 512))
    (kernel,) = (kernel for kernel in program.kernels if kernel.configs)
    winner = kernel.alternatives[0](facts := kernel.example_facts)
    kernel.tuned[facts, (2 * 1408,)] = winner
    graph = for_c(program._exported).graph
    assert winner.warps != kernel.variant(facts).warps
    assert cover(graph.plan, graph.kernels.values(), "sm_90")[kernel.name][facts] is winner


@needs_gpu
def test_example_on_the_gpu(tmp_path, capsys):
    def show(text):
        with capsys.disabled():
            print(f"\n{text}")

    folder, build = tmp_path / "mlp", tmp_path / "build"
    example_script().main(folder)
    try:
        shell("cmake", "-S", EXAMPLE, "-B", build, f"-DPROGRAM={folder}")
        shell("cmake", "--build", build, "--parallel")
        paths = [os.environ.get("LD_LIBRARY_PATH"), str(pip_cuda("*/lib/libcublas.so.*"))]
        env = {**os.environ, "LD_LIBRARY_PATH": ":".join(filter(None, paths))}
        show(report := shell(build / "run_mlp", folder, env=env, timeout=60))
        assert report.count("equals eager") == 3
        linked = [line.split()[0] for line in shell("ldd", build / "run_mlp").splitlines()]
        show(f"ldd: {' '.join(linked)}")
        assert not [name for name in linked if any(x in name for x in ("python", "torch", "c10"))]
        if not shutil.which("compute-sanitizer"):
            pytest.skip("the example ran, but there is no compute-sanitizer to check it")
        checker = "compute-sanitizer", "--error-exitcode=1", "--print-limit=5"
        show(report := shell(*checker, build / "run_mlp", folder, 1, env=env, timeout=120))
        assert "ERROR SUMMARY: 0 errors" in report
    except Exception:
        show((folder / "program.c").read_text())
        raise
