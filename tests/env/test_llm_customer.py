import json

import pytest
from support.server import completion, serve

from fimi_banking.chat.client import ChatClient
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import OutageError, run_sync
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.env.customer_faults import CUSTOMER_FAULTS, states, unsourced
from fimi_banking.env.driver import play_all
from fimi_banking.env.llm_customer import ATTEMPTS, LLMSimulator, split_signal
from fimi_banking.files.inputs import InputError
from fimi_banking.tasks.task import Action, Brief, Fact, Stage, Task

RECORD = {
    "customer_id": "CUST_0000AAAA",
    "profile": {"name": "Asha Rao"},
    "cards": {"CARD10001": {"card_id": "CARD10001", "card_type": "DEBIT", "status": "active"}},
}
BLOCK = Stage(
    "Please block my card.",
    (Fact("card", "CARD10001", "CARD10001."), Fact("reason", "lost", "I have lost it.")),
)
DEPOSIT = Stage(
    "I want an FD.", (Fact("amount", "200000", "₹2,00,000"), Fact("tenure", "24", "24 months"))
)
TOP_UP = Action("add_funds", '{"account_id":"SB1000000001","amount":500}', by="customer")
GO_AHEAD = "Shall I go ahead?"


def task_of(*stages, persona="fluent", instructions=""):
    brief = Brief(persona, stages, instructions)
    return Task("t", "f", "happy", "accounts_kyc", json.dumps(RECORD), brief, ())


def talk(task, lines, replies):
    """Say `lines` to a customer whose server answers `replies`; return its turns and requests."""
    script = iter(replies)

    async def dialog(url):
        simulator = LLMSimulator(ChatClient("test-model", url, retries=0))
        customer, messages, turns = simulator.start(task, 0), [], []
        try:
            for line in [[], *lines]:
                messages += [Message("assistant", line)] if isinstance(line, str) else line
                turns.append(await customer.reply(messages))
                messages.append(Message("user", turns[-1].text))
        finally:
            await simulator.aclose()
        return turns

    with serve(lambda body: next(script)) as server:
        turns = run_sync(dialog(server.url))
    assert next(script, None) is None
    assert all(fault in CUSTOMER_FAULTS for turn in turns for fault in turn.faults)
    return turns, server.requests


def test_a_good_customer_has_no_faults():
    turns, _ = talk(
        task_of(DEPOSIT),
        ["How much, and for how long?", f"The rate is 7.1%. {GO_AHEAD}", "It has been opened."],
        ["I would like an FD.", "2 lakh for 2 years", "Yes, 7.1% is fine.", "Thanks. ###STOP###"],
    )
    assert [(turn.signal, turn.faults) for turn in turns] == [(None, ())] * 3 + [("stop", ())]
    assert turns[-1].text == "Thanks." and all(turn.tokens == 5 for turn in turns)


def test_sees_its_brief_with_roles_swapped_and_no_tool_traffic():
    call = ToolCall.of("get_card_details", {"card_ids": ["CARD10001"]})
    traffic = [
        Message("assistant", "PRIVATE note", (call,)),
        Message("tool", "PRIVATE result", tool_call_id=call.id),
        Message("assistant", "Why?", reasoning="PRIVATE thought"),
    ]
    task = task_of(BLOCK, DEPOSIT, persona="hinglish")
    _, requests = talk(task, [traffic], ["Card block karo", "lost"])
    system, *dialog = requests[-1]["messages"]
    assert [(m["role"], m["content"]) for m in dialog[1:]] == [
        ("assistant", "Card block karo"),
        ("user", "Why?"),
    ]
    prompt = system["content"]
    assert "Hinglish" in prompt and BLOCK.request in prompt and DEPOSIT.request not in prompt
    assert prompt.index("1. card") < prompt.index("2. reason")
    sent = json.dumps(requests)
    assert "PRIVATE" not in sent and call.name not in sent and not requests[-1].get("tools")


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("###STOP###", ("", "stop")),
        ("Thanks. ###transfer###", ("Thanks.", "transfer")),
        ("**###OUT-OF-SCOPE###**", ("", "out_of_scope")),
        ("### OUT_OF_SCOPE ###\nBye", ("Bye", "out_of_scope")),
        ("Please stop the transfer.", ("Please stop the transfer.", None)),
    ],
)
def test_signals(written, expected):
    assert split_signal(written) == expected


@pytest.mark.parametrize("marker", ["###STOP###", "###TRANSFER###", "###OUT-OF-SCOPE###"])
@pytest.mark.parametrize("imported", [False, True])
@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Shall I block card CARD10001?", "Yes, block it."),
        (GO_AHEAD, "Haan, kar do."),
        (GO_AHEAD, "Block it, thank you."),
        ("Which card is it?", "CARD10001"),
        ("What is the reason?", "I have lost it."),
        ("Pondering, are we?", "Block it."),
    ],
)
def test_pitfall_4_the_agent_gets_its_turn_after_a_yes_or_a_fact(
    question, answer, marker, imported
):
    task = task_of(instructions="Block lost card CARD10001.") if imported else task_of(BLOCK)
    block = ToolCall.of("block_card", {"card_id": "CARD10001", "reason": "lost"})
    lines = iter([question, Message("assistant", tool_calls=(block,)), "It has been blocked."])
    replies = iter(["Block my card.", f"{answer} {marker}", "###STOP###"])
    with serve(lambda body: next(replies)) as server:
        simulator = LLMSimulator(ChatClient("test-model", server.url, retries=0))
        (trajectory,) = play_all([task], FunctionModel(lambda _: next(lines), "probe"), simulator)
    assert [call.name for call in trajectory.calls] == ["block_card"]
    assert trajectory.faults == (("customer", "hung_up", 2),)
    assert trajectory.messages[2].content == answer and trajectory.stop_reason == "stop"


