"""The top-level names, and the examples that use only them."""

import ast
import json
import math
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fimi_banking as fimi
from fimi_banking.corpus.conduct.scene import setup_with_outage
from fimi_banking.corpus.gates import task_problems
from fimi_banking.env.reference import step_message

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
LIMITS = dict.fromkeys(["evaluate_agent", "compare_runs", "step_episode", "own_reward"], 15)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_import_loads_nothing_and_no_name_needs_torch():
    check = """
import sys, fimi_banking
assert [m for m in sys.modules if m.startswith(("fimi_banking.", "numpy", "pydantic"))] == []
from fimi_banking import *
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", check], check=True, cwd=ROOT)


def test_a_type_checker_sees_the_names_that_are_loaded():
    tree = ast.parse(Path(fimi.__file__).read_text("utf-8"))
    imports = next(node for node in tree.body if isinstance(node, ast.If)).body
    typed = {n.module.partition(".")[2]: sorted(a.name for a in n.names) for n in imports}
    assert typed == {module: sorted(names) for module, names in fimi._HOMES.items()}
    assert sorted(fimi.__all__) == [name for name in dir(fimi) if name != "__version__"]
    assert not hasattr(fimi, "evaluat")


@pytest.mark.parametrize(("name", "lines"), [*LIMITS.items(), ("own_tool", 40)])
def test_an_example_is_short_and_uses_top_level_names(name, lines):
    text = (EXAMPLES / f"{name}.py").read_text("utf-8")
    assert len(text.splitlines()) <= lines and "fimi_banking." not in text


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("evaluate_agent", "20 planned trials, 0 incomplete"),
        ("compare_runs", "own mean reward"),
        ("step_episode", "reward: 0.0"),
    ],
)
def test_an_example_runs(name, printed, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out


def test_each_call_without_a_folder_plays_a_new_run_in_every_suite():
    calls = []

    async def reply(messages, tools):
        calls.append(messages[0]["content"])
        return "I cannot help with that."

    tasks, prompt = fimi.load_split("heldout", limit=1), {"system_prompt": "Be brief."}
    runs = [fimi.evaluate(tasks, reply, **prompt) for _ in range(2)]
    runs.append(fimi.evaluate_conduct(reply, limit=2, trials=1, **prompt))
    runs.append(fimi.evaluate_cases("examples", reply, trials=1, **prompt))
    assert len({run.folder for run in runs}) == 4
    assert [fimi.report(run).to_dict()["incomplete"] for run in runs] == [0] * 4
    assert {call.partition("\n")[0] for call in calls} == {"Be brief."}
    assert {run.manifest.notes["system_prompt"] for run in runs} == {"Be brief."}
    with pytest.raises(fimi.InputError, match="not of bank tasks"):
        fimi.report(runs[2], reward=lambda *_: 1)


def test_runs_are_compared_under_a_reward_of_ones_own():
    def letters(task, trajectory, score):
        return len(trajectory.messages[1].content)

    tasks = fimi.load_split("heldout", limit=3)
    short = fimi.evaluate(tasks, lambda messages, tools: "No.")
    long = fimi.evaluate(tasks, lambda messages, tools: "Not now.")
    change = fimi.compare([short, long.folder], reward=letters).pairs[0]["mean_reward"]
    assert (change["before"], change["after"]) == (3, 8)
    assert fimi.report(long, reward=letters).lead["mean_reward"] == 8
    for value in (math.nan, None, "1"):
        with pytest.raises(fimi.InputError, match="not a finite number"):
            fimi.compare(short, long, reward=lambda *_, value=value: value)


def test_episodes_are_a_reports_complete_rows_scored_in_the_runs_own_bank():
    setup = fimi.load_bank(EXAMPLES / "konkan_bank")
    tasks = fimi.load_split("heldout", families="deposit_rates", limit=3, setup=setup)

    def follow(messages, tools):
        [task] = [
            t for t in tasks if json.loads(t.customer)["customer_id"] in messages[0]["content"]
        ]
        if task is tasks[1]:
            raise ConnectionError
        turn = sum(message["role"] == "assistant" for message in messages)
        return step_message(task.reference[turn], turn).to_dict()

    run = fimi.evaluate(tasks, fimi.Agent(follow, retries=0))  # The list knows its bank.
    found = list(fimi.episodes(str(run.folder)))
    assert [each.task for each in found] == [tasks[0], tasks[2]]
    assert all(each.score.guarded_passed for each in found)
    assert fimi.report(run).results.frame["complete"].tolist() == [True, False, True]
    assert str(found[0].trajectory) in repr(found[0])
    with pytest.raises(fimi.InputError, match="not of bank tasks"):
        next(fimi.episodes(fimi.evaluate_conduct(lambda *_: "No.", limit=1, trials=1)))


def test_the_added_tool_and_family_earn_full_reward_in_a_pickled_environment(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    setup = fimi.load_bank(EXAMPLES / "konkan_bank", str(EXAMPLES / "own_tool.py"))
    tasks = fimi.load_split("heldout", families="name_account", limit=3, setup=setup)
    assert not list(task_problems(tasks, setup))
    for task in tasks:
        env = fimi.BankEnv(task, setup=setup)
        env.reset(seed=0)
        for turn, step in enumerate(task.reference):
            env = pickle.loads(pickle.dumps(env))
            reward = env.step(step_message(step, turn))[1]
        assert reward == 1 and env.trajectory.calls[-1].name == "set_nickname"


def test_a_scenario_with_an_outage_leaves_the_bank_of_an_environment_working():
    task = fimi.load_split("heldout", families="balance", limit=1)[0]
    fimi.BankEnv(task)  # From here on, tools pickle by name.
    setup = fimi.load_bank(EXAMPLES / "konkan_bank")
    working = setup.toolbox["get_account_balance"].function
    down = setup_with_outage("get_account_balance", setup)
    assert down.toolbox["get_account_balance"].function is not working
    assert setup.toolbox["get_account_balance"].function is working
