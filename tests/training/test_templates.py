from itertools import groupby

import pytest
from support.one_dialog import DIALOG, REPLIES, TOOLS

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.files.inputs import InputError
from fimi_banking.training.models.pocket import pocket_tokenizer
from fimi_banking.training.models.templates import (
    ChatFormat,
    template_messages,
    use_hermes_template,
)
from fimi_banking.training.models.toys import toy_tokenizer

GEMMA = ["gemma4", *(f"gemma4_v{number}" for number in range(2, 11))]
QWEN = ["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_5_nothink", "qwen3_coder"]


def format_of(name):
    if name == "pocket":
        return ChatFormat(pocket_tokenizer([DIALOG]))
    tokenizer = toy_tokenizer("smollm2" if name == "hermes" else name)
    if name == "hermes":
        use_hermes_template(tokenizer)
    return ChatFormat(tokenizer)


def meaning(message):
    return message.content, [(call.name, call.parsed()) for call in message.tool_calls]


@pytest.mark.parametrize("name", [*GEMMA, *QWEN, "hermes", "pocket"])
def test_pitfall_8_the_marked_tokens_read_back_as_exactly_the_assistants_turns(name):
    template = format_of(name)
    template.require_tools()
    ids, mask = template.encode_dialog(DIALOG, TOOLS)
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    pieces = [[token for token, _ in run] for _, run in runs]
    for given, turn, reply in zip(pieces[::2], pieces[1::2], REPLIES, strict=True):
        message, fault = template.parse(turn, TOOLS, after=template.tokenizer.decode(given))
        assert (meaning(message), fault) == (meaning(reply), None)
        assert not template.stop_ids & set(turn[:-1])
    assert "Move 200 to savings" in template.tokenizer.decode(pieces[4])


@pytest.mark.parametrize("name", ["gemma4", "qwen2_5", "qwen3_coder", "hermes", "pocket"])
def test_pieces_add_up_to_the_templates_own_rendering(name):
    template = format_of(name)
    whole = template.render(DIALOG, TOOLS, invite=False).rstrip("\n")
    assert template.encode_dialog(DIALOG, TOOLS).ids == template.tokenizer.encode(whole)


@pytest.mark.parametrize("name", ["qwen3", "gemma4"])
def test_pitfall_7_a_template_that_drops_earlier_reasoning_cannot_change_earlier_tokens(name):
    template = format_of(name)
    thought = Message("assistant", tool_calls=DIALOG[2].tool_calls, reasoning="Look it up first.")
    dialog = [*DIALOG[:2], thought, *DIALOG[3:]]
    assert "Look it up" in template.render(dialog[:4])
    assert "Look it up" not in template.render(dialog)
    early, late = template.encode_dialog(dialog[:3]).ids, template.encode_dialog(dialog).ids
    assert late[: len(early)] == early
    assert template.parse(template.turn(thought).ids)[0].reasoning == "Look it up first."


def test_a_turn_that_ended_in_another_stop_token_is_closed_as_the_template_expects():
    template = format_of("gemma4")
    usual = template.continuation(DIALOG[2], template.turn(DIALOG[2]).ids[-1], DIALOG[3:4])
    unusual = template.continuation(DIALOG[2], template.tokenizer.eos_token_id, DIALOG[3:4])
    assert unusual.ids == template.tokenizer.encode("<|tool_response>") + usual.ids


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("Which card?<|im_end|>", None),
        ("Which ca", "truncated"),
        (" <|im_end|>", "empty_reply"),
        ("Done.<pad><|im_end|>", "leaked_markup"),
        ('{"name": "get_balance", "arguments": {}}<|im_end|>', "leaked_markup"),
        ('<tool_call>{"name":"transfer","arguments":{"amount":25<|im_end|>', "malformed_arguments"),
        (
            '<tool_call>{"name":"transfer","arguments":[]}</tool_call><|im_end|>',
            "malformed_arguments",
        ),
        ('<tool_call>{"name":7}</tool_call><|im_end|>', "malformed_reply"),
        ("<tool_call>[]</tool_call><|im_end|>", "malformed_reply"),
        ("<tool_call>" + "[" * 5000 + "</tool_call><|im_end|>", "malformed_reply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_each_kind_of_bad_turn_is_named(text, fault):
    template = format_of("hermes")
    assert template.parse(template.tokenizer.encode(text), TOOLS)[1] == fault


@pytest.mark.parametrize("name", ["smollm2", "llama3", "phi3", "gemma3"])
def test_a_template_that_drops_tools_still_chats_but_refuses_tools(name):
    tokenizer = toy_tokenizer(name)
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    template = ChatFormat(tokenizer)
    assert "What is in" in template.prompt(DIALOG[:2]).text
    with pytest.raises(InputError, match=r"drops tool schemas.*hermes"):
        template.prompt(DIALOG[:2], TOOLS)


def test_leaving_schemas_out_must_be_declared():
    tokenizer = pocket_tokenizer([DIALOG])
    tokenizer.chat_template = tokenizer.chat_template.replace("by design", "")
    with pytest.raises(InputError, match="drops tool schemas;"):
        ChatFormat(tokenizer).require_tools()


def test_calls_that_could_not_be_read_back_are_refused():
    tokenizer = toy_tokenizer("qwen3_coder")
    tokenizer.chat_template += "{# edited #}"
    with pytest.raises(InputError, match="response_template"):
        ChatFormat(tokenizer).require_tools()


def test_hermes_needs_chatml_tokens():
    with pytest.raises(InputError, match="im_end"):
        use_hermes_template(toy_tokenizer("gemma4"))


def test_history_with_unreadable_arguments_keeps_their_text():
    broken = Message("assistant", tool_calls=(ToolCall("a", "transfer", '{"amount": 25'),))
    (converted,) = template_messages([broken])
    assert converted["tool_calls"][0]["function"]["arguments"] == {"unparsed": '{"amount": 25'}


def test_the_compact_template_keeps_only_the_login_context_of_the_prompt():
    tokenizer = toy_tokenizer("smollm2")
    use_hermes_template(tokenizer, compact=True)
    compact, full = ChatFormat(tokenizer), format_of("hermes").render(DIALOG, TOOLS)
    expected = '<|im_start|>system\n{"customer_id":"C1"}' + full[full.index("<|im_end|>") :]
    assert compact.omits_schemas and compact.render(DIALOG, TOOLS) == expected
    served = tokenizer.apply_chat_template(
        template_messages(DIALOG), TOOLS, add_generation_prompt=True, tokenize=False
    )
    assert served == expected
