import asyncio
import json
import os
import socket
import time
import traceback
from email.utils import formatdate

import pytest
from support.server import DROP, Response, completion, serve

from fimi_banking.chat import client as client_module
from fimi_banking.chat.client import MAX_WAIT, ChatClient, retry_delay
from fimi_banking.chat.endpoint import Endpoint
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Decoding, OutageError, Request, run_sync
from fimi_banking.chat.preflight import PROBE_TOOL, probe
from fimi_banking.files.inputs import InputError

KEY = "sk-test/0123456789abcdef"
HELLO = Request([Message("user", "Hello")], seed=7)
CALL = Message("assistant", tool_calls=(ToolCall.of("get_gold_rate", {"purity_karat": 22}),))
LEAKS = {
    "gemma 4": '<|tool_call>call:get_balance{account:<|"|>A-12<|"|>}<tool_call|>',
    "gemma 4, stripped": "call:get_balance{account:A-12}",
    "gemma 3": '```tool_code\nprint(get_balance("A-12"))\n```',
    "hermes": 'Sure.\n<tool_call>\n{"name": "get_balance", "arguments": {}}\n</tool_call>',
    "hermes, stripped": '{"name": "get_balance", "arguments": {"account": "A-12"}}',
    "name last": '```json\n{"arguments": {"account": "A-12"}, "name": "get_balance"}\n```',
    "qwen coder": "<function=get_balance>\n<parameter=account>A-12</parameter></function>",
    "llama": '<|python_tag|>{"name": "get_gold_rate", "parameters": {}}',
    "llama, stripped": '{"name": "get_balance", "parameters": {"account": "A-12"}}',
    "pythonic": '[get_balance(account="A-12")]',
    "mistral": '[TOOL_CALLS]get_balance[ARGS]{"account": "A-12"}',
    "mistral, stripped": 'get_balance{"account": "A-12"}',
    "deepseek": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_balance<｜tool▁sep｜>{}",
    "harmony": "commentary to=functions.get_balance json{}",
    "minimax": '<minimax:tool_call><invoke name="get_balance"></invoke></minimax:tool_call>',
    "glm": "<tool_call>get_balance<arg_key>account</arg_key><arg_value>A-12</arg_value>",
}


def connect(url, model="test-model", **options):
    return ChatClient(model, url, **{"backoff": 0, "retries": 3} | options)


def ask(client, *requests):
    async def work():
        try:
            return await asyncio.gather(*map(client.complete, requests or [HELLO]))
        finally:
            await client.aclose()

    replies = run_sync(work())
    return replies if len(replies) > 1 else replies[0]


def in_turn(*answers):
    remaining = iter(answers)
    return lambda body: next(remaining)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TEST_KEY", f"{KEY}\r\n")


