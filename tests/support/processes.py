"""Run Python in other processes, on loopback and under a timeout."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def run_python(*arguments, cwd, environments=({},), timeout=540):
    """Start one process for each environment, check that all succeed, and return their output."""
    shared = os.environ | LOOPBACK_CPU | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        processes = []
        for environment in environments:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=cwd,
                env=shared | environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(_end_with_children, process)
            processes.append(process)
        with suppress(subprocess.TimeoutExpired):
            all(process.wait(timeout) == 0 for process in processes)
        log.seek(0)
        output = log.read()
        assert [process.poll() for process in processes] == [0] * len(processes), output
    return output


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _end_with_children(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
