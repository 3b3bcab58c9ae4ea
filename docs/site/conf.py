"""Sphinx settings for `make docs`.

The repository is the source folder, so a relative link means the same on the site as on GitHub.
"""

import html
import inspect
import json
import re
import shutil
import textwrap
import tomllib
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Union

from sphinx.ext.autodoc._dynamic._mock import _MockObject, mock

import fimi_banking

ROOT = Path(__file__).parents[2].resolve()
API = "docs/site/api"
SECTIONS = {
    "Guide": ["nbs/index.ipynb", "nbs/guide/*.ipynb"],
    "Results": ["paper_figures/claims.md", "docs/site/report.md"],
    "The papers, redrawn": ["nbs/paper/*.ipynb"],
    "Audits": ["nbs/audits/*.ipynb"],
    "Reading the results": ["docs/results/*.md"],
    "The reward": ["docs/review/*.md"],
    "Evaluating": ["docs/evaluate/*.md"],
    "Training": ["docs/train/*.md", "docs/study/*.md"],
    "The environment": ["docs/environment/*.md"],
    "Reference": [f"{API}.rst", f"{API}_modules.rst", "docs/**/*.md", "CHANGELOG.md"],
}
LINK = re.compile(r"\]\(([\w./-]+)(#[^)\s]*)?\)")
PAGE_TYPES = (".md", ".ipynb")


def text_of(path):
    return path.read_text(encoding="utf-8")


def relative(path, to=ROOT):
    return path.relative_to(to).as_posix()


def target_of(link, page):
    """Return the file or folder of the repository that a link leads to, or None."""
    target = (page.parent / link[1]).resolve()
    return target if target.is_relative_to(ROOT) and target.exists() else None


def menu():
    """Return each page's section. The manual goes in the README's order, notebooks by name."""
    readme, sections = text_of(ROOT / "README.md").partition("\n## Manual")[2], {}
    for section, patterns in SECTIONS.items():
        for pattern in patterns:
            pages = sorted(ROOT.glob(pattern))
            if pattern.endswith(".md"):
                pages.sort(key=lambda p: len(readme.partition(relative(p))[0]))
            sections |= {page: section for page in pages if page not in sections}
    return sections


def follow_links(start):
    """Return these pages with all that they lead to, and the other files that any of them links."""
    pages, files = list(start), set()
    for page in pages:
        for link in LINK.finditer(text_of(page)):
            if (target := target_of(link, page)) is None:
                continue
            if target.suffix not in PAGE_TYPES:
                files.add(target)
            elif target not in pages:
                pages.append(target)
    return pages, files


MENU = menu()
EXTRAS = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
RELEASED = re.findall(r"(?m)^([\w.]+)\.(\w+)$", text_of(ROOT / "tests/data/released-names.txt"))
PAGES, FILES = follow_links([ROOT / "README.md", *MENU])

project = "fimi_banking"
release = fimi_banking.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = [relative(page) for page in PAGES]
exclude_patterns = [".*", "out"]
suppress_warnings = [
    "toc.not_included",  # Linked pages need no place in the menu.
    "myst.header",  # An exhibit's Markdown begins at the third level.
]

myst_enable_extensions = ["attrs_inline", "strikethrough"]
myst_heading_anchors = 4
nb_code_prompt_hide, nb_code_prompt_show = "Hide the code", "Show the code"
nb_execution_mode = "off"
nb_merge_streams = True
nb_render_markdown_format = "myst"
smartquotes = False  # It would turn --flag into a dash.

autodoc_member_order = "bysource"
autodoc_mock_imports = [re.match(r"\w+", need)[0] for need in EXTRAS["train"]]
autodoc_mock_imports += ["safetensors", "tokenizers"]
autodoc_preserve_defaults = True
default_role = "literal"
maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = project
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = html_show_sphinx = False
html_domain_indices = html_use_index = False
html_show_search_summary = False  # A summary is fetched, which file:// forbids.


