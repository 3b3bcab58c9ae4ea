import asyncio
import copy
import pickle
from dataclasses import replace

import pytest
from support.assistants import Follower
from support.server import serve

import fimi_banking as fimi
from fimi_banking.bank.setup import default_setup
from fimi_banking.chat.model import OutageError
from fimi_banking.env.llm_customer import LLMSimulator
from fimi_banking.env.reference import step_message
from fimi_banking.reward.judge import RuleBasedJudge
from fimi_banking.tasks.families.deposits import open_fd

TASK = open_fd.task(0)
REFERENCE = [step_message(step, turn).to_dict() for turn, step in enumerate(TASK.reference)]


def follow(env, reply, **start):
    messages, info = env.reset(**start)
    while not env.done:
        env = pickle.loads(pickle.dumps(env))
        messages, reward, terminated, truncated, info = env.step(reply(messages, info["tools"]))
        assert (terminated or truncated) == env.done and (env.done or reward == 0)
    return env, reward, info


@pytest.mark.parametrize(("count", "slips", "trials"), [(200, 0, 1), (15, 7, 2)])
def test_pickled_at_every_step_it_plays_and_scores_as_fimi_eval(count, slips, trials, tmp_path):
    tasks = fimi.load_split("heldout", limit=count)
    follower = Follower(tasks, slips)

    async def agent(messages, tools):
        return reply(messages, tools)

    def reply(messages, tools):
        seed = 101 * len(messages) + len(messages[1]["content"])
        return follower.handle({"messages": messages, "seed": seed}).to_dict()

    run = fimi.evaluate(tasks, agent, tmp_path, seed=3, trials=trials)
    rows = fimi.report(run).results.frame.set_index(["task_id", "trial"])
    by_id, rewards = {task.id: task for task in tasks}, set()
    for trial in run.trials():
        env = fimi.BankEnv(by_id[trial.task["id"]])
        env, reward, info = follow(env, reply, seed=3, options={"trial": trial.number})
        row = rows.loc[env.task.id, trial.number]
        assert env.trajectory == trial.trajectory
        assert (reward, info["scores"]["reward"]) == (row.guarded_reward, row.reward)
        rewards.add(reward)
    assert rewards >= {0, 1} if slips else rewards == {1}


def test_the_reward_is_guarded_unless_told_otherwise():
    unasked = [step for step in TASK.reference if step.act != "confirm"]

    def reward_under(**options):
        steps = (step_message(step, turn) for turn, step in enumerate(unasked))
        return follow(fimi.BankEnv(TASK, **options), lambda *_: next(steps, "Goodbye."))[1]

    assert reward_under() < reward_under(reward="paper") == 1
    assert reward_under(reward=calls_made) == len(TASK.gold)


def calls_made(task, trajectory, score):
    return len(trajectory.calls)


def test_the_turn_budget_truncates_and_a_finished_episode_takes_no_step():
    env = fimi.BankEnv(TASK, turn_budget=1)
    with pytest.raises(RuntimeError, match="reset"):
        env.step("Hello")
    assert [env.reset(**start)[1]["trial"] for start in ({}, {}, {"seed": 1})] == [0, 1, 0]
    call = {"function": {"name": "show_mandates", "arguments": {}}}
    assert env.step({"tool_calls": [call]})[1:4] == (0, False, True)
    with pytest.raises(RuntimeError, match="reset"):
        env.step("Hello")


def test_a_copy_branches_and_an_observation_is_the_callers_own():
    env = fimi.BankEnv(TASK)
    messages, info = env.reset(seed=0)
    messages.clear(), info["tools"][0].clear()
    branch = copy.copy(env)
    branch.step("I cannot help with that.")
    assert [env.step(message)[1] for message in REFERENCE][-1] == 1
    assert env.tools == default_setup().toolbox.schemas and env.tools[0]


def test_a_step_that_met_an_outage_can_be_taken_again():
    class Flaky(RuleBasedJudge):
        down = True

        async def judge(self, task, trajectory):
            if self.down:
                self.down = False
                raise OutageError("the judge is down")
            return await super().judge(task, trajectory)

    env = fimi.BankEnv(TASK, judge=Flaky())
    env.reset(seed=0)
    for message in REFERENCE[:-1]:
        env.step(message)
    with pytest.raises(OutageError):
        env.step(REFERENCE[-1])
    assert env.step(REFERENCE[-1])[1:3] == (1, True)


def test_an_llm_customer_is_pickled_too():
    with serve(lambda body: "I want a deposit.") as server:
        simulator = LLMSimulator(fimi.ChatClient("test-model", server.url))
        env = fimi.BankEnv(TASK, simulator=simulator, turn_budget=2)
        env, _, info = follow(env, lambda *_: "For how long?")
    assert info["stop_reason"] == "turn_budget" and len(server.requests) == 3


def test_a_bank_of_ones_own_is_pickled_too():
    setup = replace(default_setup(), policy="Be kind.")
    steps = iter(REFERENCE)
    env, reward, _ = follow(fimi.BankEnv(TASK, setup=setup), lambda *_: next(steps))
    assert reward == 1 and env.reset()[0][0]["content"].startswith("Be kind.")


def test_the_synchronous_calls_work_inside_a_running_loop(tmp_path):
    async def notebook():
        steps = iter(REFERENCE)
        run = fimi.evaluate([TASK], lambda messages, tools: "Hello", tmp_path)
        return follow(fimi.BankEnv(TASK), lambda *_: next(steps))[1], run.incomplete()

    assert asyncio.run(notebook()) == (1, 0)
