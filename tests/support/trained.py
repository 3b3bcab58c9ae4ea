"""A pocket student that can really freeze a card, and a real server for it.

Import the fixtures into a conftest.py or a test module. Training happens once for a whole test
session, also under xdist: a finished stage is only loaded.
"""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from filelock import FileLock

FAMILY = "freeze_card"


def card_tasks(count, pool="validation"):
    """Return tasks of the family that the student knows. It has seen only the train split."""
    from fimi_banking.tasks.families.cards import freeze_card

    return [freeze_card.task(index, pool=pool) for index in range(count)]


def _train(folder):
    from fimi_banking.env.reference import reference_dialog
    from fimi_banking.settings.recipes import SftRecipe
    from fimi_banking.training.models.pocket import copy_drills, pocket_model, pocket_tokenizer
    from fimi_banking.training.sft import train_sft

    dialogs = [reference_dialog(task) for task in card_tasks(800, "train")]
    tokenizer = pocket_tokenizer(dialogs)
    model = pocket_model(tokenizer, width=64, layers=2)
    shared = {"optimizer": "muon", "learning_rate": 6e-3, "checkpoint_every": 1000}
    drills = SftRecipe(steps=400, **shared)  # At a constant rate, copying swings from step to step.
    train_sft(model, tokenizer, list(islice(copy_drills(), 6400)), drills, folder / "drills")
    train_sft(
        model, tokenizer, dialogs, SftRecipe(steps=300, batch_size=8, **shared), folder / "card"
    )
    (folder / "ready").touch()


@pytest.fixture(scope="session")
def trained_checkpoint(tmp_path_factory):
    """The folder of the trained student. Treat it as read-only."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "ready").exists():
            _train(folder)
    return folder / "card"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="session")
def served_checkpoint(trained_checkpoint, tmp_path_factory):
    """The base URL of `transformers serve`, whose model name is `str(trained_checkpoint)`."""
    with served(trained_checkpoint, tmp_path_factory.mktemp("serve") / "output.txt") as url:
        yield url


@contextmanager
def served(checkpoint, log):
    """Run `transformers serve` on loopback, and yield its base URL."""
    port = free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", checkpoint]
    command += f"--device cpu --dtype float32 --host 127.0.0.1 --port {port}".split()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    try:
        deadline = time.monotonic() + 600
        while not _answers(f"http://127.0.0.1:{port}/health"):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.3)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def _answers(url):
    try:
        with build_opener(ProxyHandler({})).open(url, timeout=10):
            return True
    except OSError:
        return False
