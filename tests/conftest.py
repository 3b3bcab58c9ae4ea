import os
from pathlib import Path
from typing import NamedTuple

import pytest

from fimi_banking.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def reference_data():
    """The folder of other projects' files, which this repository does not carry."""
    folder = os.environ.get("FIMI_REFERENCE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set FIMI_REFERENCE_DATA to a folder of upstream cases, verdicts and runs")
    return Path(folder).resolve()


@pytest.fixture
def fimi(capsys):
    """Run the command line in this process."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
