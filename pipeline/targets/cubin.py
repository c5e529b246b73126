"""From TTIR to GPU binaries: out of the cache, or through Triton, in parallel."""

import pickle
from collections.abc import Iterable

from pipeline.errors import UnsupportedError
from pipeline.targets import cache, triton_private, workers
from pipeline.targets.binary import Binary, Request
from pipeline.targets.target import TARGETS

# A worker takes about as long to start as this many kernels take to compile.
_KERNELS_PER_START = 4

pool = workers.Pool()


def compile_one(request: Request) -> Binary:
    return compile_all([request])[0]


def compile_all(requests: Iterable[Request]) -> list[Binary]:
    """Workers begin on each request at once, while a lazy `requests` is making the next."""
    fingerprint = triton_private.fingerprint()
    keys: list[str] = []
    binaries: dict[str, Binary] = {}
    jobs: dict[str, tuple[Request, workers.Job]] = {}
    for request in requests:
        key = cache.key_of(fingerprint, request)
        keys.append(key)
        if key in binaries or key in jobs:
            continue
        if entry := cache.read("kernels", key):
            binaries[key] = pickle.loads(entry)
            continue
        if request.target not in TARGETS and not triton_private.compiles_for(request.target):
            raise UnsupportedError(f"this release of Triton cannot compile for {request.target}")
        pool.start(len(jobs) + 1 - _KERNELS_PER_START)
        jobs[key] = request, pool.offer(request)

    # Workers take jobs from the front, and this thread from the back.
    mine = {key: _compile_here(todo) for key, (todo, job) in reversed(jobs.items()) if job.cancel()}
    for key, (request, job) in jobs.items():
        binary = mine[key] if key in mine else job.result()
        binaries[key] = binary or workers.compile_alone(request)
        cache.write("kernels", key, pickle.dumps(binaries[key]))
    return [binaries[key] for key in keys]


def _compile_here(request: Request) -> Binary | None:
    try:
        return triton_private.compile_ttir(request)
    except Exception:
        return None  # the reason went to stderr, where only a second run can collect it
