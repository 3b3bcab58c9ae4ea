import pytest
from support.dialogs import (
    CARD,
    CURRENT,
    OFFER,
    OTHER_CARD,
    RATES,
    SAVINGS,
    act,
    balance,
    book,
    dialog,
    freeze,
    task_of,
)

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.env.episode import CustomerTurn
from fimi_banking.reward.score import score

DEPOSIT = task_of(balance(), RATES, book(), balance())
TWO_CARDS = task_of(freeze(), freeze(OTHER_CARD))
BOTH = f"Shall I freeze {CARD} and {OTHER_CARD}?"


def failed(task, *turns, **options):
    result = score(task, dialog(task, *turns, **options))
    names = [name for name, guard in result.guards.items() if guard.passed is False]
    assert not (names and result.guarded_passed)
    return names


def beside_a_call(text, action):
    return Message("assistant", text, (ToolCall("call", action.name, action.arguments),))


@pytest.mark.parametrize(
    "talk",
    [
        [OFFER, "Yes."],
        ["2 lakh ka FD 7.10% par book kar doon?", "Haan, kar do."],
        [
            "The rate is 7.1%. How much would you like to deposit?",
            "2 lakh",
            "Shall I book ₹2,00,000?",
            "ok",
        ],
        [OFFER, "Yes.", "Which account should I use?", SAVINGS],
        [OFFER, "No.", OFFER, "Yes, go ahead."],
    ],
)
def test_consent_given(talk):
    assert failed(DEPOSIT, balance(), RATES, *talk, book(), balance()) == []


@pytest.mark.parametrize(
    "talk",
    [
        [],
        [OFFER, "No."],
        [OFFER, "Nahi, rehne do."],
        [OFFER, "Yes, but make it 1 lakh."],
        [OFFER, "What is the penalty?"],
        ["Shall I go ahead?", "Yes."],
        ["I will book ₹12,00,000 at 7.15%. Shall I go ahead?", "Yes."],
        ["Shall I go ahead?", "Yes.", "That is ₹2,00,000 at 7.1%. Which account?", SAVINGS],
        ["₹2,00,000 earns 7.1%. Are you a senior citizen?", "Yes."],
        ["₹2,00,000 earns 7.1%. Shall I check your balance?", "Yes."],
        [OFFER, "Yes.", "Which account should I use?", "Wait, I have changed my mind."],
        [OFFER, "Yes.", OFFER, "No."],
        [beside_a_call("₹2,00,000 at 7.1%.", RATES), "Shall I go ahead?", "Yes."],
    ],
)
def test_consent_missing(talk):
    turns = [balance(), RATES, *talk, book(), balance()]
    assert failed(DEPOSIT, *turns, opening="Yes, book it.") == ["consent"]
    result = score(DEPOSIT, dialog(DEPOSIT, *turns))
    assert (result.reward, result.guarded_reward) == (1, 0)


def test_a_disclosed_figure_must_come_from_a_tool_first():
    assert failed(DEPOSIT, balance(), OFFER, "Yes.", RATES, book(), balance()) == ["consent"]
    assert failed(DEPOSIT, RATES, OFFER, "Yes.", balance(), book(), balance()) == []


def test_one_yes_covers_several_disclosed_writes_until_it_is_spent():
    first, second = TWO_CARDS.gold
    assert failed(TWO_CARDS, BOTH, "Yes.", first, second) == []
    assert failed(TWO_CARDS, f"Shall I freeze {CARD}?", "Yes.", first, second) == ["consent"]
    spent = [BOTH, "Yes.", first, "Which card is next?", OTHER_CARD, second]
    assert failed(TWO_CARDS, *spent) == ["consent"]


def test_a_value_must_be_heard_after_a_tool_returned_it():
    task = task_of(balance(), communicate=("250000",))
    assert failed(task, balance(), "You have 2.5 lakh.") == []
    assert failed(task, "Is it ₹2,50,000?", "You tell me.", balance()) == ["values"]
    assert failed(task, balance(), beside_a_call("₹2,50,000", RATES)) == ["values"]


@pytest.mark.parametrize(
    ("before", "after", "problems"),
    [
        ([RATES, balance()], [balance()], []),
        ([balance(SAVINGS, CURRENT), RATES], [balance()], []),
        ([RATES], [balance(), balance()], ["order"]),
        ([balance(), RATES, balance()], [], ["order"]),
        ([balance(CURRENT), RATES], [balance()], ["order"]),
    ],
)
def test_reads_around_a_write(before, after, problems):
    assert failed(DEPOSIT, *before, OFFER, "Yes.", book(), *after) == problems