@pytest.fixture
def closed_url():
    """A port that we hold, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}/v1"


def test_the_request_holds_what_was_asked_and_nothing_else(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with serve(lambda body: "Hi") as server:
        extra = {"top_k": 20, "top_p": None}
        client = connect(
            server.url + "/chat/completions/", decoding=Decoding(0, 1, 9), extra_body=extra
        )
        assert ask(client) == ask(client)  # Each in an event loop of its own.
    assert server.requests[0] == {
        "model": "test-model",
        "temperature": 0,
        "max_tokens": 9,
        "seed": 7,
        "top_k": 20,
        "messages": [{"role": "user", "content": "Hello"}],
    }
    assert "Authorization" not in server.headers[0]


def test_each_request_gets_its_own_tools():
    with serve(lambda body: body["tools"][-1]["function"]["name"]) as server:
        client, tools = connect(server.url), []
        for name in "abc":
            tools.append({"function": {"name": name}})
            assert ask(client, Request(HELLO.messages, tools)).message.content == name
        for name in "def":
            fresh = Request(HELLO.messages, [{"function": {"name": name}}])
            assert ask(client, fresh).message.content == name


@pytest.mark.parametrize("arguments", ['{"amount": 25', "", "null", "[1]", '"text"', "\ud800"])
def test_malformed_history_does_not_break_a_server_that_parses_it(arguments):
    def parse(body):
        return str(json.loads(body["messages"][1]["tool_calls"][0]["function"]["arguments"]))

    call = Message("assistant", tool_calls=(ToolCall("x", "create_fd", arguments),), reasoning="Hm")
    history = [Message("user", "Hi \ud83d"), call, Message("tool", "error", tool_call_id="x")]
    with serve(parse) as server:
        assert ask(connect(server.url), Request(history)).message.content == "{}"
        ask(connect(server.url, reasoning_field="reasoning_content"), Request(history))
    assert server.requests[0]["messages"][1].keys() == {"role", "content", "tool_calls"}
    assert server.requests[1]["messages"][1]["reasoning_content"] == "Hm"


@pytest.mark.parametrize(
    "failure",
    [408, 429, 500, 502, 503, 529, DROP, {"error": {"code": 429}}, b"<html>", b'{"choices": ['],
)
def test_passing_failures_are_retried_with_the_same_request(failure):
    with serve(in_turn(failure, failure, "Hi")) as server:
        assert ask(connect(server.url)).message.content == "Hi"
    assert server.requests == [server.requests[0]] * 3


def test_an_endpoint_that_stays_down_is_an_outage(closed_url):
    with serve(lambda body: 503) as server, pytest.raises(OutageError, match=r"503 \(6 attempts"):
        ask(connect(server.url, retries=5))
    assert len(server.requests) == 6
    with pytest.raises(OutageError, match=r"did not answer \(4 attempts"):
        ask(connect(closed_url, retries=50))
    with (
        serve(lambda body: asyncio.sleep(60)) as server,
        pytest.raises(OutageError, match=r"2 attempts.*timed out"),
    ):
        ask(connect(server.url, timeout=0.05, retries=1))


@pytest.mark.parametrize("failure", [400, 401, 403, 404, {"error": {"code": 402}}])
def test_a_rejected_request_is_not_repeated(failure):
    with serve(lambda body: failure) as server, pytest.raises(OutageError):
        ask(connect(server.url))
    assert len(server.requests) == 1


def test_an_oversized_response_is_refused(monkeypatch):
    monkeypatch.setattr(client_module, "MAX_RESPONSE_BYTES", 1000)
    with serve(lambda body: "x" * 2000) as server, pytest.raises(OutageError, match="limit"):
        ask(connect(server.url))


def test_retry_after_is_obeyed_up_to_a_cap():
    assert 20 < retry_delay(0, 0, formatdate(time.time() + 30, usegmt=True)) <= 30
    assert retry_delay(0, 0, "1e9") == retry_delay(5000, 1) == MAX_WAIT
    for useless in "", "soon", "-5", "nan", formatdate(0):
        assert 2 <= retry_delay(2, 1, useless) <= 4
    with serve(in_turn(Response(429, headers={"Retry-After": "0.3"}), "Hi")) as server:
        start = time.monotonic()
        ask(connect(server.url))
        assert time.monotonic() - start >= 0.29


@pytest.mark.parametrize(
    ("status", "detail", "fault"),
    [
        (400, "content_filter", "refused_by_filter"),
        (
            400,
            "json parser could not parse region as JSON. Content: context size",
            "malformed_reply",
        ),
        (500, "Failed to parse tool call arguments as JSON", "malformed_reply"),
    ],
)
def test_the_model_s_own_failure_is_scored_and_never_drawn_again(status, detail, fault):
    with serve(lambda body: Response(status, {"error": {"message": detail}})) as server:
        assert ask(connect(server.url)).fault == fault
    assert len(server.requests) == 1


def test_fields_that_a_hosted_api_rejects_are_adapted(caplog):
    def strict(body):
        if "max_tokens" in body:
            return Response(400, "Unsupported parameter: use 'max_completion_tokens'")
        return Response(400, 'Unknown name "seed"') if "seed" in body else "Hi"

    with serve(strict) as server:
        replies = ask(connect(server.url, retries=0), HELLO, HELLO)
    assert [reply.message.content for reply in replies] == ["Hi", "Hi"]
    assert server.requests[-1]["max_completion_tokens"] == 1024
    assert caplog.text.count("takes no seed") == 1


def test_300_requests_are_in_flight_together():
    everyone = asyncio.Barrier(300)

    async def hold(body):
        await everyone.wait()
        return str(body["seed"])

    with serve(hold) as server:
        requests = [Request(HELLO.messages, seed=seed) for seed in range(300)]
        replies = ask(connect(server.url, timeout=60, retries=0), *requests)
    assert [int(reply.message.content) for reply in replies] == list(range(300))


@pytest.mark.parametrize("status", [200, 302, 400, 401, 500, None])
def test_keys_reach_the_server_and_nothing_else(status, closed_url, caplog):
    caplog.set_level("DEBUG")
    echo = "x" * 285 + f"{KEY} in-the-query in-the-userinfo"
    with serve(lambda body: Response(status, echo, {"Location": f"/?k={KEY}"})) as server:
        url = (server.url if status else closed_url).replace("//", "//me:in-the-userinfo@")
        client = connect(
            url + "?key=in-the-query", api_key_env="TEST_KEY", extra_body={"api_key": "in-the-body"}
        )
        with pytest.raises(InputError) as failure:
            run_sync(probe(client))
    if status:
        assert server.headers[0]["Authorization"] == f"Bearer {KEY}"
        assert server.targets[0].endswith("/chat/completions?key=in-the-query")
    shown = f"{failure.value} {client.describe()} {client.endpoint!r} {caplog.text}"
    shown += "".join(traceback.format_exception(failure.value))
    assert "sk-test" not in shown
    assert "in-the-" not in shown


def test_a_key_in_a_reply_or_a_path_is_hidden():
    with serve(lambda body: f"Your key is {KEY}") as server:
        reply = ask(connect(server.url, api_key_env="TEST_KEY"))
    assert reply.message.content == "Your key is [hidden]"
    assert str(Endpoint("http://127.0.0.1/sk-0123456789/v1")) == "http://127.0.0.1/[hidden]/v1"


def test_a_redirect_is_not_followed():
    with serve(lambda body: "Hi") as elsewhere:
        moved = Response(307, headers={"Location": f"{elsewhere.url}/chat/completions"})
        with serve(lambda body: moved) as server, pytest.raises(OutageError, match="redirects"):
            ask(connect(server.url, api_key_env="TEST_KEY"))
    assert elsewhere.requests == []


def test_the_environment_s_proxy_is_used_except_for_this_machine(monkeypatch):
    with serve(lambda body: "proxy") as proxy, serve(lambda body: "direct") as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("NO_PROXY", ".inside.invalid")
        remote = connect("http://model.invalid/v1")
        assert remote.endpoint.proxy == proxy.url.removesuffix("/v1")
        assert ask(remote).message.content == "proxy"
        assert ask(connect(server.url)).message.content == "direct"
    for host in "localhost", "[::1]:8000", "0.0.0.0", "127.0.0.2", "gpu.inside.invalid:8000":
        assert Endpoint(f"http://{host}/v1").proxy is None


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        *[
            (url, {}, "http or https URL")
            for url in ("", "localhost:8000", "http://", "http://a:b/v1", "http://[", "http://a..b")
        ],
        ("http://127.0.0.1", {"api_key_env": "UNSET_TEST_KEY"}, "UNSET_TEST_KEY is not set"),
        ("http://127.0.0.1", {"api_key_env": KEY}, "not a key$"),
        ("http://127.0.0.1", {"timeout": 0}, "time-out"),
        ("http://127.0.0.1", {"extra_body": {"model": "other"}}, "may not set 'model'"),
    ],
)
def test_bad_settings_are_refused_before_any_request(url, options, complaint):
    with pytest.raises(InputError, match=complaint):
        connect(url, **options)


@pytest.mark.parametrize("text", LEAKS.values(), ids=LEAKS)
def test_pitfall_10_a_call_returned_as_text_stops_the_probe_and_is_counted_in_a_run(text):
    with serve(lambda body: text) as server:
        with pytest.raises(InputError, match=r"tool calls as text.*tool parser"):
            run_sync(probe(connect(server.url)))
        reply = ask(connect(server.url))
    assert (reply.fault, reply.message) == ("leaked_markup", Message("assistant", text))


@pytest.mark.parametrize(
    "answer",
    [completion({"reasoning_content": LEAKS["hermes"]}), completion(LEAKS["hermes"], "length")],
)
def test_pitfall_10_a_call_lost_in_reasoning_or_run_on_text_stops_the_probe(answer):
    with serve(lambda body: answer) as server, pytest.raises(InputError, match="tool parser"):
        run_sync(probe(connect(server.url)))


def test_one_parsed_call_proves_the_parser():
    with serve(in_turn(503, LEAKS["hermes"], CALL, "₹5,850")) as server:
        assert run_sync(probe(connect(server.url))) == []
    assert server.requests[-1]["tools"] == [PROBE_TOOL]
    assert server.requests[-1]["messages"][-1]["role"] == "tool"


@pytest.mark.parametrize(
    ("handler", "warning"),
    [
        (
            lambda body: completion("No idea.", usage=(90 if "tools" in body else 9, 3)),
            "low scores",
        ),
        (lambda body: "No idea.", "drop the tools"),
        (lambda body: "", "neither text nor a tool call"),
    ],
)
def test_a_weak_model_draws_only_a_warning(handler, warning, caplog):
    with serve(handler) as server:
        (found,) = run_sync(probe(connect(server.url)))
    assert warning in found
    assert warning in caplog.text


def test_a_judge_is_probed_without_tools():
    with serve(lambda body: "Hello") as server:
        assert run_sync(probe(connect(server.url), tools=False)) == []
    assert ["tools" in body for body in server.requests] == [False]


@pytest.mark.parametrize(
    ("answer", "options", "advice"),
    [
        (401, {}, "no key was sent"),
        (403, {"api_key_env": "TEST_KEY"}, "check the key in TEST_KEY"),
        (404, {"model": "test_model"}, "did you mean 'test-model'"),
        (Response(400, "Server is pinned to 'other'"), {}, "check the model name"),
        (Response(400, '"auto" tool choice requires a flag'), {}, "--tool-call-parser"),
        (Response(500, "tools param requires --jinja flag"), {}, "tool parser"),
        (
            Response(400, "maximum context length is 512"),
            {},
            "lower the token limit.*--max-model-len",
        ),
        (b"<html>\nWelcome\n</html>", {}, "OpenAI-compatible"),
        (429, {}, "quota"),
    ],
)
def test_the_probe_names_the_wrong_setting_in_one_line(answer, options, advice):
    with serve(lambda body: answer) as server, pytest.raises(InputError, match=advice) as failure:
        run_sync(probe(connect(server.url, **options)))
    assert "\n" not in str(failure.value)


def test_the_probe_explains_a_wrong_url(closed_url):
    with pytest.raises(InputError, match="server is running"):
        run_sync(probe(connect(closed_url)))
    with serve(lambda body: CALL) as server, pytest.raises(InputError, match=f"try {server.url}$"):
        run_sync(probe(connect(server.url.removesuffix("/v1"))))
