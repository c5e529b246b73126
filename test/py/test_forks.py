"""A process that forks while another of its threads compiles."""

import os
import subprocess
import sys

# It hides the GPU, which no child of a fork can use.
SCRIPT = """
import faulthandler, os, threading, torch, pipeline
from pipeline import forks

def compile_and_run():
    x = torch.arange(4.0)
    assert pipeline.compile(lambda x: x * 2)(x).tolist() == [0, 2, 4, 6]
    assert pipeline.export(lambda x: x + 1, (x,)).kernels[0].binary

def fork_during(work, waits_for_the_fork=False):
    inside, forked = threading.Event(), threading.Event()

    def linger(module):
        registration.remove()
        inside.set()
        forked.wait(60 if waits_for_the_fork else 0.3)

    registration = pipeline.register_pass(after="import")(linger)
    (thread := threading.Thread(target=work)).start()
    assert inside.wait(60)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        torch.compiler.reset()
        compile_and_run()
        os._exit(0)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

compile_and_run()
fork_during(lambda: pipeline.compile(lambda x: x.sin())(torch.ones(3)))
forks._PATIENCE_SECONDS = 0.1
fork_during(lambda: pipeline.export(lambda x: x.exp(), (torch.ones(3),)), waits_for_the_fork=True)
compile_and_run()
"""


def test_the_child_can_compile():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
