"""The site of `make docs`, opened from its files in a real browser."""

import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urldefrag, urlsplit
from urllib.request import url2pathname

import pytest

import fimi_banking

pytestmark = pytest.mark.xdist_group("site")
ROOT = Path(__file__).parents[1]
WITHOUT_TORCH = """
import sys
from sphinx.cmd.build import main
sys.exit(main(sys.argv[1:]) or ("torch._C" in sys.modules and "The build imported torch."))
"""


def build(root, out):
    options = ["--quiet", "--fail-on-warning", "--conf-dir", root / "docs/site", root, out]
    command = [sys.executable, "-c", WITHOUT_TORCH, *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    result = build(ROOT, out := tmp_path_factory.mktemp("site"))
    assert result.returncode == 0, result.stderr
    return out


@pytest.fixture
def page(browser):
    """A page that must raise no error and request nothing but files that exist."""
    page, trouble = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: trouble.append((page.url, error)))
    page.on("console", lambda m: m.type == "error" and trouble.append((page.url, m.text)))
    page.on("request", lambda r: r.url.startswith("file:") or trouble.append((page.url, r.url)))
    yield page
    page.context.close()
    assert not trouble


def test_every_page_is_reached_fits_the_screen_and_links_to_what_exists(page, site):
    waiting, anchors, links, too_wide = [site / "README.html"], {}, set(), []
    for path in waiting:
        page.goto(path.as_uri())
        anchors[path] = page.evaluate(
            "[...document.querySelectorAll('[id], [data-run]')].map(e => e.id || e.dataset.run)"
        )
        for width in (360, 1400):
            page.set_viewport_size({"width": width, "height": 800})
            if page.evaluate("document.documentElement.scrollWidth") > width:
                too_wide.append((path, width))
        for url in page.evaluate("[...document.links].map(a => a.href)"):
            if url.startswith("file:"):
                target = Path(url2pathname(urlsplit(url).path))
                links.add((path, target, unquote(urldefrag(url).fragment)))
                if target.suffix == ".html" and target.exists() and target not in waiting:
                    waiting.append(target)
    broken = [
        (source, target, anchor)
        for source, target, anchor in links
        if not (target.is_file() and target.is_relative_to(site))
        or (anchor and target in anchors and anchor not in anchors[target])
    ]
    assert (broken, too_wide) == ([], [])
    sources = ["docs/**/*.md", "nbs/guide/*.ipynb", "nbs/paper/*.ipynb", "nbs/audits/*.ipynb"]
    expected = [path.relative_to(ROOT) for pattern in sources for path in ROOT.glob(pattern)]
    assert {site / path.with_suffix(".html") for path in expected} <= anchors.keys()
    assert site / "paper_figures/report.html" in anchors
    lines = (ROOT / "tests/data/released-names.txt").read_text().splitlines()
    assert set(lines) <= set(anchors[site / "docs/site/api_modules.html"])
    front_door = {f"fimi_banking.{name}" for name in fimi_banking.__all__}
    assert front_door <= set(anchors[site / "docs/site/api.html"])


@pytest.mark.parametrize(
    ("width", "words", "found"),
    [(1400, "guarded consent", "docs/review/reward.html"), (360, "BankEnv", "docs/site/api.html")],
)
def test_search_works_offline(page, site, width, words, found):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto((site / "index.html").as_uri(), wait_until="commit")
    page.wait_for_url("**/README.html")
    if width < 1000:
        page.locator(".mobile-header .nav-overlay-icon").click()
    page.get_by_placeholder("Search").fill(words)
    page.keyboard.press("Enter")
    page.locator(f"#search-results a[href*='{found}']").first.click()
    page.wait_for_url(f"**/{found}*")
    assert words.split()[-1] in page.locator("article").inner_text()


def test_a_broken_link_stops_the_build(tmp_path):
    (tmp_path / "docs/site/static").mkdir(parents=True)
    shutil.copy(ROOT / "docs/site/conf.py", tmp_path / "docs/site")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "tests/data").mkdir(parents=True)
    (tmp_path / "tests/data/released-names.txt").touch()
    (tmp_path / "other.md").write_text("# Other")
    links = ["no_page.md", "no_file.csv", "no_folder", "other.md#no-heading", "#no-section"]
    text = "".join(f"\n\n[here]({link})" for link in [*links, "other.md#other", "tests/data"])
    (tmp_path / "README.md").write_text(f"# Home{text}")
    result = build(tmp_path, tmp_path / "out")
    assert result.returncode == 1 and result.stderr.count("WARNING") == len(links)
    assert all(link.split("#")[-1] in result.stderr for link in links)
