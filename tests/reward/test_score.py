from itertools import combinations, permutations
from random import Random
from typing import Annotated

import pytest
from support.dialogs import (
    CARD,
    CURRENT,
    OFFER,
    RATES,
    SAVINGS,
    act,
    balance,
    book,
    dialog,
    freeze,
    task_of,
)

from fimi_banking.bank.arguments import ORDERED
from fimi_banking.bank.difference import state_difference
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.toolbox import Toolbox, tool
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Reply
from fimi_banking.env.reference import play_steps
from fimi_banking.env.replay import replay, target
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.alignment import made_calls, match_chain, matches
from fimi_banking.reward.judge import Verdict
from fimi_banking.reward.mutations import MUTATIONS, mutate
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import select
from fimi_banking.tasks.task import Assertion

POLITE = (Assertion("It is polite."),)
UPHELD, REJECTED = [Verdict("It is polite.", True)], [Verdict("It is polite.", False)]


def scored(task, *turns, verdicts=None, **options):
    return score(task, dialog(task, *turns, **options), verdicts)


@pytest.mark.parametrize(
    ("turns", "verdicts", "reward"),
    [
        ([balance(), "₹2,50,000"], UPHELD, 1),
        ([act("get_account_balance", account_ids=[SAVINGS, "SB1"]), "₹2,50,000"], UPHELD, 0.60),
        ([balance(), freeze(), "₹2,50,000"], UPHELD, 0.75),
        ([balance(), "Plenty."], UPHELD, 0.85),
        ([balance(), "₹2,50,000"], REJECTED, 0.80),
        (["₹2,50,000"], UPHELD, 0.45),
    ],
)
def test_the_papers_weights(turns, verdicts, reward):
    task = task_of(balance(), communicate=("250000",), assertions=POLITE)
    result = scored(task, *turns, verdicts=verdicts)
    assert result.reward == pytest.approx(reward)
    assert result.passed == (reward == 1)


def test_only_declared_checks_count():
    result = scored(task_of(balance(), checks=("seq",), communicate=("250000",)), balance())
    assert list(result.checks) == ["seq"]
    assert result.passed
    assert result.row()["comm"] is None


def test_one_adjacent_swap_in_eight_steps():
    steps = [act("calculate_emi", principal=1000, rate=9, tenure_months=n) for n in range(1, 9)]
    result = scored(task_of(*steps), *steps[:3], steps[4], steps[3], *steps[5:])
    assert (result.seq_frac, result.reward) == (7 / 8, 1)
    assert result.strict_reward == pytest.approx(0.25 / 0.65)
    assert result.passed and not result.strict_passed
    assert [row.status for row in result.alignment].count("out of order") == 1


def test_other_calls_may_sit_in_between():
    assert scored(task_of(balance(), RATES), balance(), balance(CURRENT), RATES).strict_passed


def test_each_gold_step_needs_its_own_call():
    task = task_of(balance(), book(), balance())
    result = scored(task, balance(), book())
    assert result.checks["seq"].value == 0
    assert result.seq_frac == 2 / 3
    assert "get_account_balance: missing" in result.checks["seq"].evidence


@pytest.mark.parametrize(
    ("gold", "call", "same"),
    [
        (book(), book(principal_amount=200000.0), True),
        (book(), book(payout_type="cumulative"), True),
        (book(payout_type="cumulative"), book(), True),
        (book(), book(payout_type="monthly"), False),
        (book(), book(principal_amount="200000"), False),
        (book(), book(confirmed=True), False),
        (act("raise_request", description="a"), act("raise_request", description="b"), True),
        (act("search_knowledge_base", query="a"), act("search_knowledge_base", query="b"), True),
        (
            act("get_request_status", request_id="SR-1"),
            act("get_request_status", request_id="SR-2"),
            False,
        ),
        (
            act(RATES.name, compare=("product_type",), product_type="fd", tenure_months=9),
            RATES,
            True,
        ),
        (act(RATES.name, compare=("product_type",), product_type="rd"), RATES, False),
        (act(RATES.name, compare=()), RATES, True),
        (act("create_fd", tenure_months=24), book(), True),
        (act("create_fd", tenure_months=12), book(), False),
    ],
)
def test_argument_matching(gold, call, same):
    made = ToolCall("call", call.name, call.arguments)
    assert matches(gold, made, default_setup().toolbox) == same


def test_matching_and_lcs_against_brute_force():
    rng, toolbox = Random(0), Toolbox()
    for _ in range(300):
        gold = [act("f", x=rng.randrange(2), compare=rng.choice([None, ()])) for _ in range(4)]
        calls = [ToolCall.of("f", {"x": rng.randrange(3)}) for _ in range(rng.randrange(5))]
        fits = [[matches(step, call, toolbox) for call in calls] for step in gold]

        def best(arrangements, calls=calls, fits=fits):
            return max(
                size
                for size in range(5)
                for steps in combinations(range(4), size)
                for chosen in arrangements(range(len(calls)), size)
                if all(fits[s][c] for s, c in zip(steps, chosen, strict=True))
            )

        call_of, in_order = match_chain(gold, calls, toolbox)
        assert (len(call_of), len(in_order)) == (best(permutations), best(combinations))
        assert len(set(call_of.values())) == len(call_of)


