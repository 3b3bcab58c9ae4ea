"""One smoke reproduction: from a built wheel, away from the checkout, offline, and interrupted."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest

from fimi_banking.pipeline.plan import arms
from fimi_banking.runs.records import Run
from fimi_banking.settings.profiles import load_profile

pytestmark = pytest.mark.smoke

ROOT = Path(__file__).parents[2]
REPRODUCE = ["reproduce", "--profile", "smoke", "--set", "evaluation.trials=3", "--out", "work"]

# Every Python process loads this, kernels included. It refuses and logs any use of the network.
AIR_GAP = """
import os, sys

def refuse(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(os.environ["REFUSED_HOSTS"], "a") as log:
            print(host, file=log)
        raise OSError(f"no network: {host}")

sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The wheel, installed in a folder that comes before the checkout on Python's path."""
    home = tmp_path_factory.mktemp("installed")
    site, pip = home / "site", [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", home, ROOT], check=True)
    subprocess.run([*pip, "install", *offline, "--target", site, *home.glob("*.whl")], check=True)
    (site / "sitecustomize.py").write_text(AIR_GAP)
    environment = os.environ | {"PYTHONPATH": str(site), "REFUSED_HOSTS": str(home / "refused")}

    def start(*words):
        command = [sys.executable, *words]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # A shell's background job ignores Ctrl-C, and its children would inherit that.
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(command, cwd=home, env=environment, preexec_fn=heed, **pipes)

    return SimpleNamespace(home=home, site=site, start=start, fimi=str(site / "bin" / "fimi"))


@pytest.fixture(scope="module")
def study(installed):
    """The workspace of a reproduction that got Ctrl-C once its base model was trained."""
    work = installed.home / "work"
    base = work / "notebooks" / "train_lapsed_base.ipynb"
    first = installed.start(installed.fimi, *REPRODUCE)
    while first.poll() is None and not base.exists():
        time.sleep(0.1)
    first.send_signal(signal.SIGINT)
    interrupted = first.communicate()[1]
    assert first.returncode == 130, interrupted
    second = installed.start(installed.fimi, *REPRODUCE)
    out, progress = second.communicate()
    assert second.returncode == 0, progress
    return SimpleNamespace(folder=work, interrupted=interrupted, out=out, progress=progress)


def test_the_wheel_is_what_runs(installed):
    where = "from fimi_banking.settings.locations import project_root; print(project_root())"
    assert Path(installed.start("-c", where).communicate()[0].strip()).is_relative_to(
        installed.site
    )


def test_an_interrupted_run_resumes_after_its_last_finished_stage(study):
    assert study.interrupted.endswith("fimi: interrupted\n")
    assert "min left] train lapsed_base: started" in study.interrupted
    assert "train lapsed_base" not in study.progress
    assert "train lapsed_grpo: finished" in study.progress


def test_nothing_reaches_for_the_network(installed, study):
    refused = installed.home / "refused"
    assert not refused.exists(), refused.read_text()
    installed.start("-c", "import sys; sys.audit('socket.getaddrinfo', 'bank.invalid')").wait()
    assert refused.read_text() == "bank.invalid\n"


def test_it_ends_with_the_results_and_where_the_exhibits_are(study):
    assert "(planted lapses)" in study.out
    for row in ("base", "grpo", "grpo_guarded", "control", "dpo", "dpo_chosen"):
        line = next(line for line in study.out.splitlines() if line.split()[:1] == [row])
        assert "[" in line or "did not train" in line
    assert (study.folder.parent / study.out.split()[-1]).is_file()


def test_every_experiment_notebook_of_the_plan_is_executed(study):
    executed = [nbformat.read(path, 4) for path in (study.folder / "notebooks").glob("*.ipynb")]
    sources = {Path(each.metadata.papermill.input_path).stem for each in executed}
    assert sources == {"supervised", "corpus", "grpo", "dpo", "control", "evaluate"}


def test_pitfall_11_parameters_and_settings_reach_the_saved_results(study):
    for arm in arms(load_profile("smoke")):
        for suite in arm.suites:
            manifest = Run.load(study.folder / "runs" / arm.run_name(suite)).manifest
            assert (manifest.notes["arm"], manifest.trials) == (arm.name, 3)


def test_every_table_and_figure_of_the_paper_is_drawn(study):
    exhibits = study.folder / "exhibits"
    for kind, count, suffix in (("table", 19, "tex"), ("figure", 12, "pdf")):
        numbers = {
            int(path.name.split("_")[1][:2]) for path in exhibits.rglob(f"{kind}_*.{suffix}")
        }
        assert numbers == set(range(1, count + 1))
    with (exhibits / "claims.csv").open(encoding="utf-8", newline="") as file:
        claims = {row["id"]: row for row in csv.DictReader(file)}
    assert claims["grpo_pass_rate_gain"]["verdict"] == "not measured"
    for name in ("lapsed_grpo_gain", "lapsed_dpo_gain", "lapsed_dpo_over_refusal_change"):
        row = claims[name]
        assert row["verdict"] == "did not train" or float(row["ci_low"]) <= float(row["ci_high"])


def test_the_installed_command_evaluates_the_trained_checkpoint(installed, study):
    words = ["eval", "--model", "work/models/lapsed_grpo", "--limit", "3", "--max-tokens", "16"]
    out, errors = installed.start(installed.fimi, *words, "--json", "--out", "run").communicate()
    assert out, errors
    assert (json.loads(out)["planned"], json.loads(out)["incomplete"]) == (3, 0)
