"""`fimi figures`: the build, its report, and the committed exhibits."""

import json
import lzma
import os
import re
import shutil
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import sync_playwright

from fimi_banking.corpus.splits import load_split
from fimi_banking.exhibits.reinforcement import table_19
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.example import write_probe_run
from fimi_banking.pipeline import figures
from fimi_banking.runs.packing import pack
from fimi_banking.runs.records import Run

pytestmark = pytest.mark.xdist_group("figures")
COMMITTED = Path(__file__).parents[2] / "paper_figures"
OWN = "mine <img src=x onerror=alert(1)> & co"
CELL = """
from fimi_banking.exhibits.render.publishing import publish
from fimi_banking.exhibits.reinforcement import table_19
from fimi_banking.exhibits.study import Study
publish(table_19(Study.load(runs, scores)), out)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("runs"), load_split("heldout", families="core", limit=6)
    write_probe_run(folder / "base", 0.0, tasks)
    write_probe_run(folder / OWN, 0.5, tasks)
    return folder


@pytest.fixture(scope="module")
def built(runs, tmp_path_factory):
    """One table, by one notebook, over an earlier build and beside a file of the user's."""
    folder, new = tmp_path_factory.mktemp("build"), nbformat.v4
    cells = [new.new_code_cell('runs = ""\nscores = ""\nout = ""'), new.new_code_cell(CELL)]
    cells[0].metadata.tags = ["parameters"]
    kernel = {"kernelspec": {"name": "python3", "display_name": "python3", "language": "python"}}
    nbformat.write(new.new_notebook(cells=cells, metadata=kernel), folder / "band.ipynb")
    (out := folder / "out").mkdir()
    earlier = {"old": {"files": {"old.csv": "", "../band.ipynb": ""}}}
    (out / "manifest.json").write_text(json.dumps({"format": "fimi-exhibits", "exhibits": earlier}))
    for name in ("old.csv", "notes.txt"):
        (out / name).write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "notebooks", lambda _: folder)
        figures.draw(runs, out, jobs=1)
    return out


def test_the_manifest_ties_an_exhibit_to_its_notebook_runs_and_hashes(built, runs):
    manifest = json.loads((built / "manifest.json").read_text())
    [entry] = manifest["exhibits"].values()
    assert (entry["notebook"], entry["runs"]) == ("nbs/paper/band.ipynb", ["base", OWN])
    assert entry["files"] == {
        path.name: sha256(path.read_bytes()).hexdigest() for path in built.glob("table_19*")
    }
    assert manifest["runs"]["base"]["sha256"] == Study.load(runs).get("base").digest
    assert str(runs.parent) not in json.dumps(manifest)


def test_a_build_removes_only_what_an_earlier_one_wrote(built):
    assert not (built / "old.csv").exists()
    assert (built / "notes.txt").exists() and (built.parent / "band.ipynb").exists()


def with_a_wrong_call(text):
    altered, count = re.subn('"name":"get_', '"name":"forget_', text, count=1)
    assert count == 1
    return altered


def test_altering_one_trajectory_changes_the_exhibits(built, runs, tmp_path):
    copy, scores = shutil.copytree(runs, tmp_path / "runs"), tmp_path / "scores"
    before = table_19(Study.load(copy, scores)).files()
    assert before == {path.suffix[1:]: path.read_bytes() for path in built.glob("table_19*")}
    log = copy / "base" / "trajectories.jsonl"
    log.write_text(with_a_wrong_call(log.read_text("utf-8")), "utf-8")
    after = table_19(Study.load(copy, scores)).files()
    assert all(after[suffix] != content for suffix, content in before.items())


