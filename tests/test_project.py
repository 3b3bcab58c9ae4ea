"""The rules that hold the repository together."""

import ast
import filecmp
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import nbformat
import pytest

from fimi_banking.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "fimi_banking"
LAYERS = [
    *(
        "files",
        "settings",
        "chat",
        "stats",
        "bank",
        "tasks",
        "language",
        "env",
        "reward",
        "corpus",
        "runs",
    ),
    *("benchmarks", "integrations", "training", "exhibits", "pipeline", "serve", "speed"),
    *("api", "cli", "__init__", "__main__"),
]
HEAVY = {"accelerate", "datasets", "lm_eval", "peft", "torch", "transformers", "trl", "vllm"}
PAPERMILL = sorted(
    path
    for folder in ("experiments", "paper", "audits")
    for path in (ROOT / "nbs" / folder).glob("*.ipynb")
)


def modules(package):
    written = (path for path in package.rglob("*.py") if path.stat().st_size)
    return sorted(path.relative_to(package) for path in written)


def import_problems(module, source):
    """Yield each import in `source`, the text of the package's `module`, that breaks the order."""
    layer = module.parts[0].removesuffix(".py")
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            targets = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = ["fimi_banking", *module.parts][: -node.level] if node.level else []
            targets = [[*base, *filter(None, (node.module or "").split(".")), node.names[0].name]]
        else:
            continue
        for first, second, *_ in ([*target, ""] for target in targets):
            if first in HEAVY and layer != "training":
                yield f"{module} imports {first}"
            elif first == "fimi_banking" and second in LAYERS:
                if LAYERS.index(second) > LAYERS.index(layer):
                    yield f"{module} imports the later layer {second}"
                elif second == "training" != layer and node in tree.body:
                    yield f"{module} imports training outside a function"


def test_each_layer_imports_only_earlier_ones():
    exported = [module for module in modules(PACKAGE) if module.name != "_modidx.py"]
    assert {module.parts[0].removesuffix(".py") for module in exported} == set(LAYERS)
    assert [p for m in exported for p in import_problems(m, (PACKAGE / m).read_text())] == []


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("bank/state.py", "from ..reward.score import score"),
        ("bank/tools/cards.py", "def f():\n    from ...env import episode"),
        ("chat/client.py", "import fimi_banking.runs.records"),
        ("runs/records.py", "import torch"),
        ("cli/train.py", "from ..training.sft import train_sft"),
    ],
)
def test_a_broken_import_order_is_noticed(module, source):
    assert len(list(import_problems(Path(module), source))) == 1


def test_no_class_name_is_defined_twice():
    sources = [(PACKAGE / module).read_text() for module in modules(PACKAGE)]
    names = Counter(name for source in sources for name in re.findall(r"(?m)^class (\w+)", source))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_no_folder_holds_more_than_twenty_modules():
    sizes = Counter(module.parent.as_posix() for module in modules(PACKAGE))
    assert {folder for folder, size in sizes.items() if size > 20} <= {"tasks/families"}


def test_every_link_of_the_manual_leads_somewhere():
    for page in [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/**/*.md"),
        *ROOT.glob("paper_figures/models/*.md"),
    ]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor and target.suffix == ".md":
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


def test_no_command_imports_torch_before_it_needs_a_local_model():
    names = ", ".join(f"fimi_banking.cli.{module}" for module, _ in COMMANDS.values())
    check = f"import sys, {names}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help_with_an_example(fimi, command):
    result = fimi(command, "--help")
    assert result.status == 0
    assert re.search(rf"(?is)examples?:.*fimi {command}\b", result.out)


def test_a_bad_command_line_gets_one_line(fimi):
    for words in (["tasks"], ["taks"], ["tasks", "--seed", "x", "--out", "f"]):
        result = fimi(*words)
        assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """A copy of the project whose notebooks have been cleaned and exported afresh."""
    copy = tmp_path_factory.mktemp("rebuilt")
    shutil.copytree(ROOT / "nbs", copy / "nbs", ignore=shutil.ignore_patterns(".ipynb_checkpoints"))
    shutil.copy(ROOT / "pyproject.toml", copy)
    (copy / "fimi_banking").mkdir()
    shutil.copy(PACKAGE / "__init__.py", copy / "fimi_banking")
    for command in ("nbdev-clean", "nbdev-export"):
        program = shutil.which(command, path=os.path.dirname(sys.executable))
        subprocess.run([program], cwd=copy, check=True)
    return copy


@pytest.mark.xdist_group("rebuilt")
def test_the_package_is_what_the_notebooks_export(rebuilt):
    fresh = rebuilt / "fimi_banking"
    assert modules(PACKAGE) == modules(fresh)
    stale = [m for m in modules(fresh) if not filecmp.cmp(PACKAGE / m, fresh / m, shallow=False)]
    assert stale == [], "run `make export`"


@pytest.mark.xdist_group("rebuilt")
@pytest.mark.parametrize("path", PAPERMILL, ids=lambda path: path.stem)
def test_pitfall_11_cleaning_keeps_the_parameters_cell(rebuilt, path):
    cells = nbformat.read(rebuilt / path.relative_to(ROOT), as_version=4).cells
    assert sum("parameters" in cell.metadata.get("tags", ()) for cell in cells) == 1
