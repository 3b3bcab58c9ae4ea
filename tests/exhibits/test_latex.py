"""The LaTeX tables, compiled on the narrow page of the `article` class."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fimi_banking.exhibits.render.latex import latex_text, to_latex
from fimi_banking.exhibits.render.tables import Panel, Value

COMMITTED = Path(__file__).parents[2] / "paper_figures"
AWKWARD = r"[1] *=1|<b>\input{x} 50% & #2 $3 ~^_ --flag ₹5 κ ≥ नमस्ते " + "W" * 70


@pytest.fixture
def typeset(tmp_path):
    """Compile tables, and return TeX's complaints and the number that each label got."""
    if not (pdflatex := shutil.which("pdflatex")):
        pytest.skip("needs pdflatex on the PATH")

    def typeset(tables):
        opening = r"\documentclass{article}\usepackage{array,booktabs,longtable}\begin{document}"
        (tmp_path / "all.tex").write_text("\n".join([opening, *tables, r"\end{document}"]), "ascii")
        command = [pdflatex, "-interaction=batchmode", "-no-shell-escape", "all.tex"]
        for _ in range(2):  # A longtable learns its widths in the first pass.
            subprocess.run(command, cwd=tmp_path, capture_output=True)
        log, aux = ((tmp_path / f"all.{end}").read_text("latin-1") for end in ("log", "aux"))
        complaints = re.findall(r"(?m)^(?:!|Overfull|Missing character|LaTeX Warning).*\n.*", log)
        return complaints, dict(re.findall(r"\\newlabel\{(\w+)\}\{\{(\d+)\}", aux))

    return typeset


def test_the_committed_tables_fit_their_pages(typeset):
    paths = sorted([*COMMITTED.glob("*.tex"), *COMMITTED.glob("tables/*.tex")])
    complaints, numbers = typeset(path.read_text() for path in paths)
    assert complaints == []
    assert numbers == {path.stem: str(number) for number, path in enumerate(paths, 1)}


def test_a_wide_long_and_awkward_table_fits_too(typeset):
    gain = Value(-0.25, "+.1%", -0.31, -0.19, 1000)
    rows = [{"run": AWKWARD} | {f"kind {k}": gain for k in range(6)} for _ in range(12)]
    panels = [Panel("measured", AWKWARD, command=AWKWARD), Panel("measured", AWKWARD, rows)]
    tables = [to_latex(name, AWKWARD, AWKWARD, panels) for name in ("one", "two")]
    assert typeset(tables) == ([], {"one": "1", "two": "2"})


def test_an_overflow_is_noticed(typeset):
    assert "Overfull" in typeset([r"\noindent\rule{2\linewidth}{1pt}"])[0][0]


def test_no_cell_is_lost_when_columns_go_on_in_another_block():
    row = {"run": "base"} | {f"kind {k}": f"cell{k:02}" for k in range(30)}
    table = to_latex("wide", "Table 7. Wide", "", [Panel("measured", "x", [row])])
    assert re.findall(r"cell\d+", table) == list(row.values())[1:]
    assert table.count("base &") == table.count(r"\begin{longtable}") > 1
    assert r"\caption[Wide (the paper's Table 7)]" in table


def test_a_command_in_a_name_stays_text():
    assert latex_text(r"\input{x}") == r"\textbackslash{}input\{x\}"