def test_altering_a_packed_trajectory_stops_the_build(fimi, built, runs, tmp_path):
    log = pack(Run.load(runs / "base"), tmp_path / "runs" / "base").path("trajectories")
    text = lzma.decompress(log.read_bytes()).decode()
    log.write_bytes(lzma.compress(with_a_wrong_call(text).encode()))
    report = (built / "report.html").read_bytes()
    result = fimi("figures", "--runs", tmp_path / "runs", "--out", built)
    assert result.status == 2
    assert result.err.splitlines()[-1].startswith(f"fimi: {log}: altered since the run was stored")
    assert (built / "report.html").read_bytes() == report


def test_unusable_folders_get_one_line(fimi, runs, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "report.html").write_text("mine")
    cases = {
        "no such folder": (tmp_path / "missing", tmp_path / "out"),
        "holds no run": (tmp_path / "empty", tmp_path / "out"),
        "is one of the runs": (runs, runs / "base"),
        "not a manifest of exhibits": (runs / OWN, runs / "base"),
        "is not a folder": (runs, tmp_path / "site" / "report.html"),
        "not from an earlier build": (runs, tmp_path / "site"),
    }
    for cause, (source, out) in cases.items():
        result = fimi("figures", "--runs", source, "--out", out)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert cause in result.err
    assert not (tmp_path / "out").exists()


@pytest.fixture
def page():
    """A page that must raise no error and request nothing but its own file."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, timeout=180_000).new_page()
        page.set_default_timeout(120_000)
        trouble = []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("request", lambda r: "report.html" in r.url or trouble.append(r.url))
        yield page
    assert not trouble


def check_links_and_widths(page):
    targets = page.evaluate(
        "[...document.querySelectorAll('[id], [data-run]')].map(e => '#' + (e.id || e.dataset.run))"
    )
    assert set(page.evaluate("[...document.links].map(a => a.getAttribute('href'))")) <= {*targets}
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_an_exhibit_opens_its_transcripts_in_a_browser(page, built):
    page.goto((built / "report.html").as_uri())
    check_links_and_widths(page)
    page.locator("article").get_by_role("link", name=OWN).click()
    viewer = page.frame_locator("iframe")
    viewer.get_by_text("12 of 12 episodes").wait_for()
    assert viewer.locator("h1").inner_text() == OWN
    page.get_by_role("button", name="Back to the report").click()
    page.wait_for_url(lambda url: "#" not in url)
    assert not page.locator("dialog").is_visible() and not page.locator("img").count()


def test_the_committed_report_leads_with_the_ledger(page):
    page.goto((COMMITTED / "report.html").as_uri())
    check_links_and_widths(page)
    assert page.locator("main section").first.get_attribute("id") == "claims"
    lines = (COMMITTED / "claims.csv").read_text("utf-8").splitlines()
    assert page.locator(".ledger tr").count() == len(lines) > 20


def texts(folder):
    found = (path for suffix in ("csv", "md", "tex") for path in folder.glob(f"*.{suffix}"))
    return {path.name: path.read_bytes() for path in found if path.name != "README.md"}


def test_the_committed_tables_are_rebuilt_byte_for_byte_without_torch(tmp_path):
    (shadow := tmp_path / "shadow").mkdir()
    for name in ("torch", "transformers", "trl"):  # Found first by every process of the build.
        (shadow / f"{name}.py").write_text(f"raise RuntimeError('the build imported {name}')")
    fimi, out = shutil.which("fimi", path=os.path.dirname(sys.executable)), tmp_path / "out"
    environment = {**os.environ, "PYTHONPATH": str(shadow)}
    subprocess.run([fimi, "figures", "--out", out], env=environment, check=True)

    rebuilt, committed = texts(out), texts(COMMITTED)
    stale = sorted(
        n for n in rebuilt.keys() | committed.keys() if rebuilt.get(n) != committed.get(n)
    )
    assert stale == [], "run `make figures`"
    for kind, count, suffixes in (("table", 19, "csv md tex"), ("figure", 12, "pdf png")):
        for suffix in suffixes.split():
            numbers = {int(path.name.split("_")[1]) for path in out.glob(f"{kind}_*.{suffix}")}
            assert numbers == set(range(1, count + 1))