def table_of_contents():
    lines = []
    for section, pages in groupby(MENU, MENU.get):
        lines += ["", "```{toctree}", ":hidden:", f":caption: {section}"]
        for page in pages:
            name = relative(page.with_suffix(""))
            topic = re.search(r'"# ([^:"]+): ', text_of(page)) if "nbs/paper" in name else None
            lines.append(f"{topic[1]} <{name}>" if topic else name)
        lines.append("```")
    return "\n".join(lines)


def reference(module, names):
    """Return the entries of a module's names. A constant or a type alias shows its value."""
    text = f"\n.. currentmodule:: {module}\n"
    for name in names:
        thing = getattr(import_module(module), name)
        if inspect.isclass(thing):
            text += f"\n.. autoclass:: {name}\n   :members:\n   :undoc-members:\n"
        elif inspect.isfunction(thing):
            text += f"\n.. autofunction:: {name}\n"
        else:
            value = textwrap.shorten(re.sub(r" at 0x\w+", "", repr(thing)), 160, placeholder=" …")
            text += f"\n.. py:data:: {name}\n   :value: {value}\n"
    return text


def modules_reference():
    """Return the reference of the names whose paths are kept from release to release."""
    text = ""
    for layer, in_layer in groupby(sorted(RELEASED), lambda pair: pair[0].split(".")[1]):
        text += f"\n{layer}\n{'-' * len(layer)}\n"
        for module, pairs in groupby(in_layer, lambda pair: pair[0]):
            text += reference(module, [name for _, name in pairs])
    return text


def fold_code(source):
    """Return a notebook whose code opens on a click, so that its findings come first."""
    notebook = json.loads(source)
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell["metadata"].setdefault("tags", []).append("hide-input")
    return json.dumps(notebook)


def complete_source(app, name, source):
    """Add the menu and the reference, and keep each link to a file as a plain link."""

    def plain(link):
        if (target := target_of(link, ROOT / name)) not in FILES:
            return link[0]
        path = f"{link[1].rstrip('/')}/files.html" if target.is_dir() else link[1] + (link[2] or "")
        return f"]({path}){{.external}}"

    source[0] = LINK.sub(plain, source[0])
    if name.startswith(("nbs/paper/", "nbs/audits/")):
        source[0] = fold_code(source[0])
    elif name == root_doc:
        source[0] += table_of_contents()
    elif name == API:
        source[0] += reference(project, sorted(fimi_banking.__all__, key=str.swapcase))
    elif name == f"{API}_modules":
        source[0] += modules_reference()


def copy_files(app):
    """Copy the linked files to their own paths, and yield a listing for each linked folder."""
    for target in sorted(FILES):
        copy = app.outdir / relative(target)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if target.is_file():
            shutil.copyfile(target, copy)
            continue
        unlisted = shutil.ignore_patterns(".*", "__pycache__")
        shutil.copytree(target, copy, ignore=unlisted, dirs_exist_ok=True)
        names = (relative(path, target) for path in sorted(target.rglob("*")) if path.is_file())
        names = (html.escape(name) for name in names if (copy / name).exists())
        items = "".join(f'<li><a href="{name}">{name}</a></li>' for name in names)
        title = relative(target)
        page = {"title": title, "body": f"<h1>{title}</h1><ul>{items}</ul>"}
        yield f"{title}/files", page, "page.html"
    (app.outdir / "index.html").write_text(
        f'<!doctype html><meta http-equiv="refresh" content="0; url={root_doc}.html">'
    )


def import_modules(app):
    """Import all at the start: once autodoc has read a pydantic class, no other can be defined."""
    _MockObject.__or__ = _MockObject.__ror__ = lambda *types: Union[types]  # noqa: UP007
    with mock(autodoc_mock_imports):
        for module, _ in RELEASED:
            import_module(module)
        for name in fimi_banking.__all__:
            getattr(fimi_banking, name)


def setup(app):
    app.connect("builder-inited", import_modules)
    app.connect("source-read", complete_source)
    app.connect("html-collect-pages", copy_files)
