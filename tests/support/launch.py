"""Runs a module in two CPU processes under `accelerate launch`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from support.trained import free_port


def launch_two(module, *arguments, config=None):
    """Run `python -m module arguments` on two ranks, and fail with their output if either does."""
    # --multi_gpu selects the torchrun launcher; without a GPU the ranks then talk over gloo.
    options = ["--config_file", config] if config else ["--multi_gpu", "--mixed_precision", "no"]
    options += ["--num_processes", "2", "--num_machines", "1", "--dynamo_backend", "no"]
    options += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "-m", module]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path]),
    }
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            output, _ = launcher.communicate(timeout=900)
        finally:
            launcher.send_signal(signal.SIGTERM)  # The launcher passes it on to its ranks.
    assert launcher.returncode == 0, output[-6000:]
