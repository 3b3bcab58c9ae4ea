"""Whole runs against servers that are replaced, too small, or faulty in every known way."""

import json
import random
from collections import Counter

import pytest
from support.assistants import Follower
from support.server import DROP, Response, completion, serve

from fimi_banking.bank.setup import default_setup
from fimi_banking.chat.blame import BLAME
from fimi_banking.chat.client import ChatClient
from fimi_banking.chat.messages import to_json
from fimi_banking.corpus.splits import load_split
from fimi_banking.runs.evaluate import evaluate

SUITES = ["eval --families core", "conduct eval", "indic eval --cases examples"]
SMALL = ["--limit", 2, "--trials", 1, "--backoff", 0, "--retries", 0]


def error(status, message):
    return Response(status, {"error": {"message": message}})


@pytest.fixture
def play(fimi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(suite, *words):
        data = json.loads(fimi(*suite.split(), *SMALL, "--json", *words).out)
        return data["run"], data["played"], data["reused"]

    return run


@pytest.mark.parametrize("suite", SUITES)
def test_only_an_unfinished_run_of_the_same_endpoint_is_resumed_unasked(play, suite):
    down = [True]
    with serve(lambda body: 503 if down else "No.") as old, serve(lambda body: "No.") as new:
        at_old, at_new = (["--model", "m", "--no-probe", "--base-url", s.url] for s in (old, new))
        first, *counts = play(suite, *at_old)
        assert counts == [0, 0]
        assert play(suite, *at_new) == (f"{first}-2", 2, 0) and new.requests
        down.clear()
        assert play(suite, *at_old, "--concurrency", 1) == (first, 2, 0)
        assert play(suite, *at_old) == (f"{first}-3", 2, 0)
        assert play(suite, *at_old, "--out", first) == (first, 0, 2)


def test_a_python_agent_s_finished_run_is_not_reused_unasked(fimi, play, tmp_path):
    (tmp_path / "terse_agent.py").write_text("def reply(messages, tools):\n    return 'No.'\n")
    words = [SUITES[0], "--agent", "terse_agent:reply"]
    first, *counts = play(*words)
    assert counts == [2, 0] and play(*words) == (f"{first}-2", 2, 0)
    again = fimi(*SUITES[0].split(), *SMALL, *words[1:], "--out", first)
    assert "0 played now, 2 reused" in again.out


@pytest.mark.parametrize("suite", SUITES)
@pytest.mark.parametrize("silent", [False, True], ids=["refuses", "cuts"])
def test_a_context_too_small_for_the_real_prompt_stops_the_run(
    fimi, tmp_path, monkeypatch, suite, silent
):
    def small(body):
        if (tokens := len(json.dumps(body)) // 4) > 400 and not silent:
            return error(400, "This model's maximum context length is 400 tokens.")
        return completion("No.", usage=(min(tokens, 400), 2))

    monkeypatch.chdir(tmp_path)
    with serve(small) as server:
        outcome = fimi(*suite.split(), *SMALL, "--model", "m", "--base-url", server.url)
    assert outcome.status == 2 and "--max-model-len" in outcome.err and "num_ctx" in outcome.err
    assert not list(tmp_path.iterdir())
    if suite == SUITES[0]:
        assert server.requests[0]["messages"][0]["content"].startswith(default_setup().policy)
        assert len(server.requests[0]["tools"]) == len(default_setup().toolbox.schemas)


@pytest.mark.parametrize("suite", SUITES)
def test_our_own_token_limit_is_never_silently_the_model_s_fault(
    fimi, tmp_path, monkeypatch, suite
):
    monkeypatch.chdir(tmp_path)
    with serve(lambda body: completion("Well,", "length", (9000, body["max_tokens"]))) as server:
        words = ["--model", "m", "--base-url", server.url, "--limit", 1, "--trials", 1, "--json"]
        data = json.loads(fimi(*suite.split(), *words, "--no-probe").out)
    assert any("--max-tokens" in note for note in data["notes"])


def test_1000_episodes_with_every_fault_mixed_in_are_clean_or_incomplete(tmp_path):
    tasks = load_split("heldout", families="core", limit=50)
    follower, draw, injected, rate = Follower(tasks, slips=17), random.Random(0), Counter(), [0.06]

    def unparsed(message, read):
        calls = message.tool_calls
        name, arguments = calls[0].name if calls else "get_gold_rate", to_json({})
        text = f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'
        return completion(text, usage=(read, 30))

    faults = {
        "overloaded": lambda message, read: 503,
        "rate limited": lambda message, read: 429,
        "hung up": lambda message, read: DROP,
        "proxy's page": lambda message, read: b"<html>Bad gateway</html>",
        "aborted": lambda message, read: completion("It", "abort"),
        "no generation": lambda message, read: completion("", usage=(0, 0)),
        "crowded": lambda message, read: error(500, "Context size has been exceeded."),
        "too small": lambda message, read: error(400, "maximum context length is 4096 tokens"),
        "prompt cut": lambda message, read: completion("What rules?", usage=(2050, 3)),
        "reply cut": lambda message, read: completion("It", "length", (read, 1)),
        "dropped": lambda message, read: completion("", "tool_calls", (read, 30)),
        "unparsed": unparsed,
    }

    def faulty(body):
        history = [each for each in body["messages"] if each.get("tool_calls")]
        if "top_p" in body:
            return error(400, "`temperature` and `top_p` cannot both be specified")
        if not all("reasoning_content" in each for each in history):
            return error(400, "reasoning_content is missing in assistant tool call message")
        if not all("extra_content" in call for each in history for call in each["tool_calls"]):
            return error(400, "Function call is missing a thought_signature")
        message, read = follower.handle(body), 10_000 + 50 * len(body["messages"])
        if draw.random() < rate[0]:
            injected[fault := draw.choice(list(faults))] += 1
            return faults[fault](message, read)
        signed = message.to_dict()
        for call in signed.get("tool_calls", ()):
            call["extra_content"] = {"google": {"thought_signature": "c2ln"}}
        return completion(signed, usage=(read, 5))

    def dialogs(run):
        return [
            trial.trajectory and (str(trial.trajectory), trial.trajectory.faults)
            for trial in run.trials()
        ]

    clean = dialogs(evaluate(tasks, follower.model(), tmp_path / "clean", trials=20))
    with serve(faulty, record=False) as server:
        client = ChatClient("test-model", server.url, backoff=0)
        run = evaluate(tasks, client, tmp_path / "faulty", trials=20)
        first, missing = dialogs(run), run.incomplete()
        rate[0] = 0
        resumed = evaluate(tasks, client, tmp_path / "faulty", trials=20)
    assert injected.keys() == faults.keys() and 0 < missing == first.count(None) < 300
    assert all(found in (None, expected) for found, expected in zip(first, clean, strict=True))
    assert dialogs(resumed) == clean and len(clean) == 1000
    assert resumed.sitting == {"played": missing, "reused": 1000 - missing}
    kinds = {fault.kind for _, found in clean for fault in found}
    assert kinds and all(BLAME[kind].party == "model" for kind in kinds)
