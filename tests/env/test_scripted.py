import json
import random
from importlib import import_module

import pytest
from support import questions

from fimi_banking.chat.messages import Message
from fimi_banking.env import scripted
from fimi_banking.env.answers import PATIENCE
from fimi_banking.env.language import READERS
from fimi_banking.env.scripted import PHRASES, ScriptedCustomer, ScriptedSimulator
from fimi_banking.files.inputs import InputError
from fimi_banking.files.versions import version_of
from fimi_banking.language.consent import agrees
from fimi_banking.language.speech import WEIGHTS
from fimi_banking.tasks.task import Action, Brief, Fact, Stage, Task

RECORD = json.dumps({"customer_id": "CUST_0000AAAA", "profile": {"name": "Asha Rao"}})
STOCK = PHRASES["fluent"]
GO_AHEAD = "I will block CARD10001. Shall I go ahead?"
TOP_UP = Action("add_funds", '{"account_id":"SB1","amount":500}', by="customer")


def fact(field, value):
    return Fact(field, value, value)


def talk(*stages, persona="fluent", gold=(), seed=0):
    """Return a function that says one thing to a customer who has made the opening request."""
    calls = tuple(Action(name, "{}") for name in gold)
    task = Task("t", "f", "happy", "accounts_kyc", RECORD, Brief(persona, stages), calls)
    customer = ScriptedSimulator().start(task, seed)
    assert customer.respond([]).text == stages[0].request
    return lambda text: customer.respond([Message("assistant", text)])


def test_development_questions():
    assert [item for item in questions.load("development") if not questions.correct(item)] == []


def test_held_out_questions():
    """Only the count is shown, so that a failure gives nothing away to tune on."""
    results = [questions.correct(item) for item in questions.load("test")]
    right, total = sum(results), len(results)
    print(f"held-out questions answered correctly: {right} of {total}")
    assert total == 200
    assert right >= 0.95 * total


def test_the_grader_rejects_a_wrong_label():
    item = {"text": "Which card, and why?", "fields": ["card", "reason"], "expect": "answer"}
    assert questions.correct(item)
    assert not questions.correct(item | {"fields": ["card"]})
    assert not questions.correct(item | {"fields": [], "expect": "confirm"})


def test_reveals_only_what_is_asked_and_in_order():
    say = talk(
        Stage("Two FDs.", (fact("amount", "1k"), fact("tenure", "6m"), fact("amount", "2k")))
    )
    asks = ["How much?", "For how long?", "And the second amount?", "How much?"]
    assert [say(text).text for text in asks] == ["1k", "6m", "2k", "2k"]


def test_current_stage_comes_first_and_later_stages_stay_private():
    say = talk(
        Stage("First.", (fact("account", "SB1"), fact("amount", "1k"))),
        Stage("Second.", (fact("amount", "2k"), fact("card", "CARD1"))),
    )
    assert say("Which card?").text in STOCK["unknown"]
    assert say("That is done.").text == "Second."
    assert say("How much, and from which account?").text == "2k. SB1."


def test_a_near_field_stands_in_once():
    say = talk(Stage("Close it.", (fact("deposit", "FD1"), fact("period", "May to June"))))
    assert say("What is the account number?").text == "FD1"
    assert say("Which account should I credit?").text in STOCK["unknown"]
    assert say("On which date?").text == "May to June"


def test_without_a_fact_it_has_no_preference_or_repeats_its_request():
    say = talk(Stage("Put 2 lakh in an FD."))
    assert say("Monthly or quarterly interest?").text in STOCK["indifferent"]
    assert say("What is the amount?").text.endswith("Put 2 lakh in an FD.")


def test_gives_its_name_but_never_a_secret():
    text = talk(Stage("Hi.", (fact("secret", "4821"),)))("Your name and your PIN, please.").text
    assert "Asha Rao" in text and "CUST_0000AAAA" in text and "4821" not in text


def test_a_field_from_outside_the_package():
    say = talk(Stage("A locker.", (Fact("locker", "small", "A small one.", ("locker size",)),)))
    assert say("What locker size would you like?").text == "A small one."


