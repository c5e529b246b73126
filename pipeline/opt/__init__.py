"""`pipeline-opt`: what `mlir-opt` is to MLIR, for these dialects and passes."""

import os
import signal
import sys


def main() -> int:
    """Works in a child process, so that a crash in native code also ends in a message."""
    for stop in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(stop, signal.SIG_DFL)
    child = os.fork()
    if not child:
        from pipeline.opt.driver import run

        return run(sys.argv[1:])
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: os.kill(child, number))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status >= 0:
        return status
    if -status in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE):
        return 128 - status
    print(
        f"pipeline-opt: error: stopped by {signal.Signals(-status).name} inside MLIR or Triton; "
        "--mlir-print-ir-before-all shows how far it got",
        file=sys.stderr,
    )
    return 1
