import json

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.server import completion

from fimi_banking.chat.json_answers import json_answer, split_reasoning
from fimi_banking.chat.markup import leaked_markup
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Reply, Request, run_sync
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.chat.replies import FAULTS, ServerError, read_reply


def read(message, finish_reason=None, used_ids=()):
    return read_reply(json.dumps(completion(message, finish_reason)).encode(), used_ids)


def call(arguments="{}", **more):
    return {"function": {"name": "get_cards", "arguments": arguments}} | more


def stream(*deltas, end=b"data: [DONE]\r\n\r\n"):
    chunks = (json.dumps({"choices": [{"delta": delta}]}).encode() for delta in deltas)
    return b": keep-alive\r\n\r\n" + b"".join(b"data: %s\r\n\r\n" % c for c in chunks) + end


@pytest.mark.parametrize(
    ("message", "content", "reasoning"),
    [
        ({"content": "Hi", "tool_calls": None, "refusal": None}, "Hi", None),
        ({"content": [{"type": "text", "text": "H"}, "i"], "tool_calls": []}, "Hi", None),
        ({"content": "Hi", "reasoning": "Hm", "reasoning_content": "Hm"}, "Hi", "Hm"),
        ({"content": "Hi", "reasoning": None, "reasoning_content": "Hm"}, "Hi", "Hm"),
        ({"content": [{"type": "thinking", "thinking": [{"text": "Hm"}]}, "Hi"]}, "Hi", "Hm"),
        ({"content": "<think>Hm</think>\n\nHi"}, "Hi", "Hm"),
        ({"content": "Hm</think>Hi"}, "Hi", "Hm"),
        ({"content": "<|channel>thought\nHm<channel|>Hi"}, "Hi", "Hm"),
        ({"content": "<think>A <tool_call>?</think>Hi"}, "Hi", "A <tool_call>?"),
        ({"content": "₹5 \ud83d"}, "₹5 \ufffd", None),
    ],
)
def test_content_and_reasoning(message, content, reasoning):
    assert read(message) == Reply(Message("assistant", content, reasoning=reasoning), (10, 5))


@pytest.mark.parametrize(
    ("message", "parsed"),
    [
        ({"content": None, "tool_calls": [call('{"a": 1}')]}, {"a": 1}),
        ({"tool_calls": [call({"a": "₹"})]}, {"a": "₹"}),
        ({"tool_calls": [call({"a": "\udc00"})]}, {"a": "\ufffd"}),
        ({"tool_calls": [call(None)]}, {}),
        ({"tool_calls": [call("")]}, {}),
        ({"tool_calls": call()}, {}),
        ({"function_call": call('{"a": 1}')["function"]}, {"a": 1}),
    ],
)
def test_forms_of_a_call(message, parsed):
    reply = read(message, "stop")
    (only,) = reply.message.tool_calls
    assert (only.name, only.parsed(), reply.fault) == ("get_cards", parsed, None)
    assert only.id


def test_call_ids_are_unique_within_the_dialog():
    calls = [call(id="x"), call(id="x"), call(), call(id=None), call(id="old"), call(id=7)]
    used = ["old", "call00003"]
    ids = [c.id for c in read({"tool_calls": calls}, used_ids=used).message.tool_calls]
    assert ids[0] == "x"
    assert len({*ids, *used}) == 8


@pytest.mark.parametrize(
    ("message", "finish_reason", "fault"),
    [
        ({"content": None}, "stop", "empty_reply"),
        ({"content": " \n"}, "stop", "empty_reply"),
        ({"content": "<think>Hm</think>"}, "stop", "empty_reply"),
        ({"content": "<think>Hm"}, "length", "truncated"),
        ({"tool_calls": [call('{"a": 2')]}, "length", "truncated"),
        ({"tool_calls": [call(), call('{"a": 2')]}, None, "malformed_arguments"),
        ({"tool_calls": [call([1])]}, None, "malformed_arguments"),
        ({"tool_calls": [call('{"a": NaN}')]}, None, "malformed_arguments"),
        ({"tool_calls": [call("[" * 5000)]}, None, "malformed_arguments"),
        ({"tool_calls": [{"function": {"arguments": "{}"}}]}, None, "malformed_reply"),
        ({"tool_calls": ["get_cards"]}, None, "malformed_reply"),
        ({"content": None}, "MALFORMED_FUNCTION_CALL", "malformed_reply"),
        ({"content": None, "refusal": "I cannot."}, "stop", "refused_by_filter"),
        ({"content": ""}, "content_filter", "refused_by_filter"),
    ],
)
def test_faults(message, finish_reason, fault):
    assert read(message, finish_reason).fault == fault
    assert fault in FAULTS


