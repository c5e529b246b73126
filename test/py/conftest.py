"""What every test gets: verified IR, a cache of its own, a fresh Dynamo and a fixed seed."""

import os
import random

import helpers
import pytest
import torch
from torch.compiler._cache import CacheArtifactManager

from pipeline.runtime.kernel import assemble

os.environ.setdefault("PIPELINE_VERIFY", "1")
torch._dynamo.config.fail_on_recompile_limit_hit = True


@pytest.fixture
def device():
    """The GPU, or else the CPU, where kernels run in the interpreter."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("PIPELINE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def _fresh_compiler(request):
    torch._dynamo.reset()
    torch.manual_seed(0)
    with helpers.recording() as record, CacheArtifactManager.with_fresh_cache():
        yield
    # Without a GPU, this shows that Triton takes the kernels that the interpreter ran.
    count = min(int(os.environ.get("PIPELINE_TEST_CUBINS", 0)), len(record.variants))
    if count and not torch.cuda.is_available():
        assemble(random.Random(request.node.name).sample(record.variants, count), "sm_90")