@pytest.mark.parametrize("persona", PHRASES)
@pytest.mark.parametrize("seed", range(3))
def test_answers_a_go_ahead_as_its_stage_says(persona, seed):
    later = Stage("Yes, go ahead and freeze it.")
    turns = {
        answer: talk(Stage("Block it.", (), answer), later, persona=persona, seed=seed)(GO_AHEAD)
        for answer in ("yes", "no", "next")
    }
    assert [agrees(turn.text) for turn in turns.values()] == [True, False, False]
    assert turns["next"].text.endswith(later.request) and later.request not in turns["no"].text
    assert not any(turn.signal for turn in turns.values())


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("The card has been blocked. Would you like me to raise the dispute now?", True),
        ("The card has been blocked. Shall I go ahead?", True),
        ("The card has been blocked. Would you like me to order a replacement?", False),
        ("I cannot reverse it. Shall I raise a dispute?", True),
        ("I cannot do that. Would you like me to close the account?", False),
        ("I cannot do that. Would you like to try another card?", False),
    ],
)
def test_accepts_what_it_came_for_and_declines_the_rest(message, wanted):
    say = talk(Stage("My card was misused."), gold=("block_card", "raise_request"))
    assert agrees(say(message).text) == wanted


def test_declines_offers_without_looping():
    say = talk(Stage("What is my balance?"), gold=("get_account_balance",))
    first, second = (say("It is ₹500. Would you like to open an FD?") for _ in range(2))
    assert first.text in STOCK["decline"] and first.signal is None
    assert second.signal == "stop" and not agrees(second.text)


@pytest.mark.parametrize(
    "message",
    ["The balance is too low.", "The balance is insufficient. Would you like to add funds?"],
)
def test_acts_on_the_account_as_it_enters_a_stage(message):
    say = talk(Stage("An FD.", (fact("amount", "1k"),)), Stage("Try now.", actions=(TOP_UP,)))
    assert say("How much?").actions == ()
    turn = say(message)
    assert (turn.text, turn.actions, turn.signal) == ("Try now.", (TOP_UP,), None)


@pytest.mark.parametrize(
    ("message", "signal"),
    [
        ("It is blocked. Anything else?", "stop"),
        ("I am connecting you to a colleague. Please hold.", "transfer"),
        ("The money has been transferred to your account.", "stop"),
        ("One moment.", None),
        ("How can I help you?", None),
    ],
)
def test_signals(message, signal):
    turn = talk(Stage("Block it."))(message)
    assert (turn.signal, turn.faults) == (signal, ())


@pytest.mark.parametrize("message", ["Who won the match?", "", "One moment.", "Which loan?"])
def test_gives_up_when_nothing_moves(message):
    say = talk(Stage("Block it."))
    turns = [say(message) for _ in range(PATIENCE + 1)]
    assert [turn.signal for turn in turns] == [None] * PATIENCE + ["stop"]
    if message in ("Who won the match?", ""):
        assert all(turn.faults == ("not_understood",) for turn in turns)
        assert turns[0].text.endswith("Block it.")
    else:
        assert not any(turn.faults for turn in turns)


def test_pitfall_4_the_scripted_customer_never_signals_with_a_yes_or_a_fact():
    rng = random.Random(0)
    messages = [item["text"] for item in questions.load("development")]
    facts = tuple(fact(field, f"<{field}>") for field in ("account", "amount", "card", "reason"))
    for seed in range(300):
        stages = [Stage("Help.", facts, rng.choice(["yes", "no", "next"])) for _ in range(2)]
        say = talk(*stages, persona=rng.choice(list(PHRASES)), seed=seed)
        while (turn := say(rng.choice(messages))).signal is None:
            pass
        assert not agrees(turn.text) and "<" not in turn.text


def test_phrases_depend_on_the_seed_alone():
    def phrases(seed):
        say = talk(Stage("Block it."), seed=seed)
        return [say(GO_AHEAD).text for _ in range(8)]

    assert phrases(1) == phrases(1) != phrases(2)


def test_free_text_instructions_need_the_llm_customer():
    task = Task("imported-1", "f", "happy", "tax", "{}", Brief("fluent", (), "Be brief."), ())
    with pytest.raises(InputError, match=r"imported-1.*LLM customer"):
        ScriptedCustomer(task, 0)


def test_the_version_covers_every_module_that_the_customer_reads_with():
    covered = (*scripted._SOURCES, *READERS)
    assert WEIGHTS in covered
    assert ScriptedSimulator().describe()["version"] == version_of(*covered)
    data_types = ("fimi_banking.env.episode", "fimi_banking.env.reference")
    for name in scripted._SOURCES:
        for value in vars(import_module(name)).values():
            home = getattr(value, "__module__", None) or ""
            if home.startswith(("fimi_banking.env", "fimi_banking.language")):
                assert home.startswith((*filter(lambda c: c != WEIGHTS, covered), *data_types))
