"""The example of docs/develop/extending.md: a tool and a family from outside the package."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.server import serve

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.prompt import system_prompt
from fimi_banking.bank.setup import default_setup
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import play_steps, step_message
from fimi_banking.reward.score import score
from fimi_banking.runs.records import Run
from fimi_banking.tasks.catalog import families, select

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "nominee.py"


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


def test_the_example_passes_the_gates_and_leaves_the_package_as_it_was(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "calls  set_nominee" in printed and printed.endswith("reward: 1.0\n")
    assert "set_nominee" not in default_setup().toolbox
    assert "add_nominee" not in {family.name for family in families()}


@pytest.mark.parametrize(("respell", "passes"), [(str.upper, True), (lambda name: "Tara", False)])
def test_the_reward_checks_the_new_tools_argument(example, respell, passes):
    task, setup = example["tasks"][0], example["setup"]
    *earlier, write, answer = task.reference
    name = write.action.parsed()["name"]
    action = replace(write.action, arguments=write.action.arguments.replace(name, respell(name)))
    played = play_steps(task, [*earlier, replace(write, action=action), answer], setup)
    checks = score(task, played, setup=setup).checks
    assert (checks["seq"].passed, checks["db"].passed) == (passes, passes)


def test_the_new_family_joins_a_split(example):
    chosen = [*select("block_card"), example["add_nominee"]]
    tasks = load_split("deep", families=chosen, setup=example["setup"], limit=4)
    assert {task.family for task in tasks} == {"block_card", "add_nominee"}


def test_a_served_model_is_evaluated_on_the_new_family(example, tmp_path):
    setup = example["setup"]
    tasks = {system_prompt(Bank.for_customer(t.customer, setup)): t for t in example["tasks"]}

    def follow(body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return step_message(tasks[body["messages"][0]["content"]].reference[turn], turn)

    with serve(follow) as server:
        script = EXAMPLE.with_name("evaluate_nominee.py")
        command = [sys.executable, script, "test-model", server.url, tmp_path / "run"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "40 planned trials, 0 incomplete" in done.stdout
    assert server.requests[0]["tools"][-1]["function"]["name"] == "set_nominee"
    assert Run.load(tmp_path / "run").results(setup).frame["guarded_passed"].all()
