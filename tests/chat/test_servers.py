"""What real servers do, each as the public report in its name or comment describes it."""

import asyncio
import json
import re
from pathlib import Path

import orjson
import pytest
from support.server import Response, completion, serve

from fimi_banking.chat.blame import BLAME, RUNAWAY
from fimi_banking.chat.client import ChatClient, EndpointError
from fimi_banking.chat.messages import Message
from fimi_banking.chat.model import Decoding, Request, run_sync
from fimi_banking.chat.preflight import PROBE_QUESTION, PROBE_TOOL, probe
from fimi_banking.chat.replies import read_reply
from fimi_banking.files.inputs import InputError

ASK = Request([PROBE_QUESTION], [PROBE_TOOL], conversation="gold")
CALL = {"id": "a", "function": {"name": "get_gold_rate", "arguments": '{"purity_karat":22}'}}
HERMES = '<tool_call>{"name": "get_gold_rate", "arguments": {"purity_karat": 22}}</tool_call>'
SETTING = ("Be careful. " * 3000, [PROBE_TOOL])


def error(status, message, **more):
    return Response(status, {"error": {"message": message, **more}})


def using(handler, work, **options):
    """Return what `work(client)` gives against a server, and the requests that it got."""

    async def closing(client):
        try:
            return await work(client)
        finally:
            await client.aclose()

    with serve(handler) as server:
        client = ChatClient("m", server.url, **{"backoff": 0, "retries": 1} | options)
        return run_sync(closing(client)), server.requests


async def two_turns(client):
    first = await client.complete(ASK)
    stored = Message.from_dict(orjson.loads(orjson.dumps(first.message.to_dict())))
    dialog = [PROBE_QUESTION, stored, Message("tool", "5850", tool_call_id="a")]
    return await client.complete(Request(dialog, ASK.tools, conversation="gold"))


SERVERS_OWN = {
    "lmstudio-bug-tracker 1757": (error(400, "Context size has been exceeded."), "crowded"),
    "ik_llama.cpp 1619": (error(500, "Input prompt is too big compared to KV size."), "crowded"),
    "llama.cpp 15780": (
        error(500, "the request exceeds the available context size", n_ctx=256),
        "context_too_small",
    ),
    "vllm 42474": (
        error(400, "This model's maximum context length is 128000 tokens. However, you requested"),
        "context_too_small",
    ),
    "vllm 10440": (error(400, "Input prompt (35247 tokens) is too long"), "context_too_small"),
    "turnstone 1162": (completion("It is", "model_context_window_exceeded"), "context_too_small"),
    "oh-my-pi 2774": (completion("", "length", (32767, 1)), "reply_cut"),
    "TradingAgents 168": (completion("It is", "length", (3900, 196)), "reply_cut"),
    "sglang 26790": (
        completion({"content": HERMES, "tool_calls": []}, "tool_calls"),
        "unparsed_call",
    ),
    "qwen-code 10692": (
        "<tool_call>\n<function=get_gold_rate>\n<parameter=purity_karat>22</parameter>\n"
        "</function>\n</tool_call>",
        "unparsed_call",
    ),
    "claude-code 40240": (completion("Let me look.", "tool_use", (300, 581)), "dropped_call"),
    "omlx 3153": (completion("", "stop", (300, 907)), "dropped_call"),
    "a call among the thoughts": (completion({"reasoning_content": HERMES}), "unparsed_call"),
    "gemma 4": ("<|tool_call>call:get_gold_rate{purity_karat:22}<tool_call|>", "unparsed_call"),
    "mistral": ('[TOOL_CALLS]get_gold_rate[ARGS]{"purity_karat": 22}', "unparsed_call"),
    "an aborted reply": (completion("It is", "insufficient_system_resource"), "unavailable"),
    "a rate limit that names the context": (error(429, "Reduce your context size"), "unavailable"),
}


@pytest.mark.parametrize(("answer", "kind"), SERVERS_OWN.values(), ids=SERVERS_OWN)
def test_a_server_s_doing_is_an_outage_that_names_its_setting(answer, kind):
    with pytest.raises(EndpointError) as outage:
        using(lambda body: answer, lambda client: client.complete(ASK))
    assert (outage.value.kind, BLAME[kind].party) == (kind, "server")
    assert BLAME[kind].remedy in str(outage.value)


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (completion("Well, well", "length", (3000, 1024)), "truncated"),
        # CLIProxyAPI 5733: the thoughts are in the total alone.
        (
            completion("It", "length") | {"usage": {"prompt_tokens": 300, "total_tokens": 1324}},
            "truncated",
        ),
        (HERMES.replace("}}", "}"), "leaked_markup"),
        (HERMES.replace("gold", "silver"), "leaked_markup"),
        (completion("", "stop", (300, 1)), "empty_reply"),
        (completion({"reasoning": "Hm."}, "stop", (300, 90)), "empty_reply"),
    ],
)
def test_the_model_s_doing_stays_the_model_s(answer, fault):
    reply, requests = using(lambda body: answer, lambda client: client.complete(ASK))
    assert (reply.fault, len(requests)) == (fault, 1)


def test_only_a_runaway_dialog_overflows_by_the_model_s_fault():
    dialog = [PROBE_QUESTION, Message("assistant", "x" * (RUNAWAY + 1)), PROBE_QUESTION]
    reply, requests = using(
        lambda body: error(400, "maximum context length is 16384"),
        lambda client: client.complete(Request(dialog)),
    )
    assert (reply.fault, len(requests)) == ("context_overflow", 1)


