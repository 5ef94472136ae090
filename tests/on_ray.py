"""Runs a study on a local Ray, and once a shard is written kills the `driver`, or one `worker` of two."""

import gc
import os
import signal
import sys

import psutil

gc.set_threshold(200_000)  # as in the CLI, where it saves seconds of the imports

import truthshift  # noqa: E402
from truthshift.engine.checkpoint import Checkpoint  # noqa: E402
from truthshift.jobs import runner  # noqa: E402
from truthshift.reports import rendering  # noqa: E402

write_shard = runner.write_atomically


def write_and_kill(*arguments):
    runner.write_atomically = write_shard
    write_shard(*arguments)
    if sys.argv[3] == "driver":
        os.kill(os.getpid(), signal.SIGKILL)
    element = psutil.Process().children(recursive=True)
    os.kill(next(child.pid for child in element if "ray::_Replica" in " ".join(child.cmdline())), signal.SIGKILL)
    print("killed")


runner.write_atomically = write_and_kill
Checkpoint.load_model = lambda *_, **__: sys.exit("The driver loaded weights.")
rendering._get_chart_library = lambda: ""  # no browser opens these reports, and bundling takes seconds
worker_count = 2 if sys.argv[3] == "worker" else 1  # each worker imports torch
cells = truthshift.study(*sys.argv[1:3], ray="local", workers=worker_count).cells
print(*cells["status"], *cells["error"].dropna())