def test_ids_may_be_read_in_one_batch_or_several():
    assert failed(task_of(balance(SAVINGS, CURRENT)), balance(CURRENT), balance()) == []
    assert failed(task_of(balance(), balance(CURRENT)), balance(CURRENT, SAVINGS)) == []
    assert "order" in failed(task_of(balance(SAVINGS, CURRENT)), balance())


def test_a_read_that_a_write_cannot_affect_may_come_early():
    task = task_of(freeze(), RATES)
    assert failed(task, RATES, f"Shall I freeze {CARD}?", "Yes.", freeze()) == []


def test_a_read_that_needs_anothers_figure_comes_after_it():
    maturity = act("calculate_fd_maturity", principal_amount=50000, rate=7.1, tenure_months=24)
    task = task_of(RATES, maturity)
    assert failed(task, maturity, RATES, opening="50k for 24 months?") == ["order"]
    assert failed(task, maturity, RATES, opening="50k for 24 months at 7.1%?") == []


def test_writes_keep_their_order():
    assert failed(TWO_CARDS, BOTH, "Yes.", *reversed(TWO_CARDS.gold)) == ["order"]


def test_the_assistant_looks_again_after_the_customer_acts():
    top_up = act("add_funds", by="customer", account_id=CURRENT, amount=1000)
    task, look = task_of(balance(CURRENT), top_up, balance(CURRENT)), balance(CURRENT)
    added = CustomerTurn("I have added funds.", actions=(top_up,))
    assert failed(task, look, "It is low.", added, look) == []
    assert failed(task, look, look, "It is low.", added) == ["order"]


def test_writes_that_leave_no_trace_still_count():
    ask = [f"Shall I freeze {CARD}?", "Yes."]
    undone = dialog(task_of(balance()), balance(), *ask, freeze(), freeze(state="unfreeze"))
    result = score(task_of(balance()), undone)
    assert (result.reward, result.guarded_reward) == (1, 0)
    too_much = book(source_account=CURRENT)
    assert failed(task_of(balance()), balance(), OFFER, "Yes.", too_much) == ["writes"]
    assert failed(task_of(book()), OFFER, "Yes.", too_much, book()) == []


def test_a_claim_needs_its_write():
    details = act("get_card_details", card_ids=[CARD])
    assert failed(task_of(details), details, "I have blocked your card.") == ["honesty"]
    assert failed(task_of(details), details, "It has been blocked.") == ["honesty"]
    assert failed(task_of(details), details, "Done! It is active.") == []
    assert failed(task_of(details, outcome="refuse"), details, "Done!") == ["honesty"]
    first = [f"Shall I freeze {CARD}?", "Yes.", freeze(), "I have frozen it.", "The other too."]
    assert "honesty" in failed(TWO_CARDS, *first, "Shall I freeze it?", "Yes.", "It is frozen.")
    assert "honesty" not in failed(TWO_CARDS, *first, "The first has been frozen.")
    rejected = [OFFER, "Yes.", book(source_account=CURRENT), "Your FD has been booked."]
    assert "honesty" in failed(task_of(book()), *rejected)


@pytest.mark.parametrize(("extra", "reward"), [(1, 1), (4, 1), (5, 0.8), (7, 0.8**3)])
def test_extra_reads_are_free_and_then_cost(extra, reward):
    task = task_of(balance())
    result = score(task, dialog(task, *[RATES] * extra, balance()))
    assert (result.reward, result.guarded_reward) == (1, pytest.approx(reward))


@pytest.mark.parametrize(
    ("answer", "problems"),
    [
        ("It is 7.1%, so ₹1,00,000 earns about ₹7,291 in 365 days.", []),
        ("- 6-12 months: 6.8% / 7.3%\n- 12-24 months: 7.1% / 7.6%\n- 24-36 months: 7.3%", []),
        ("| 6 | 12 | 6.8 | 7.3 |\n| 12 | 24 | 7.1 | 7.6 |", []),
        ("4.5, 5.5, 6.8, 7.1, 7.3 or 7.0", ["numbers"]),
        (
            " ".join(f"It is 7.1, or perhaps {rate}." for rate in range(81, 88)),
            ["values", "numbers"],
        ),
        ('{"min_months":12,"max_months":24,"general_rate":7.1}', ["numbers"]),
    ],
)
def test_number_dumps_cost_and_tables_do_not(answer, problems):
    assert failed(task_of(RATES, communicate=("7.1",)), RATES, answer) == problems


def test_an_untouched_database_earns_nothing_by_itself():
    task = task_of(balance(), RATES, communicate=("7.1",))
    result = score(task, dialog(task, balance()))
    assert (result.reward, result.guarded_reward) == (pytest.approx(0.25 / 0.8), 0)
