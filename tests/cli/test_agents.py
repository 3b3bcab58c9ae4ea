"""`--agent`, `--system-prompt` and `--login-context`, in all three suites."""

import asyncio
import json
import sys
import threading

import pytest
from support.assistants import Follower
from support.server import serve

from fimi_banking.chat.agents import Agent, read_answer
from fimi_banking.chat.messages import Message
from fimi_banking.chat.model import OutageError, Request, run_sync
from fimi_banking.chat.prompting import Framing
from fimi_banking.corpus.splits import load_split
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.records import Run

TASKS = load_split("heldout", limit=6)
SUITES = [["eval"], ["conduct", "eval"], ["indic", "eval", "--cases", "examples"]]
REQUEST = Request([Message("user", "Hello")], [{"type": "function"}])
SOURCE = """
import os
seen = []
def reply(messages, tools):
    seen.append((messages, tools))
    return {"role": "assistant", "content": "I cannot help with that."}
async def later(messages, tools):
    return reply(messages, tools)
def broken(messages, tools):
    raise KeyError(os.environ["MY_API_KEY"])
def short(messages):
    pass
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory that holds `my_agent.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_agent.py").write_text(SOURCE)
    yield tmp_path
    sys.modules.pop("my_agent", None)


@pytest.mark.parametrize("suite", SUITES, ids=lambda words: words[0])
def test_an_agent_plays_each_suite_under_its_own_prompt(fimi, here, suite):
    (here / "brief.md").write_bytes("\ufeffBe brief.\r\n\r\nBe kind.\r\n".encode())
    framing = ["--system-prompt", "brief.md", "--login-context", "Turn"]
    common = [*suite, "--limit", 2, "--trials", 1, "--json"]
    plain = fimi(*common, "--agent", "my_agent:reply", "--out", "plain")
    assert plain.status == 0, plain.err
    (seen := sys.modules["my_agent"].seen).clear()
    framed = fimi(*common, "--agent", "my_agent.py:later", *framing, "--out", "framed")
    assert json.loads(framed.out)["scoring"] == json.loads(plain.out)["scoring"]
    assert {messages[0]["content"] for messages, _ in seen} == {"Be brief.\n\nBe kind."}
    assert all("customer_id" in messages[1]["content"] and tools for messages, tools in seen)
    manifest = Run.load("framed").manifest
    assert manifest.config["model"]["login_context"] == "turn"
    assert manifest.notes["system_prompt"] == "Be brief.\n\nBe kind."
    assert fimi("compare", "plain", "framed").status == 0
    again = fimi(*common, "--agent", "my_agent:reply", *framing[:2], "--out", "plain")
    assert again.status == 2 and "system_prompt" in again.err


def test_with_the_login_in_the_turn_every_episode_starts_alike_and_scores_the_same(fimi, tmp_path):
    follower = Follower(TASKS, slips=9)

    def handle(body):
        system, first, *rest = body["messages"]
        if "</login_context>" in first["content"]:
            context = first["content"].partition("</login_context>")
            system = {**system, "content": f"{system['content']}\n\n{context[0]}{context[1]}"}
        return follower.handle(body | {"messages": [system, first, *rest]})

    stored, starts = {}, {}
    for place in ("system", "turn"):
        with serve(handle) as server:
            words = ["--model", "test-model", "--base-url", server.url, "--no-probe", "--limit", 6]
            fimi("eval", *words, "--login-context", place, "--out", tmp_path / place)
        starts[place] = {json.dumps([r["messages"][0], r["tools"]]) for r in server.requests}
        stored[place] = [trial.trajectory for trial in Run.load(tmp_path / place).trials()]
    assert (len(starts["system"]), len(starts["turn"])) == (6, 1)
    assert stored["turn"] == stored["system"] and all(stored["turn"])
    assert "login_context" not in Run.load(tmp_path / "system").manifest.config["model"]


def test_a_history_that_opens_with_the_assistant_gets_the_context_in_a_turn_of_its_own():
    prompt = [Message("system", "Rules\n\nCurrent date: today"), Message("assistant", "Hello")]
    framed = Framing(login_context="turn").apply(prompt)
    assert framed == [Message("system", "Rules"), Message("user", "Current date: today"), prompt[1]]


def test_an_exception_leaves_trials_incomplete_with_a_traceback_and_no_key(
    fimi, here, monkeypatch, caplog
):
    monkeypatch.setenv("MY_API_KEY", "sk-not-a-real-key")
    words = ["--agent", "my_agent:broken", "--limit", 2, "--backoff", 0, "--out", "run", "--json"]
    result = fimi("eval", *words)
    assert (result.status, json.loads(result.out)["incomplete"]) == (1, 2)
    outage = next(Run.load("run").log("outages"))
    assert outage["cause"] == "the agent failed with KeyError: '$MY_API_KEY'"
    assert "in broken" in outage["traceback"] and caplog.text.count("in broken") == 1
    assert "sk-not" not in (here / "run/outages.jsonl").read_text() + caplog.text + result.err


def test_an_edited_agent_is_not_taken_for_the_old_one(fimi, here):
    words = ["eval", "--agent", "my_agent:reply", "--limit", 1, "--out", "run"]
    assert fimi(*words).status == 0
    (here / "my_agent.py").write_text(SOURCE + "PROMPT = 'another'\n")
    result = fimi(*words)
    assert result.status == 2 and "code" in result.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "one of --model and --agent"),
        (["--agent", "my_agent:reply", "--model", "m"], "one of --model and --agent"),
        (["--agent", "my_agent"], "MODULE:FUNCTION"),
        (["--agent", "no_agent:reply"], "No module named 'no_agent'"),
        (["--agent", "gone.py:reply"], "no such file"),
        (["--agent", "json.py:reply"], "rename the file"),
        (["--agent", "faulty:reply"], "ZeroDivisionError: division by zero (faulty.py, line 2)"),
        (["--agent", "my_agent:replay"], "'reply'"),
        (["--agent", "my_agent:seen"], "not a function"),
        (["--agent", "my_agent:short"], "must take (messages, tools)"),
        (["--agent", "my_agent:reply", "--temperature", "0"], "--temperature is for --model"),
        (["--agent", "my_agent:reply", "--system-prompt", "json.py"], "the prompt is empty"),
        (["--agent", "my_agent:reply", "--system-prompt", "gone.md"], "cannot be read"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(fimi, here, words, cause):
    (here / "json.py").write_text("\n")
    (here / "faulty.py").write_text("\n1 / 0\n")
    result = fimi("eval", "--limit", 1, *words)
    assert (result.status, result.err.count("\n")) == (2, 1) and cause in result.err
    assert not (here / "out").exists()


def test_blocking_calls_run_at_once(tmp_path):
    everyone = threading.Barrier(48, timeout=60)

    def reply(messages, tools):
        everyone.wait()
        return ""

    assert evaluate(TASKS, Agent(reply, retries=0), tmp_path, trials=8).incomplete() == 0


@pytest.mark.parametrize("error", [ValueError, StopIteration, SystemExit])
def test_a_call_is_retried_with_fresh_copies(error):
    calls = []

    def reply(messages, tools):
        calls.append((messages.pop(), tools[0].pop("type")))
        if len(calls) < 3:
            raise error
        return "Hello"

    assert run_sync(Agent(reply, backoff=0).complete(REQUEST)).message.content == "Hello"
    assert calls == [({"role": "user", "content": "Hello"}, "function")] * 3


def test_a_call_that_hangs_is_an_outage():
    async def reply(messages, tools):
        await asyncio.Event().wait()

    with pytest.raises(OutageError, match="TimeoutError"):
        run_sync(Agent(reply, timeout=0.01, retries=0).complete(REQUEST))


@pytest.mark.parametrize(
    "answer", [None, ["Hello"], {"text": "Hi"}, {"role": "user", "content": ""}]
)
def test_what_is_no_message_is_not_scored(answer):
    with pytest.raises(OutageError, match="expected a"):
        run_sync(Agent(lambda messages, tools: answer, retries=0).complete(REQUEST))


def test_a_whole_completion_brings_its_tokens_and_its_fault():
    class Completion:
        def model_dump(self):
            choice = {"message": {"content": "Your bal"}, "finish_reason": "length"}
            return {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}

    reply = read_answer(Completion())
    assert (reply.usage, reply.fault) == ((7, 2), "truncated")


def test_the_probe_warms_a_cache_with_the_system_message_that_episodes_send(fimi, tmp_path):
    with serve(Follower(TASKS).handle) as server:
        words = ["--model", "test-model", "--base-url", server.url, "--limit", 1, "--retries", 0]
        fimi("eval", *words, "--login-context", "turn", "--out", tmp_path / "run")
    assert "<login_context>" not in server.requests[0]["messages"][0]["content"]
    assert server.requests[0]["messages"][0]["content"].startswith("# Customer service policy")