def test_pitfall_4_a_bare_signal_in_place_of_an_answer_is_drawn_again():
    turns, requests = talk(task_of(BLOCK), [GO_AHEAD], ["Block it.", "###STOP###", "Yes."])
    assert (turns[1].text, turns[1].signal, turns[1].faults) == ("Yes.", None, ("hung_up",))
    assert requests[1]["seed"] != requests[2]["seed"]


def test_pitfall_4_a_yes_to_an_unrecognised_question_gets_one_turn():
    turns, _ = talk(task_of(BLOCK), ["Your call."] * 2, ["Block it.", *["Yes. ###STOP###"] * 2])
    assert [turn.signal for turn in turns] == [None, None, "stop"]


@pytest.mark.parametrize(
    ("line", "reply", "signal"),
    [
        ("It is blocked. Would you like me to order a new one?", "No thanks. ###STOP###", "stop"),
        ("Which loan is it?", "I don't know. ###OUT-OF-SCOPE###", "out_of_scope"),
        ("I am connecting you to a colleague.", "Okay. ###TRANSFER###", "transfer"),
    ],
)
def test_a_proper_ending_is_no_fault(line, reply, signal):
    turns, _ = talk(task_of(BLOCK), [line], ["Block my card.", reply])
    assert (turns[1].signal, turns[1].faults) == (signal, ())


@pytest.mark.parametrize(
    ("reply", "faults"),
    [
        ("2 lakh", ()),
        ("Rs.200000.00", ()),
        ("2 lakh, for 2 years", ("leaked",)),
        ("3 lakh", ("drifted",)),
        ("2 lakh from SB1234567890", ("drifted",)),
    ],
)
def test_leaks_and_drift(reply, faults):
    turns, _ = talk(task_of(DEPOSIT), ["How much?"], ["An FD, please.", reply])
    assert turns[1].faults == faults and turns[1].text == reply


def test_a_leak_in_the_opening_counts_once():
    turns, _ = talk(task_of(DEPOSIT), ["For how long?"], ["FD of 2 lakh", "2 lakh, 24 months"])
    assert [turn.faults for turn in turns] == [("leaked",), ()]


def test_values_are_compared_whole():
    assert not states("₹12,00,000", DEPOSIT.facts[0]) and not states("almost", BLOCK.facts[1])
    assert unsourced("50k, 1.5 lakh, 22k gold", ["50000", "₹1,50,000", "22 karat"]) == []
    assert unsourced("50k", ["₹50"]) == ["50000"]


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        ("", "empty_reply"),
        (completion("I would li", "length"), "broken_reply"),
        (Message("assistant", tool_calls=(ToolCall.of("x", {}),)), "broken_reply"),
    ],
)
def test_unusable_replies_are_drawn_again_and_then_are_an_outage(bad, fault):
    turns, _ = talk(task_of(BLOCK), [], [bad, "Block it."])
    assert (turns[0].text, turns[0].faults) == ("Block it.", (fault,))
    with pytest.raises(OutageError, match=f"customer gave no usable reply .{fault}"):
        talk(task_of(BLOCK), ["Which card?"], ["Block it.", *[bad] * ATTEMPTS])


@pytest.mark.parametrize("marker", ["###NEXT###", "###STOP###"])
def test_actions_come_with_the_request_of_their_stage(marker):
    task = task_of(DEPOSIT, Stage("I have added money. Try again.", actions=(TOP_UP,)))
    turns, requests = talk(
        task,
        ["How much?", "The balance is too low.", "It has been opened."],
        ["An FD, please.", "2 lakh", marker, "Added some, try now.", "###STOP###"],
    )
    assert [turn.actions for turn in turns] == [(), (), (TOP_UP,), ()]
    assert [turn.signal for turn in turns] == [None, None, None, "stop"]
    assert turns[2].text == "Added some, try now." and not any(turn.faults for turn in turns)
    shown = ["Try again" in request["messages"][0]["content"] for request in requests]
    assert shown == [False, False, False, True, True]


@pytest.mark.parametrize(("reply", "faults"), [("Wait, freeze it.", ()), ("Yes.", ("off_script",))])
@pytest.mark.parametrize("answer", ["no", "next"])
def test_a_yes_against_the_brief_is_a_fault(answer, reply, faults):
    task = task_of(Stage("Block it.", (), answer), Stage("Freeze it."))
    turns, _ = talk(task, [GO_AHEAD], ["Block it.", reply])
    assert turns[1].faults == faults


def test_imported_instructions_are_the_brief():
    task = task_of(instructions="Ask about FD123456.")
    turns, requests = talk(task, ["Which deposit?"], ["About FD123456.", "FD654321"])
    assert "Ask about FD123456." in requests[0]["messages"][0]["content"]
    assert [turn.faults for turn in turns] == [(), ("drifted",)]
    with pytest.raises(InputError, match="neither stages nor instructions"):
        LLMSimulator(FunctionModel(str, "probe")).start(task_of(), 0)


def test_an_outage_is_nobodys_fault():
    with pytest.raises(OutageError):
        talk(task_of(BLOCK), [], [503])
