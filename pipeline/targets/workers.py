"""Processes that run Triton's compile step, which holds Python's lock for most of its time.

A worker is this module run as a program: it imports neither torch nor the user's `__main__`.
Workers only ever take work off the caller, who does whatever none of them has begun. So it is
harmless when they start late, or not at all.
"""

import io
import os
import pickle
import queue
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import IO, Any, TypeAlias

from pipeline import failures
from pipeline.targets import triton_private
from pipeline.targets.binary import Binary, Request

_MOST_WORKERS = 8
_IDLE_SECONDS = 60

Job: TypeAlias = Future[Binary | None]  # None where the worker failed


def _spawn(stderr: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "pipeline.targets.workers"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )


def _send(pipe: IO[bytes], message: Any) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


class Pool:
    """Each worker has a thread here that feeds it, and ends it once it has long been idle."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)  # the jobs and threads are the parent's

    def _forget(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Request, Job]] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    def start(self, count: int) -> None:
        """Has up to `count` workers running, as far as there are cores. It does not wait."""
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        count = min(count, _MOST_WORKERS, len(os.sched_getaffinity(0)) - 1)
        for _ in range(count - len(self._threads)):
            thread = threading.Thread(target=self._feed, name="pipeline-worker", daemon=True)
            thread.start()
            self._threads.append(thread)

    def offer(self, request: Request) -> Job:
        """A job that the caller must take back, with `cancel`, before waiting for it."""
        job: Job = Future()
        if any(thread.is_alive() for thread in self._threads):
            self._jobs.put((request, job))
        return job

    def _feed(self) -> None:
        ends = (queue.Empty, OSError, EOFError, pickle.UnpicklingError)
        with suppress(*ends), _spawn(subprocess.DEVNULL) as worker:
            assert worker.stdin and worker.stdout
            try:
                fingerprint = pickle.load(worker.stdout)
                while True:
                    request, job = self._jobs.get(timeout=_IDLE_SECONDS)
                    if fingerprint != triton_private.fingerprint():
                        return  # the settings here are not, or no longer, the worker's
                    if job.set_running_or_notify_cancel():
                        binary = None
                        try:
                            _send(worker.stdin, request)
                            binary = pickle.load(worker.stdout)
                        finally:
                            job.set_result(binary)
            finally:
                worker.kill()  # a forked child may hold its pipe open


def compile_alone(request: Request) -> Binary:
    """Compiles in a new process, which survives a crash, may try twice, and has the diagnostics."""
    with _spawn(subprocess.PIPE) as worker:
        output, diagnostics = worker.communicate(pickle.dumps(request))
    if worker.returncode:
        details = diagnostics.decode(errors="replace").strip()[:4000]
        what = (
            f"Triton could not compile a kernel for {request.target} "
            f"(exit status {worker.returncode}):\n{details}"
        )
        flags = f"--emit=ptx --target={request.target}"
        raise failures.internal_error(what, failures.lines_in(request.ttir), request.ttir, flags)
    replies = io.BytesIO(output)
    pickle.load(replies)
    return pickle.load(replies)


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Triton prints some of its errors
    _send(replies, triton_private.fingerprint())
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        try:
            _send(replies, triton_private.compile_with_second_try(request))
        except Exception as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    _serve()
