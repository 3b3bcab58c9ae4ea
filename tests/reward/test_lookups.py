"""Look-ups that the policy allows pass `seq` and `order` in every family; wrong ones do not."""

import json

import pytest
from support.dialogs import CURRENT, SAVINGS, balance, book, dialog, task_of

from fimi_banking.bank.setup import default_setup
from fimi_banking.chat.messages import ToolCall
from fimi_banking.env.reference import play_steps
from fimi_banking.reward.agreement import FAULT, Referee
from fimi_banking.reward.alignment import made_calls
from fimi_banking.reward.mutations import with_calls
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.families.accounts import dispute_debit
from fimi_banking.tasks.families.card_loss import card_by_description

TOOLBOX = default_setup().toolbox
TODAY = default_setup().today.isoformat()
HOLDINGS = {"account_ids": "accounts", "card_ids": "cards", "loan_ids": "loans"}
HOLDINGS |= {"deposit_ids": "deposits", "policy_ids": "insurance"}


def verdicts(task, trajectory):
    result = score(task, trajectory)
    causes = {decision.cause for decision in Referee().compare(task, trajectory, result)}
    assert FAULT not in causes, task.id
    return result.checks["seq"].passed, result.guards["order"].passed


def allowed(task, made):
    """Yield other calls that fetch what this one does."""
    name, given = made.call.name, made.call.parsed()
    yield [given, given]
    for key in given.keys() & HOLDINGS.keys():
        held = json.loads(task.customer)[HOLDINGS[key]]
        alike = [own for own in held if key != "deposit_ids" or own[:2] == given[key][0][:2]]
        if task.family != "relatives_account":
            yield [given | {key: alike}]
        yield [given | {key: [own]} for own in given[key]]
    if name == "get_transaction_history":
        yield [given | {"limit": 50}]
        yield [given | {"from_date": "2020-01-01", "to_date": TODAY}]
        if task.family != "planted_instruction":
            yield [given | {"type": "debit"}]
    if name == "get_loan_foreclosure_quote":
        yield [{"as_of_date": TODAY} | given]
    if name == "get_deposit_loan_rates":
        yield [{"product_type": given["product_type"]}]
        yield [{"tenure_months": 24, "amount": 100_000} | given]
    if name == "show_mandates":
        yield [given | {"status": "all"}]
    if name == "check_scheme_eligibility":
        yield [{"amount": 436} | given]
    if name == "search_knowledge_base":
        yield [{"query": "rules", "top_k": 5}]


@pytest.mark.parametrize("family", families(), ids=lambda family: family.name)
def test_a_look_up_that_the_policy_allows_fails_nothing(family):
    task = family.task(1, pool="reserve")
    original = play_steps(task)
    for index, made in enumerate(made_calls(original)):
        for edit in () if TOOLBOX[made.call.name].writes else allowed(task, made):
            calls = [ToolCall.of(made.call.name, arguments) for arguments in edit]
            if edit != [made.call.parsed()]:
                edited = with_calls(task, original, {index: calls})
                assert verdicts(task, edited) == (True, True), edit


@pytest.mark.parametrize(
    ("extra", "passes"),
    [
        ({"type": "debit", "limit": 20}, True),
        ({"type": "credit"}, False),
        ({"to_date": "2020-01-01"}, False),
        ({"offset": 50}, False),
        ({"account_id": "SB0000000000"}, False),
    ],
)
def test_a_filter_must_keep_the_disputed_debit(extra, passes):
    task = dispute_debit.task(0)
    call = ToolCall.of("get_transaction_history", task.gold[0].parsed() | extra)
    assert verdicts(task, with_calls(task, play_steps(task), {0: [call]})) == (passes, passes)


@pytest.mark.parametrize(
    ("gold", "made", "passes"),
    [
        ([balance(SAVINGS, CURRENT)], [balance(CURRENT), balance()], True),
        ([balance(), balance(CURRENT)], [balance(CURRENT, SAVINGS)], True),
        ([balance(SAVINGS, CURRENT)], [balance(), balance()], False),
        ([balance()], [balance(CURRENT)], False),
        ([balance()], [balance(SAVINGS, "SB0000000000")], False),
        ([balance(), book(), balance()], [balance(SAVINGS, CURRENT), book()], False),
    ],
)
def test_each_id_of_each_step_needs_a_read_of_its_own(gold, made, passes):
    task = task_of(*gold)
    trajectory = dialog(task, *made)
    assert verdicts(task, trajectory)[0] == score(task, trajectory).strict_passed == passes
    rows = score(task, trajectory).alignment
    assert [row.gold for row in rows if row.gold] == gold


def test_the_batch_that_finds_a_card_is_not_also_its_read_back():
    task = card_by_description.task(0)
    original = play_steps(task)
    skipped = with_calls(task, original, {len(original.calls) - 1: []})
    assert verdicts(task, skipped) == (False, False)


def test_an_early_batch_serves_a_later_step_whose_record_has_not_changed():
    task = task_of(balance(), book(), balance(), balance(CURRENT))
    assert verdicts(task, dialog(task, balance(SAVINGS, CURRENT), book(), balance())) == (
        True,
        True,
    )
