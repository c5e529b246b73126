"""Runs each .mlir file's RUN lines, with this checkout's `pipeline-opt` and Triton's FileCheck."""

import os
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit provides it
root = Path(__file__).resolve().parents[2]
file_check = Path(find_spec("triton").origin).with_name("FileCheck")

config.name = "pipeline"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(root / "test" / "lit")
config.test_exec_root = str(root / "build" / "lit")
config.substitutions += [
    ("pipeline-opt", shlex.join([sys.executable, str(root / "tools" / "opt.py")])),
    ("FileCheck", shlex.join([str(file_check), "--enable-var-scope"])),
]
config.environment["PIPELINE_CACHE_DIR"] = str(root / "build" / "lit" / "cache")
for name in ("MALLOC_PERTURB_", "GLIBC_TUNABLES"):
    if name in os.environ:
        config.environment[name] = os.environ[name]