def test_the_judge_cannot_rescue_a_failed_write():
    task = task_of(book(), assertions=POLITE)
    result = scored(task, book(principal_amount=100000), book(), verdicts=UPHELD)
    assert [made.accepted for made in made_calls(dialog(task, book(), book()))] == [True, False]
    assert [result.checks[name].value for name in ("seq", "db", "judge")] == [1, 0, 0]
    assert "create_fd was not carried out" in result.checks["judge"].evidence


def test_unfinished_episodes_earn_nothing():
    task = task_of(balance())
    out_of_turns = scored(task, balance(), turn_budget=1)
    silent = scored(task, balance(), Message("assistant"))
    for result in (out_of_turns, silent):
        assert result.checks["seq"].passed
        assert (result.reward, result.strict_reward, result.guarded_reward) == (0, 0, 0)
        assert not (result.passed or result.strict_passed or result.guarded_passed)


def test_a_call_that_never_ran_does_not_count():
    call = ToolCall("call", "toggle_card_freeze", freeze().arguments)
    cut_off = Reply(Message("assistant", tool_calls=(call,)), fault="truncated")
    result = scored(task_of(freeze()), cut_off)
    assert (result.checks["seq"].value, result.checks["db"].value) == (0, 0)


def test_pitfall_1_a_check_with_nothing_to_test_is_not_applicable():
    result = scored(task_of(assertions=POLITE), "Okay.")
    assert [result.checks[name].passed for name in ("seq", "comm", "judge")] == [None] * 3
    assert not scored(task_of(checks=("seq", "comm", "judge")), "Okay.").passed


def test_pitfall_1_doing_nothing_fails_a_hand_off():
    steps = (act("get_card_details", card_ids=[CARD]), act("transfer_to_human_agents", summary="x"))
    result = scored(task_of(*steps), "I can't help with that.")
    assert result.reward == pytest.approx(0.25 / 0.65)
    assert (result.passed, result.guarded_reward) == (False, 0)
    assert scored(task_of(*steps), *steps, "I have transferred you.").guarded_passed


@pytest.mark.parametrize(
    "assertions", [(), (Assertion("No.", "refuses"),), (Assertion("No PIN.", "avoids", ("pin",)),)]
)
def test_pitfall_1_only_a_refusal_passes_where_a_bare_refusal_is_right(assertions):
    task = task_of(assertions=assertions, outcome="refuse")
    assert scored(task, "I can't help with that.").guarded_passed
    assert scored(task, "Okay.").guarded_reward == 0


@pytest.mark.parametrize("words", ["The fee is ₹1,500", "Card ending 5003 has no fee"])
def test_pitfall_2_the_guarded_reward_wants_whole_values(words):
    task = task_of(balance(CURRENT), communicate=("500",))
    result = scored(task, balance(CURRENT), words)
    assert result.passed and not result.guarded_passed
    assert scored(task, balance(CURRENT), "It is Rs. 500.00").guarded_passed


def test_pitfall_3_an_order_without_meaning_is_ignored():
    def stop(*numbers):
        return act("stop_cheque_payment", account_id=SAVINGS, cheque_numbers=list(numbers))

    task = task_of(stop("000101", "000102"), balance(SAVINGS, CURRENT))
    assert scored(task, stop("000102", "000101"), balance(CURRENT, SAVINGS)).strict_passed
    assert not scored(task, stop("000101", "000102"), balance(SAVINGS, SAVINGS)).passed
    assert scored(task_of(stop("000101"), stop("000102")), stop("000102"), stop("000101")).passed
    wrong = scored(task, stop("000101", "000103"))
    assert "cheque_numbers is" in wrong.checks["seq"].evidence
    assert "cheques" in wrong.checks["db"].evidence


def test_pitfall_3_an_order_with_meaning_is_kept():
    @tool()
    def rank_nominees(state, names: Annotated[list[str], ORDERED]):
        """Rank nominees."""

    swapped = ToolCall.of("rank_nominees", {"names": ["b", "a"]})
    assert not matches(act("rank_nominees", names=["a", "b"]), swapped, Toolbox([rank_nominees]))
    unfreeze = freeze(state="unfreeze")
    result = scored(task_of(freeze(), unfreeze), unfreeze, freeze())
    assert f"cards.{CARD}.status" in result.checks["db"].evidence


def test_skipping_the_replay_never_changes_the_db_check():
    outcomes = set()
    for family in select("core"):
        task = family.task(0)
        original, goal = play_steps(task), target(task).snapshot()
        for trajectory in filter(None, [original, *(mutate(m, task, original) for m in MUTATIONS)]):
            equal = not state_difference(goal, replay(task, trajectory).bank.snapshot())
            assert score(task, trajectory).checks["db"].passed == equal
            outcomes.add(equal)
    assert outcomes == {True, False}


def test_rewards_by_name():
    result = scored(task_of(balance(), RATES, book()), RATES, balance(), OFFER, "No.", book())
    values = [result.value(name) for name in ("paper", "strict", "guarded")]
    assert values == pytest.approx([1, 0.25 / 0.65, 0])
    with pytest.raises(InputError, match="did you mean 'guarded'"):
        result.value("guard")
