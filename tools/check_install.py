"""Installs the package into fresh environments outside the checkout, and uses it there.

One gets a wheel of the working tree, and one the last commit by its git URL. Each resolves its own
dependencies, which take about 6 GB, unless it is `--offline`. The README's examples run in both.
"""

import argparse
import os
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_LEFTOVERS = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")

_PROGRAM = """
import runpy
import sys
from importlib.metadata import metadata, version
from pathlib import Path

import torch

model, x = torch.nn.RMSNorm(40).requires_grad_(False), torch.randn(3, 40)
assert "pipeline" not in sys.modules
strict = {"fallback": "error", "interpret": True}
compiled = torch.compile(model, backend="pipeline", fullgraph=True, options=strict)
torch.testing.assert_close(compiled(x), model(x))

import pipeline

assert Path(pipeline.__file__).is_relative_to(sys.prefix), pipeline.__file__
program = pipeline.export(model, (x,), target="sm_90", options=strict)
program.save_c("library", name="norm")
Path("norm.mlir").write_text(program.ir(after="import"))
program.save("norm.pipeline")
torch.testing.assert_close(pipeline.load("norm.pipeline")(x), model(x))

assert metadata("torch-ttir-pipeline").get_payload().startswith("# pipeline"), "it has no README"
runpy.run_path("examples.py", run_name="__main__")
device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"torch {version('torch')}, Triton {version('triton')} and {device}")
"""


def run(folder: Path, *command: str | Path) -> str:
    """A command's output. Nothing in its environment leads to the checkout or the user's cache."""
    environment = {name: text for name, text in os.environ.items() if name != "PYTHONPATH"}
    environment["PIPELINE_CACHE_DIR"] = str(folder / "cache")
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    require(done.returncode == 0, f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def require(condition: object, problem: str) -> None:
    if not condition:
        raise SystemExit(f"error: {problem}")


def build_wheel(folder: Path, offline: bool) -> Path:
    """From a copy, since setuptools would pack whatever an earlier build left in `build/`."""
    source = shutil.copytree(ROOT, folder / "source", ignore=_LEFTOVERS)
    files = (path for path in (source / "pipeline").rglob("*") if path.is_file())
    expected = {path.relative_to(source).as_posix() for path in files} | {"torch_ttir_pipeline.py"}
    flags = ["--no-build-isolation", "--no-index"] if offline else []
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", *flags, source)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    require(packed >= expected, f"the wheel lacks {sorted(expected - packed)}")
    require(packed <= expected, f"the wheel also holds {sorted(packed - expected)}")
    return wheel


def install(requirement: str, environment: Path, offline: bool) -> None:
    venv.create(environment, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
    if offline:  # Python reads no `.pth` files in these folders, so an editable install stays out
        (packages,) = environment.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"] * offline
    run(environment, *pip, "install", "--no-compile", *flags, requirement)


def use(environment: Path, folder: Path) -> str:
    """Returns the versions that it ran with."""
    python, opt = environment / "bin" / "python", environment / "bin" / "pipeline-opt"
    examples = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    require(examples, "the README has no example")
    (folder / "examples.py").write_text("\n".join(examples), "utf-8")
    versions = run(folder, python, "-c", _PROGRAM).splitlines()[-1]
    for name in ("CMakeLists.txt", "include/norm.h", "load.c", "program.c", "norm.weights"):
        require((folder / "library" / name).is_file(), f"save_c wrote no {name}")
    fused = run(folder, opt, "--fuse", "norm.mlir")
    require("kern.reduce" in fused, f"pipeline-opt made no kernel:\n{fused}")
    listing = run(folder, python, "-m", "pipeline.cache")
    require(re.search(r"graphs +[1-9]", listing), f"the cache holds no graph:\n{listing}")
    return versions


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--offline", action="store_true", help="borrow the dependencies of this environment")
    add("--only", choices=("wheel", "git"))
    add("--url", default=f"git+{ROOT.as_uri()}", help="default: this checkout's last commit")
    options = parser.parse_args()
    for kind in [options.only] if options.only else ["wheel", "git"]:
        with tempfile.TemporaryDirectory() as temporary:
            built, home, work = (Path(tempfile.mkdtemp(dir=temporary)) for _ in range(3))
            source = build_wheel(built, options.offline) if kind == "wheel" else options.url
            install(str(source), home, options.offline)
            name = "wheel" if kind == "wheel" else "git URL"
            print(f"The {name} works, with {use(home, work)}.", flush=True)


if __name__ == "__main__":
    main()