def test_an_empty_200_without_counts_is_asked_again():  # openai/codex 37879
    answers = iter([completion({"tool_calls": [CALL]}), completion("", usage=(0, 0)), "₹5,850"])
    assert using(lambda body: next(answers), two_turns)[0].message.content == "₹5,850"


@pytest.mark.parametrize("second", [2050, 4080], ids=["ollama 17427", "ollama 4967"])
def test_a_dialog_that_is_cut_halfway_is_an_outage(second):
    counts = iter([4090, second])
    with pytest.raises(EndpointError, match="OLLAMA_CONTEXT_LENGTH"):
        using(lambda body: completion({"tool_calls": [CALL]}, usage=(next(counts), 9)), two_turns)


def test_a_full_shared_cache_is_met_with_fewer_in_flight():  # llama.cpp 23652
    held = set()

    async def shared(body):
        held.add(body["seed"])
        await asyncio.sleep(0.005)
        fits = len(held) <= 2
        held.remove(body["seed"])
        return "Hi" if fits else error(500, "Context size has been exceeded.")

    def everyone(client):
        return asyncio.gather(*(client.complete(Request(ASK.messages, seed=n)) for n in range(40)))

    replies, _ = using(shared, everyone, retries=0)
    assert [reply.message.content for reply in replies] == ["Hi"] * 40


@pytest.mark.parametrize("streamed", [False, True])
def test_opaque_fields_go_back_untouched(streamed):  # tau2-bench 93, litellm 15601
    signed = CALL | {"extra_content": {"google": {"thought_signature": "c2ln+/=="}}}
    own = {
        "reasoning_details": [{"type": "reasoning.encrypted", "data": "ZW5j"}],
        "thinking_blocks": [{"type": "thinking", "thinking": "Hm", "signature": "c2ln"}],
    }
    message = {"tool_calls": [signed], "annotations": [], "provider_specific_fields": None, **own}
    chunk = json.dumps({"choices": [{"delta": message, "finish_reason": "tool_calls"}]})
    answer = f"data: {chunk}\n\n".encode() if streamed else completion(message)
    _, requests = using(lambda body: answer, two_turns)
    back = {"role": "assistant", "content": "", "tool_calls": [signed | {"type": "function"}]}
    assert requests[1]["messages"][1] == back | own


def test_a_message_without_opaque_fields_is_stored_as_before():
    plain = {"role": "assistant", "content": "", "tool_calls": [CALL | {"type": "function"}]}
    body = completion(plain | {"refusal": None, "annotations": []})
    assert read_reply(orjson.dumps(body)).message.to_dict() == plain


def test_top_p_is_sent_only_when_it_narrows_the_draw():  # litellm 15097
    sent = [
        using(lambda body: "Hi", lambda c: c.complete(ASK), decoding=Decoding(top_p=p))[1][0]
        for p in (1, 0.9)
    ]
    assert [body.get("top_p") for body in sent] == [None, 0.9]


@pytest.mark.parametrize(
    ("thought", "complaint"),
    [
        ("Hm.", "Missing `reasoning_content` field in the assistant message"),  # GitNexus 43
        ("", "The `reasoning_content` in the thinking mode must be passed back"),  # Raven 297
    ],
)
def test_reasoning_goes_back_to_a_server_that_asks_for_it(thought, complaint):  # waveterm 3266
    def thinking(body):
        if len(body["messages"]) == 1:
            return completion({"tool_calls": [CALL], "reasoning_content": thought})
        returned = body["messages"][1].get("reasoning_content") == thought
        return "₹5,850" if returned else error(400, complaint)

    assert using(thinking, two_turns, retries=0)[0].message.content == "₹5,850"


def reading(window):
    def handler(body):
        read = min(len(json.dumps(body)) // 4, window)
        return completion({"tool_calls": [CALL]}, usage=(read, 9))

    return handler


@pytest.mark.parametrize(
    ("handler", "setting"),
    [
        *[(reading(window), "num_ctx") for window in (512, 2050, 8192)],
        (lambda body: completion({"reasoning": "Hm"}, "length", (9000, 1024)), "--max-tokens"),
        (lambda body: HERMES, "--tool-call-parser"),
        (lambda body: error(400, "Unsupported value: 'temperature'"), '"temperature": null'),
        (lambda body: error(400, "Expected `thinking`, found `tool_use`"), "--reasoning-field"),
    ],
)
def test_the_probe_stops_a_run_that_cannot_work(handler, setting):
    with pytest.raises(InputError, match=setting):
        using(handler, lambda client: probe(client, setting=SETTING))


@pytest.mark.parametrize(
    "handler",
    [reading(10**6), lambda body: completion({"tool_calls": [CALL]}, usage=(300, 9))],
    ids=["true counts", "made-up counts"],
)
def test_the_probe_passes_a_server_that_reads_everything(handler):
    warnings, requests = using(handler, lambda client: probe(client, setting=SETTING))
    assert warnings == [] and requests[0]["messages"][0]["content"] == SETTING[0]


def test_the_manual_has_the_code_s_table_of_blame():
    page = (Path(__file__).parents[2] / "docs/evaluate/servers.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \| (model|server|customer|judge) \| (.*?) \|", page)
    assert rows == [(kind, blame.party, blame.meaning) for kind, blame in BLAME.items()]
