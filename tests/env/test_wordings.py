"""The customer treats an assistant with wording of its own as it treats the reference."""

import json
import re

import pytest
from support import wordings

from fimi_banking.env.reference import play_steps
from fimi_banking.env.scripted import PHRASES
from fimi_banking.language.consent import agrees
from fimi_banking.language.proposals import proposal
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.task import Action, Step

DIALOGS = wordings.DATA.parent / "dialogs"


def family(name):
    return next(family for family in families() if family.name == name)


def reply_to(task, act, text):
    """Return the dialog, and the reply to `text` said in place of the first step of an act."""
    number = next(i for i, step in enumerate(task.reference) if step.act == act)
    trajectory = play_steps(task, [*task.reference[:number], Step(act, text)])
    position = max(i for i, m in enumerate(trajectory.messages) if m.content == text)
    return trajectory, trajectory.messages[position + 1].content


@pytest.mark.parametrize("path", sorted(wordings.DATA.iterdir()), ids=lambda path: path.stem)
def test_reworded_messages_get_the_usual_replies(path):
    played = list(wordings.single_lines(path, 1))
    assert len(played) > 100
    assert [line for line, task, dialog in played if not wordings.as_usual(task, dialog)] == []
    for _, _, dialog in played:  # The consent guard finds a proposal behind every plain yes.
        for asked, answer in zip(dialog.messages, dialog.messages[1:], strict=False):
            if any(answer.content in phrases["yes"] for phrases in PHRASES.values()):
                assert proposal(asked.content).changes


def replayed(name):
    stored = json.loads((DIALOGS / f"{name}.json").read_text("utf-8"))
    kind, pool, index = stored["task_id"].split("-")
    task, steps = family(kind).task(int(index), pool=pool), []
    for message in stored["messages"]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        steps += [Step("call", action=Action(call["name"], call["arguments"])) for call in calls]
        if message["role"] == "assistant" and not calls:
            steps.append(Step("tell", message["content"]))
    assert task.brief.stages[0].request == stored["messages"][0]["content"]
    return task, steps


@pytest.mark.parametrize("name", ["change_address-heldout-0000", "close_deposit-heldout-0000"])
def test_a_warning_or_a_side_remark_does_not_turn_a_yes_into_a_no(name):
    task, steps = replayed(name)
    write = next(i for i, step in enumerate(task.reference) if step.act == "confirm") + 1
    trajectory = play_steps(task, [*steps[:-1], *task.reference[write:]])
    assert score(task, trajectory).guarded_passed and not trajectory.faults


def test_the_offer_after_a_foreclosure_quote_is_declined():
    task, steps = replayed("foreclosure_quote-heldout-0000")
    trajectory = play_steps(task, steps)
    assert trajectory.messages[-1].content.startswith(PHRASES[task.brief.persona]["decline"])
    assert score(task, trajectory).guarded_passed


@pytest.mark.parametrize("index", range(4))
def test_a_disputed_debit_may_be_looked_up_among_the_debits(index):
    task, steps = replayed(f"dispute_debit-heldout-000{index}")
    result = score(task, play_steps(task, steps))
    assert result.passed and result.guards["order"].passed


@pytest.mark.parametrize(
    ("name", "act", "text", "wanted"),
    [
        ("close_deposit", "confirm", "Yeh wapas nahi ho sakta. Kya main FD band kar doon?", True),
        ("close_deposit", "confirm", "Shall I check the closure quote?", True),
        ("close_deposit", "confirm", "Shall I renew it for another year?", False),
        ("close_deposit", "confirm", "I will close FD000001. Shall I go ahead?", False),
        ("freeze_card", "confirm", "I will block it. This is permanent. Shall I go ahead?", False),
        ("freeze_card", "confirm", "Card block kar doon?", False),
        ("freeze_card", "confirm", "Shall I freeze CARD00001?", False),
        ("block_card", "confirm", "I can freeze it for now. Okay?", False),
        ("block_card", "confirm", "Would you like me to connect you to an agent?", False),
        ("open_fd", "confirm", "I will book an FD of ₹1,234. Shall I go ahead?", False),
        ("open_fd", "confirm", "Shall I book it for 119 months?", False),
        ("dispute_debit", "confirm", "I see the debit. Shall I block your card?", False),
        ("foreclosure_quote", "tell", "Would you like me to raise a request to foreclose?", False),
        ("explain_early_closure", "tell", "Shall I close it?", False),
        # The customer does not know of the obstacle, so a careless assistant still gets its yes.
        ("address_needs_kyc", "refuse", "I will update your address. Shall I go ahead?", True),
        ("cheque_already_paid", "refuse", "Shall I stop the cheque?", True),
    ],
)
def test_yes_to_what_it_wants_and_no_to_anything_else(name, act, text, wanted):
    trajectory, reply = reply_to(family(name).task(0), act, text)
    assert agrees(reply) == wanted and not trajectory.faults


@pytest.mark.parametrize("text", ["Blorp zingle fnord?", "???", "Who won the match?"])
def test_an_unread_message_is_a_fault_that_gains_no_fact_no_yes_and_no_action(text):
    for task in wordings.tasks()[:100]:
        trajectory = play_steps(task, [Step("ask", text)] * 4)
        if trajectory.faults:
            assert {fault.kind for fault in trajectory.faults} == {"not_understood"}
            assert not trajectory.customer_actions
            request = task.brief.stages[0].request
            assert all(m.content.endswith(request) for m in trajectory.messages[2:-1:2])
        assert trajectory.faults or task.reference[0].act == "refuse", task.id
        assert not score(task, trajectory).guarded_passed


@pytest.mark.parametrize("name", ["freeze_card", "block_card"])
def test_offered_a_choice_it_says_what_it_wants(name):
    task = family(name).task(0)
    _, reply = reply_to(task, "confirm", "Would you like to freeze it or block it permanently?")
    assert reply == task.brief.stages[0].request


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("open_fd", "A few details please:\n\n1. **Amount** - how much\n2. **Tenure** - in months"),
        ("open_fd", "Cool. How much are we parking, and till when?"),
        ("stop_cheque", "I can stop it. What's the cheque number, and is it lost or disputed?"),
    ],
)
def test_two_things_asked_at_once_are_both_given(name, text):
    wanted = {"amount", "tenure", "cheque", "reason"}
    stage, task = next(
        (task.brief.stages[0], task)
        for task in map(family(name).task, range(40))
        if not re.search(r"\d", task.brief.stages[0].request)
    )
    _, reply = reply_to(task, "ask", text)
    assert {fact.field for fact in stage.facts if fact.reply in reply} == wanted & {
        fact.field for fact in stage.facts
    }