@pytest.mark.parametrize("usage", [None, {}, [], {"prompt_tokens": None, "completion_tokens": -1}])
def test_missing_usage_counts_as_zero(usage):
    assert read_reply(orjson.dumps(completion("Hi") | {"usage": usage})).usage == (0, 0)


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"<html>Bad gateway</html>", b"null", b"[]", b'{"choices": []}', b"[" * 100_000),
        b'{"error": "busy"}',
        b'{"choices": [{"message": {"content": "Half',
        b'{"choices": [{"message": {"content": "Half"}, "finish_reason": "abort"}]}',
        stream({"content": "Half"}, end=b""),
        stream({"content": "Half"}, end=b'data: {"error": "out of memory"}\n\n'),
    ],
    ids=lambda body: body[-20:].decode(),
)
def test_a_server_s_failure_is_not_the_model_s(body):
    with pytest.raises(ServerError):
        read_reply(body)


def test_a_stream_is_joined():
    body = stream(
        {"role": "assistant", "reasoning_content": "Hm"},
        {"content": "Sure \ud83d"},
        {"content": "\ude00"},
        {"tool_calls": [call('{"a"', index=0, id="x"), call("", index=1, id="y")]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
        {"tool_calls": [call("{}", index=0, id="z")]},
        end=b'data: {"choices": [{"finish_reason": "tool_calls"}]}\n\n'
        b'data: {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}}\n\n',
    )
    written = ("x", '{"a": 1}'), ("y", "{}"), ("z", "{}")
    calls = tuple(ToolCall(name, "get_cards", arguments) for name, arguments in written)
    assert read_reply(body) == Reply(Message("assistant", "Sure 😀", calls, None, "Hm"), (3, 4))


KEYS = "content tool_calls function_call function name arguments id index reasoning refusal text"
ANY_JSON = st.recursive(
    st.sampled_from([None, True, -1, 10**30, 0.5, float("nan"), "", "x", "\ud800", "<think>"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(KEYS.split()), inner),
    max_leaves=8,
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(KEYS.split()), ANY_JSON, max_size=4))
def test_any_message_gives_a_reply_that_can_be_stored(message):
    for reply in read(message), read_reply(stream(message, message)):
        assert reply.fault is None or reply.fault in FAULTS
        stored = orjson.dumps(reply.message.to_dict())
        assert Message.from_dict(orjson.loads(stored)) == reply.message


@pytest.mark.parametrize(
    "text",
    [
        "Balances < ₹10,000 pay a fee; see the [schedule](https://bank.example/fees?type=sb).",
        "| Tenure | Rate |\n|---|---|\n|<1 year|6.5%|\n|>5|7%|",
        "Please call: 1800 123 456 (toll free).",
        "That function (card blocking) is done. <b>Anything else?</b>",
        '{"name": "Asha Rao", "verdict": "pass", "reason": "It called block_card(card=C-7)."}',
        "EMI = P × r × (1 + r)^n / ((1 + r)^n − 1)",
        "account_id (savings): SB1000000001",
    ],
)
def test_ordinary_text_is_not_markup(text):
    assert not leaked_markup(text)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ('{"a": 1}', {"a": 1}),
        ('Format: {"a": <number>}. So:\n```json\n{"a": {"b": [1,],},}\n```', {"a": {"b": [1]}}),
        ('<think>{"a": 0}</think>Well {sic}: {"a": "} \\" ,}"} Done.', {"a": '} " ,}'}),
        ('{"a": "it wrote </think> aloud"}', {"a": "it wrote </think> aloud"}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        ('<think>{"a": 0}', None),
        ('Draft: {"a": 0}. Final: {"a": 1', None),
        ('{"all": [{"a": 0}, oops]}', None),
        ('{"a": NaN}', None),
        ("It passes.", None),
    ],
)
def test_json_answer(text, answer):
    assert json_answer(text) == answer


@pytest.mark.parametrize(
    "unit", ['{"a":', "<|", "<think>", '"name":', " ", "a_", "{ ", '"\\', ", "]
)
def test_a_model_stuck_in_a_loop_is_still_read(unit):
    text = "(" + unit * 20_000
    assert json_answer(text) is None
    assert not leaked_markup(text)
    assert split_reasoning(text)[1].startswith("(")


def test_a_function_model_has_the_same_faults_as_a_server():
    answers = ["Hi", "", Message("assistant", "<tool_call>"), Reply(Message("assistant", ""))]
    models = [FunctionModel(lambda _, answer=answer: answer) for answer in answers]
    faults = [run_sync(model.complete(Request([]))).fault for model in models]
    assert faults == [None, "empty_reply", "leaked_markup", None]
