import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from playwright.sync_api import sync_playwright

from fimi_banking.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, timeout=180_000)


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
