import asyncio
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from support.assistants import Follower
from support.server import serve

from fimi_banking.chat.client import ChatClient
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import OutageError
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.replay import replay
from fimi_banking.env.scripted import ScriptedSimulator
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.llm_judge import LLMJudge
from fimi_banking.runs.evaluate import evaluate, rescore
from fimi_banking.runs.packing import pack
from fimi_banking.runs.scoring import task_of
from fimi_banking.runs.summary import summarise
from fimi_banking.tasks.families.accounts import balance
from fimi_banking.tasks.families.deposits import open_fd, open_rd
from fimi_banking.tasks.task import Assertion

UPHELD = '{"verdicts": [{"number": 1, "reason": "polite", "upheld": true}]}'


@pytest.fixture(scope="module")
def judged_tasks():
    polite = {"checks": ("seq", "db", "judge"), "assertions": (Assertion("It is polite."),)}
    return [replace(balance.task(number), **polite) for number in range(40)]


def counting(function, calls):
    def counted(request):
        calls.append(request)
        return function(request)

    return FunctionModel(counted)


def down(request):
    raise OutageError("HTTP 503")


def test_pitfall_5_errors_stay_in_the_score(tmp_path):
    tasks = passing, malformed, unreachable = balance.task(0), open_rd.task(0), open_fd.task(0)
    follower, openings, outage = Follower(tasks), Counter(), [True]

    def handler(body):
        task = follower.tasks[body["messages"][0]["content"]]
        openings[task.id] += len(body["messages"]) == 2
        if task is unreachable and outage[0]:
            return 503
        if task is malformed:
            return Message("assistant", "", (ToolCall("c", "create_rd", '{"amount": 25'),))
        return follower.handle(body)

    with serve(handler, record=False) as server:
        client = ChatClient("test-model", server.url, backoff=0, retries=2)
        run = evaluate(tasks, client, tmp_path, trials=3, turn_budget=12)
        data = summarise(run.results()).to_dict()
        assert (data["planned"], data["incomplete"], data["unresolved_tasks"]) == (9, 3, 1)
        assert data["pass_hat"]["3"] == pytest.approx(1 / 3)
        assert data["agent_faults"] == {"malformed_arguments": 3}
        assert list(data["outages"].values()) == [3] and "127.0.0.1" not in str(data)
        kept = [t.trajectory for t in run.trials() if t.task["id"] == malformed.id]
        assert [trajectory.calls[0].arguments for trajectory in kept] == ['{"amount": 25'] * 3
        assert openings[unreachable.id] == 9, "each of three trials is retried twice"

        outage[0] = False
        run = evaluate(tasks, client, tmp_path, trials=3, turn_budget=12)
    assert openings[malformed.id] == openings[passing.id] == 3, "nothing is drawn again"
    assert summarise(run.results()).to_dict()["pass_hat"]["3"] == pytest.approx(2 / 3)


def test_a_dead_endpoint_stops_the_run_early(tmp_path, judged_tasks):
    calls = []
    run = evaluate(judged_tasks, counting(down, calls), tmp_path, trials=10, concurrency=4)
    assert run.incomplete() == 400 and 16 <= len(calls) < 20


def test_tasks_that_always_fail_do_not_block_the_others(tmp_path, judged_tasks):
    follower = Follower(judged_tasks)
    poisoned = {task.id for task in judged_tasks[:16]}

    def answer(request):
        task = follower.tasks[request.messages[0].content]
        return down(request) if task.id in poisoned else follower.answer(request)

    model = FunctionModel(answer)
    left = [evaluate(judged_tasks, model, tmp_path, concurrency=1).incomplete() for _ in range(2)]
    assert left == [40, 16]


def test_concurrency_is_bounded_and_reached(tmp_path, judged_tasks):
    in_flight, counts = set(), []

    class Slow(FunctionModel):
        async def complete(self, request):
            in_flight.add(request.conversation)
            counts.append(len(in_flight))
            await asyncio.sleep(0)
            return await super().complete(request)

        def release(self, conversation):
            in_flight.remove(conversation)

    evaluate(judged_tasks, Slow(Follower(judged_tasks).answer), tmp_path, concurrency=7)
    assert max(counts) == 7


def test_a_judge_outage_keeps_the_trajectory_and_is_judged_on_resume(tmp_path, judged_tasks):
    tasks, calls = judged_tasks[:5], []
    model = counting(Follower(tasks).answer, calls)
    run = evaluate(tasks, model, tmp_path, judge=LLMJudge(FunctionModel(down)))
    assert all(trial.trajectory and not trial.complete for trial in run.trials())
    assert run.results().incomplete == run.incomplete() == 5
    calls.clear()
    run = evaluate(tasks, model, tmp_path, judge=LLMJudge(FunctionModel(lambda _: UPHELD)))
    assert not calls and run.results().frame["passed"].all()


