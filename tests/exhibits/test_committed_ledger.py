"""What the committed ledger promises of each row."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest

from fimi_banking.exhibits.claims.ledger import MAIN
from fimi_banking.exhibits.claims.readings import Reading, all_of
from fimi_banking.exhibits.render.tables import Value, csv_text
from fimi_banking.exhibits.study import origin
from fimi_banking.exhibits.study.cases import failures_by_gate
from fimi_banking.exhibits.study.evidence import Evidence

ROOT = Path(__file__).parents[2]
COMMITTED = ROOT / "paper_figures"
RELEASED = "id,claim,published,measured,ci_low,ci_high,verdict,n,seeds,holds_if,source,exhibit"


def lines_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


CLAIMS = lines_of(COMMITTED / "claims.csv")
MEASURED = [claim for claim in CLAIMS if claim["measured"]]


def figure_of(line, value="measured"):
    return line[value], line["ci_low"], line["ci_high"]


def test_the_main_claims_lead_and_the_released_columns_stay():
    main = [name for name in MAIN if name in {claim["id"] for claim in CLAIMS}]
    assert len(main) >= 7 and [claim["id"] for claim in CLAIMS[: len(main)]] == main
    assert ",".join(CLAIMS[0]).startswith(RELEASED)


def test_every_measured_figure_stands_in_the_table_that_it_cites():
    assert len(MEASURED) > 40
    for claim in MEASURED:
        cells = lines_of(COMMITTED / "tables" / f"{claim['exhibit']}.csv")
        held = {figure_of(cell, "value") for cell in cells if cell["source"] == "measured"}
        assert figure_of(claim) in held, claim["id"]


def test_exactly_the_inconclusive_verdicts_say_what_would_settle_them():
    for claim in CLAIMS:
        assert bool(claim["to_settle"]) == claim["verdict"].endswith("inconclusive"), claim["id"]


def test_every_link_and_command_names_something_that_is_there():
    text, report = ((COMMITTED / name).read_text("utf-8") for name in ("claims.md", "report.html"))
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", text)
    assert len(links) > len(CLAIMS) + len(MEASURED)
    for path, anchor in links:
        assert (COMMITTED / path).is_file() and (not anchor or f'data-run="{anchor}"' in report)
    for claim in MEASURED:
        for command in (claim["transcripts"], claim["recompute"]):
            paths = [word for word in shlex.split(command) if word.startswith("paper_figures")]
            assert paths and all((ROOT / path).is_dir() for path in paths), claim["id"]


@pytest.mark.parametrize("command", sorted({c["recompute"] for c in MEASURED if c["main"] == "1"}))
def test_fimi_compare_gives_a_main_claims_figure_and_interval(command, fimi, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert command.startswith("fimi compare --seeds ")
    changes = json.loads(fimi(*shlex.split(command)[1:], "--json").out)["changes"].values()
    found = csv_text([change["difference"], *change["ci"]] for change in changes).splitlines()
    for claim in (claim for claim in MEASURED if claim["recompute"] == command):
        assert ",".join(figure_of(claim)) in found, claim["id"]


@pytest.mark.parametrize(
    ("names", "pocket"),
    [
        (["base"], "pocket student"),
        (["lapsed_base"], "pocket student with planted lapses"),
        (["base", "lapsed_base"], "pocket student with and without planted lapses"),
    ],
)
def test_only_a_model_that_had_planted_lapses_is_said_to(names, pocket):
    runs = [Evidence.open(COMMITTED / "runs" / name) for name in [*names, "pretrained_base"]]
    assert origin(runs).split(", ")[2:] == [pocket, "ibm-granite/granite-4.0-350m"]


def test_table_14_names_the_reward_that_the_runs_were_trained_on():
    settings = Evidence.open(COMMITTED / "runs" / "grpo").notes["settings"]
    table = (COMMITTED / "tables" / "table_14_grpo.md").read_text("utf-8")
    assert settings["grpo.reward"] == "strict" and "| reward | strict | strict |" in table


def test_the_gates_account_for_every_trial():
    run = Evidence.open(COMMITTED / "runs" / "base-conduct")
    [row] = failures_by_gate([run])
    not_passed = sum(count for name, count in row.items() if name not in ("model", "trials"))
    assert row["unjudged"] and not_passed + run.results.frame["passed"].sum() == row["trials"]


def test_a_claim_on_two_suites_counts_in_the_unit_of_its_smaller_gain():
    on_tasks, on_cases = ([Evidence.open(COMMITTED / "runs" / n)] for n in ("dpo", "dpo-conduct"))
    small, large = Value(0.01, "", -0.02, 0.04, 100), Value(0.2, "", 0.1, 0.3, 50)
    assert all_of(Reading(small, on_tasks, 1), Reading(large, on_cases, 1)).counted == "tasks"
    assert all_of(Reading(large, on_tasks, 1), Reading(small, on_cases, 1)).counted == "cases"
