"""Runs the paper notebooks in this process, on any study, and keeps what they publish."""

from types import SimpleNamespace

from fimi_banking.exhibits.render.chapters import Chapter
from fimi_banking.exhibits.study import Study
from fimi_banking.settings.locations import notebooks

CHAPTERS = [Chapter(path) for path in sorted(notebooks("paper").glob("*.ipynb"))]


def run_cells(cells, study):
    """Return the `exhibits` and `claims` of some cells, and the `names` that they define."""
    found = SimpleNamespace(exhibits={}, claims=[], names={})

    class Given(Study):
        load = staticmethod(lambda *_: study)

    stand_ins = {
        "Study": Given,
        "publish": lambda exhibit, _: found.exhibits.update({exhibit.name: exhibit}),
        "verdicts": lambda claims, _: found.claims.extend(claims),
    }
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), found.names)
            found.names |= stand_ins
    return found


def section(name, study):
    """Run the section that draws an exhibit, as `fimi figures --only` does."""
    [chapter] = (each for each in CHAPTERS if name in each.exhibits)
    return run_cells(chapter.excerpt([name])["cells"], study)


def drawn(name, study):
    return section(name, study).exhibits[name]


def whole(study, *topics):
    """Run the notebooks on some topics, or all of them."""
    chosen = [c for c in CHAPTERS if not topics or c.path.stem.partition("_")[2] in topics]
    parts = [run_cells(chapter.notebook["cells"], study) for chapter in chosen]
    exhibits = {name: exhibit for part in parts for name, exhibit in part.exhibits.items()}
    return SimpleNamespace(exhibits=exhibits, claims=[c for part in parts for c in part.claims])