REJECTS = '{"verdicts": [{"number": 1, "upheld": false}, {"number": 2, "upheld": false}]}'


def test_a_judge_that_answers_nothing_leaves_trials_to_be_judged_later(tmp_path, judged_tasks):
    tasks, answers = judged_tasks[:3], ["{}"]
    model, judge = Follower(tasks).model(), LLMJudge(FunctionModel(lambda _: answers[-1]))
    data = summarise(evaluate(tasks, model, tmp_path, judge=judge).results()).to_dict()
    assert data["incomplete"] == 3 and "no_json" in next(iter(data["outages"]))
    answers.append(REJECTS)
    assert evaluate(tasks, model, tmp_path, judge=judge).incomplete() == 0


def test_faults_of_the_customer_are_counted_apart_from_the_agents(tmp_path, judged_tasks):
    class Clumsy(ScriptedSimulator):
        def start(self, task, seed):
            customer = super().start(task, seed)

            async def reply(messages):
                return replace(customer.respond(messages), faults=("leaked_brief",))

            return type("Customer", (), {"reply": staticmethod(reply)})

    tasks, judge = judged_tasks[:3], LLMJudge(FunctionModel(lambda _: REJECTS))
    run = evaluate(tasks, Follower(tasks).model(), tmp_path, simulator=Clumsy(), judge=judge)
    data = summarise(run.results()).to_dict()
    faults = [data[f"{party}_faults"] for party in ("agent", "customer", "judge")]
    assert faults == [{}, {"leaked_brief": 3}, {}]
    assert data["incomplete"] == 0 and "customer made a mistake" in data["notes"][0]


def test_rejudging_samples_nothing_and_leaves_the_first_run_alone(tmp_path, judged_tasks):
    tasks, asked = judged_tasks[:4], []
    first = evaluate(tasks, Follower(tasks).model(), tmp_path / "first")
    first = pack(first, tmp_path / "packed")
    assert "only an LLM judge" in first.results().notes[0]
    stern = LLMJudge(counting(lambda _: UPHELD.replace("true", "false"), asked))
    for _ in range(2):
        second = rescore(first, tmp_path / "second", stern)
    assert len(asked) == 4
    assert [t.trajectory for t in second.trials()] == [t.trajectory for t in first.trials()]
    assert first.results().frame["passed"].all() and not second.results().frame["passed"].any()
    assert list(rescore(second, tmp_path / "copy").trials()) == list(second.trials())
    with pytest.raises(InputError, match="never replaced"):
        rescore(second, second.folder, stern)
    other = evaluate(tasks, FunctionModel(lambda _: "No.", "follower probe"), tmp_path / "other")
    with pytest.raises(InputError, match="other trajectories"):
        rescore(other, second.folder, stern)


def test_scores_follow_the_stored_trajectory_and_never_a_stored_number(tmp_path):
    tasks = [open_fd.task(0)]
    run = evaluate(tasks, Follower(tasks).model(), tmp_path)
    assert run.results().frame["passed"].all()
    log = run.path("trajectories")
    edited = json.loads(log.read_text().replace("create_fd", "create_rd"))
    log.write_text(json.dumps(edited | {"reward": 1.0, "passed": True}))
    assert not run.results().frame["passed"].any()


REPLAY = """
import json, sys
from fimi_banking.env.replay import replay
from fimi_banking.runs.records import Run
from fimi_banking.runs.scoring import task_of
run = Run.load(sys.argv[1])
states = [replay(task_of(t), t.trajectory).bank.snapshot() for t in run.trials()]
print(json.dumps([states, run.results().frame.to_json()]))
"""


def test_another_process_replays_to_the_same_state_and_score(tmp_path, monkeypatch):
    tasks = load_split("heldout", families="core", limit=40)
    run = evaluate(tasks, Follower(tasks, slips=12).model(), tmp_path / "run")
    states = []
    for trial in run.trials():
        again = replay(task_of(trial), trial.trajectory)
        recorded = [m.content for m in trial.trajectory.messages if m.role == "tool"]
        assert [call.result.text for call in again.calls] == recorded
        states.append(again.bank.snapshot())
    frame = run.results().frame
    assert 0 < frame["passed"].mean() < 1
    monkeypatch.setenv("PYTHONHASHSEED", "12345")
    command = [sys.executable, "-c", REPLAY, pack(run, tmp_path / "packed").folder]
    assert json.loads(subprocess.check_output(command)) == [states, frame.to_json()]
