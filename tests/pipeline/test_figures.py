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
from support.paper import CHAPTERS, drawn

from fimi_banking.corpus.splits import load_split
from fimi_banking.exhibits.render.chapters import Chapter, write_notebook
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.example import write_probe_run
from fimi_banking.pipeline import figures
from fimi_banking.runs.packing import pack
from fimi_banking.runs.records import Run

pytestmark = pytest.mark.xdist_group("figures")
COMMITTED = Path(__file__).parents[2] / "paper_figures"
OWN = "mine <img src=x onerror=alert(1)> & co"
BAND = "table_19_band_migration"
[GRPO] = (chapter for chapter in CHAPTERS if BAND in chapter.exhibits)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("runs"), load_split("heldout", families="core", limit=6)
    write_probe_run(folder / "base", 0.0, tasks)
    write_probe_run(folder / OWN, 0.5, tasks)
    return folder


@pytest.fixture(scope="module")
def built(runs, tmp_path_factory):
    """One table, by one notebook, over a build of version 1 and beside a file of the user's."""
    folder = tmp_path_factory.mktemp("build")
    write_notebook(GRPO.excerpt([BAND]), folder / "band.ipynb")
    (out := folder / "out").mkdir()
    (out / "executed").mkdir()
    files = dict.fromkeys(["old.csv", f"{BAND}.csv", "../band.ipynb"], "")
    earlier = {"old": {"notebook": "nbs/paper/old.ipynb", "files": files}}
    manifest = {"format": "fimi-exhibits", "version": 1, "exhibits": earlier}
    (out / "manifest.json").write_text(json.dumps(manifest))
    for name in ("old.csv", f"{BAND}.csv", "report.html", "executed/old.ipynb", "notes.txt"):
        (out / name).write_text("")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figures, "notebooks", lambda _: folder)
        figures.draw(runs, out, jobs=1, store_outputs=True)
    return out


def tables(folder):
    return {f"tables/{path.name}": path.read_bytes() for path in folder.glob("tables/*")}


def test_the_manifest_ties_an_exhibit_to_its_notebook_runs_and_hashes(built, runs):
    manifest = json.loads((built / "manifest.json").read_text())
    [entry] = manifest["exhibits"].values()
    assert (entry["notebook"], entry["runs"]) == ("nbs/paper/band.ipynb", ["base", OWN])
    assert entry["files"] == {name: sha256(b).hexdigest() for name, b in tables(built).items()}
    assert manifest["runs"]["base"]["sha256"] == Study.load(runs).get("base").digest
    assert str(runs.parent) not in json.dumps(manifest)


def test_a_build_removes_only_what_an_earlier_one_wrote(built):
    left = {path.name for pattern in ("*", "executed/*") for path in built.glob(pattern)}
    assert left == {"tables", "manifest.json", "report.html", "executed", "band.ipynb", "notes.txt"}
    assert (built.parent / "band.ipynb").exists()


def test_a_notebook_is_a_section_of_the_report_and_stores_its_outputs(built):
    assert f"<h2>{GRPO.title}</h2>" in (built / "report.html").read_text("utf-8")
    stored = Chapter(built.parent / "band.ipynb").notebook
    nbformat.validate(nbformat.reads(json.dumps(stored), 4))
    assert "own runs" in str(shown(stored))


def test_one_exhibit_is_drawn_alone_from_only_the_runs_it_needs(fimi, runs, tmp_path):
    copy, out = shutil.copytree(runs, tmp_path / "runs"), tmp_path / "out"
    write_probe_run(copy / "base-deep", 0.5, load_split("deep", families="balance", size=2))
    (copy / "base-deep" / "trajectories.jsonl").write_text("cannot be scored\n" * 3)
    result = fimi("figures", "--runs", copy, "--only", "TABLE_13", "--out", out)
    assert [Path(line).name for line in result.out.splitlines()] == [
        f"table_13_learnable_band.{suffix}" for suffix in ("csv", "md", "tex")
    ]
    assert {path.name for path in out.iterdir()} == {"tables", "manifest.json"}
    assert tables(out) == drawn("table_13_learnable_band", Study.load(copy)).files()


def test_one_exhibit_joins_an_earlier_build_only_of_the_same_runs(fimi, built, runs, tmp_path):
    out = shutil.copytree(built, tmp_path / "out")
    refused = fimi("figures", "--runs", runs / "base", "--only", "table_12", "--out", out)
    assert (refused.status, "holds exhibits of other runs" in refused.err) == (2, True)
    assert fimi("figures", "--runs", runs, "--only", "table_12", "--out", out).status == 0
    listed = json.loads((out / "manifest.json").read_text())["exhibits"]
    assert {name for entry in listed.values() for name in entry["files"]} == tables(out).keys()
    assert list(listed) == ["table_12_ladder", BAND]


def with_a_wrong_call(text):
    altered, count = re.subn('"name":"get_', '"name":"forget_', text, count=1)
    assert count == 1
    return altered


def test_altering_one_trajectory_changes_the_exhibits(built, runs, tmp_path):
    copy, scores = shutil.copytree(runs, tmp_path / "runs"), tmp_path / "scores"
    before = drawn(BAND, Study.load(copy, scores)).files()
    assert before == tables(built)
    log = copy / "base" / "trajectories.jsonl"
    log.write_text(with_a_wrong_call(log.read_text("utf-8")), "utf-8")
    after = drawn(BAND, Study.load(copy, scores)).files()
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
    for words in (["--only", "table_1"], ["--only", ""], ["--store-outputs"]):
        result = fimi("figures", "--runs", runs, "--out", tmp_path / "out", *words)
        assert (result.status, result.err.count("\n"), words[0] in result.err) == (2, 1, True)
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
    assert page.locator(".ledger tbody[id]").count() == len(lines) - 1 > 20
    first = page.locator(".ledger tbody[id]").first
    assert first.get_attribute("id") == "claim-lapsed_grpo_gain"
    first.locator("summary").click()
    first.get_by_role("link", name="lapsed_grpo_seed1", exact=True).click()
    assert page.frame_locator("iframe").locator("h1").inner_text() == "lapsed_grpo_seed1"


def texts(folder):
    found = (path for start in ("claims.*", "tables/*", "figures/*") for path in folder.glob(start))
    return {
        p.relative_to(folder): p.read_bytes() for p in found if p.suffix not in (".png", ".pdf")
    }


def shown(notebook):
    """A notebook's outputs, with pictures only counted: their bytes differ between machines."""
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", ())]
    printed = "".join(line for output in outputs for line in output.get("text", ()))
    data = [output["data"].items() for output in outputs if "data" in output]
    return printed, [{k: k == "image/png" or "".join(v) for k, v in each} for each in data]


def code_behind(folder):
    listed = json.loads((folder / "manifest.json").read_text("utf-8"))["exhibits"]
    return {name: entry["notebook_sha256"] for name, entry in listed.items()}


def test_the_committed_tables_and_notebook_outputs_are_rebuilt_without_torch(tmp_path):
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
    for chapter in CHAPTERS:
        if shown(chapter.notebook) != shown(
            chapter.with_outputs(out / "executed" / chapter.path.name)
        ):
            stale.append(chapter.path.name)
    assert stale == [], "run `make figures`"
    assert code_behind(out) == code_behind(COMMITTED), "run `make figures`"
    for kind, count, suffixes in (("table", 19, "csv md tex"), ("figure", 12, "pdf png")):
        for suffix in suffixes.split():
            numbers = {
                int(path.name.split("_")[1]) for path in out.glob(f"{kind}s/{kind}_*.{suffix}")
            }
            assert numbers == set(range(1, count + 1))
