"""Our scorer, importer and exporter against the authors' own code, where their wheel is named."""

import json
import os
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from fimi_banking.bank.example import example_customer
from fimi_banking.benchmarks.nemo_gym.oracle import WHEEL_VARIABLE, authors_code
from fimi_banking.benchmarks.nemo_gym.rollouts import load_results
from fimi_banking.benchmarks.nemo_gym.rows import read_rows
from fimi_banking.benchmarks.tau_indian.dataset import load_dataset
from fimi_banking.benchmarks.tau_indian.export_run import exported_messages
from fimi_banking.benchmarks.tau_indian.export_tasks import shares_tools
from fimi_banking.env.reference import play_steps
from fimi_banking.reward.judge import Verdict
from fimi_banking.reward.released import COMPONENTS, Demands
from fimi_banking.runs.records import Run
from fimi_banking.runs.scoring import score_trial, task_of
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.task import Brief

RUNS = Path(__file__).parents[3] / "paper_figures" / "runs"


@pytest.fixture(scope="module")
def code():
    if not (wheel := os.environ.get(WHEEL_VARIABLE)):
        pytest.skip(f"set {WHEEL_VARIABLE} to the wheel of nemo-gym 0.7.0, the authors' code")
    return authors_code(wheel)


@pytest.fixture(scope="module")
def shared():
    every = (f.task(n, pool="reserve") for f in families() for n in range(len(f.variants)))
    return [task for task in every if shares_tools(task)]


def test_stored_trajectories_get_their_reward_or_differ_by_the_bank(code):
    trials = [t for t in Run.load(RUNS / "base").trials() if shares_tools(task_of(t))]
    opinions = [
        code.compare(task_of(trial), trial.trajectory, score_trial(trial).verdicts)
        for trial in random.Random(0).sample(trials, 1000)
    ]
    causes = Counter(opinion.cause for opinion in opinions)
    assert not causes["unexplained"] and causes["equal"] >= 980, causes
    assert all(opinion.same_verdict for opinion in opinions)


def test_shuffled_episodes_under_any_criteria_get_their_reward(code, shared):
    draw, causes = random.Random(0), Counter()
    for task in shared:
        calls = [step for step in task.reference if step.action]
        steps = [*draw.choices(calls, k=draw.randrange(2 * len(calls) + 1)), task.reference[-1]]
        episode = play_steps(task, steps)
        basis = frozenset(draw.sample(sorted(COMPONENTS.values()), draw.randrange(5)))
        demands = Demands((), basis, (), draw.choice([None, None, 2]), draw.random() < 0.1)
        gold = [replace(s, compare_args=draw.choice([None, None, ()])) for s in task.gold]
        row = replace(task, brief=Brief("fluent"), tags=demands.tags(), gold=tuple(gold))
        verdicts = [Verdict("a", draw.random() < 0.5, "") for _ in range(draw.randrange(3))]
        causes[code.compare(row, episode, verdicts).cause] += 1
    assert not causes["unexplained"] and causes["equal"] > 0.9 * len(shared), causes


def test_their_five_rollouts_get_their_stored_rewards(code):
    results = load_results(code.data / "example_rollouts.jsonl")
    assert "5 of 5" in results.notes[0]
    assert results.frame["released_reward"].tolist() == pytest.approx([1, 1, 0.925, 0.925, 1])


def test_their_five_rows_become_tasks(code, tmp_path):
    rows = read_rows(file := code.data / "example.jsonl")
    (tmp_path / file.name).write_bytes(file.read_bytes())
    customers = {row.customer: example_customer() for row in rows}
    (tmp_path / "db.json").write_text(json.dumps({"customers": customers}))
    dataset = load_dataset(tmp_path)
    assert dataset.setup.policy.startswith("<instructions>")
    for row, task in zip(rows, dataset.tasks, strict=True):
        assert Demands.of(task, dataset.setup.toolbox).basis == row.demands().basis
        assert task.brief.instructions.endswith(row.opening_message)


def test_exported_gold_episodes_pass_the_replay_check(code, shared):
    as_played = set()
    for task in shared:
        messages = list(exported_messages(task, play_steps(task)))
        assert not list(code.replay_faults(task.customer, messages)), task.id
        ours = [m | {"content": m.get("fimi_content", m["content"])} for m in messages]
        as_played.update(code.replay_faults(task.customer, ours))
    assert as_played >= {"create_rd", "set_card_controls", "close_deposit"}
