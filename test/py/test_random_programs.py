"""Random programs equal eager. PIPELINE_TEST_SEEDS=first:last runs others, or more."""

import os
import random

import pytest
import torch
from helpers import check
from random_programs import generate

FIRST, LAST = map(int, os.environ.get("PIPELINE_TEST_SEEDS", "0:24").split(":"))


@pytest.mark.parametrize("seed", range(FIRST, LAST))
def test_random_program(device, seed):
    rng = random.Random(seed)
    program, inputs = generate(rng, device)
    print(program, [(x.shape, x.stride(), x.dtype) for x in inputs])
    options = {"schedule": rng.choice((0, 0, rng.randrange(8)))}
    for x in inputs if seed % 4 == 3 else ():
        torch._dynamo.maybe_mark_dynamic(x, list(range(x.ndim)))
    check(lambda *args: program(*args), *inputs, options=options)
