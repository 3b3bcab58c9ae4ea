import ast
from pathlib import Path

import pytest
from support.dialogs import CARD, CURRENT, SAVINGS, act, balance, book, dialog, freeze, task_of

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Reply
from fimi_banking.env.reference import play_steps
from fimi_banking.reward import alignment, amendments, checks, reference
from fimi_banking.reward.agreement import AGREE, FAULT, Referee
from fimi_banking.reward.amendments import DIFFERENCES, AmendedScorer
from fimi_banking.reward.mutations import MUTATIONS, mutate, with_calls
from fimi_banking.reward.reference import ReferenceScorer
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.families.deposits import open_fd


def causes(task, trajectory):
    return {d.check: d.cause for d in Referee().compare(task, trajectory, score(task, trajectory))}


@pytest.mark.parametrize("module", [reference, amendments])
def test_the_reference_scorer_shares_no_code_with_the_reward(module):
    tree = ast.parse(Path(module.__file__).read_text())
    imported = {
        ("." * node.level + node.module).lstrip(".").removeprefix("fimi_banking.")
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
    } | {a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names}
    data_types = {"chat.messages", "chat.trajectory", "tasks.task"}
    running_tools = {"bank.bank", "bank.setup", "bank.state"}
    standard = {"json", "re", "collections.abc", "typing"}
    assert imported <= data_types | running_tools | standard | {"reference"}
    used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    assert not used & {"canonical", "parsed", "gold_calls"}


def address(line1):
    place = {"city": "Pune", "state": "Maharashtra", "pincode": "411001"}
    return act("update_address", address_type="permanent", line1=line1, **place)


def stop(*numbers):
    return act("stop_cheque_payment", account_id=SAVINGS, cheque_numbers=list(numbers))


def status(number):
    return act("get_request_status", request_id=f"SR-{number}")


def cheque_book(account):
    return act("request_cheque_book", account_id=account)


def ticket(**arguments):
    return act("raise_request", description="Help.", **arguments)


CUT_OFF = Reply(
    Message("assistant", tool_calls=(ToolCall("c", freeze().name, freeze().arguments),)),
    fault="truncated",
)


@pytest.mark.parametrize(
    ("gold", "made", "seq", "db"),
    [
        ([balance(), book()], [balance(), book()], AGREE, AGREE),
        ([book()], [book(tenure_months=12)], AGREE, AGREE),
        ([book()], [book(principal_amount=200000.0)], AGREE, AGREE),
        ([balance()], [balance(), freeze()], "write_purity", AGREE),
        ([balance(), balance()], [balance()], "repeated_calls", AGREE),
        ([freeze()], [CUT_OFF], "unrun_calls", "unrun_calls"),
        ([book()], [book(confirmed=True)], "invalid_calls", AGREE),
        ([book()], [book(payout_type="monthly")], "extra_arguments", AGREE),
        ([status(1)], [status(2)], "skipped_arguments", AGREE),
        ([book(payout_type="cumulative")], [book()], "defaults", AGREE),
        (
            [act("search_knowledge_base", query="kyc")],
            [act("search_knowledge_base", query="re-KYC")],
            "free_text",
            AGREE,
        ),
        (
            [ticket(category="other")],
            [ticket(category="general_query")],
            "equivalent_arguments",
            "generated_ids",
        ),
        ([stop("000101", "000102")], [stop("000102", "000101")], "list_order", "list_order"),
        ([address("12, M.G. Road")], [address("12 MG road")], "spelling", "spelling"),
        ([address("12, M.G. Road")], [address("1-2 MG road")], AGREE, AGREE),
        ([cheque_book(SAVINGS)], [cheque_book(CURRENT)], AGREE, "order_account"),
    ],
)
def test_each_disagreement_is_traced_to_its_own_rule(gold, made, seq, db):
    task = task_of(*gold)
    assert causes(task, dialog(task, *made)) == {"seq": seq, "db": db}


def test_the_reference_database_rules():
    normalise, text = ReferenceScorer().normalise, reference.sorted_json
    assert normalise({"FD2": {"a": 2, "note": "x"}, "rd1": {"a": 1}}) == [{"a": 1}, {"a": 2}]
    assert normalise({CARD: {"list": [2, 1]}}) == {CARD: {"list": [2, 1]}}
    request = {"request_id": "SR-1", "category": "other", "priority": "URGENT", "account_id": "x"}
    assert normalise(request) == {"category": "general_query", "priority": "NORMAL"}
    assert text(normalise({"a": 5})) != text(normalise({"a": 5.0}))


def test_no_mutant_of_any_family_is_a_fault():
    seen, unamended = set(), AmendedScorer(())
    tasks = [family.task(1, pool="reserve") for family in families()]
    two_cheques = task_of(stop("000101", "000102"))
    played = [(task, play_steps(task)) for task in tasks]
    for task, original in [*played, (two_cheques, dialog(two_cheques, *two_cheques.gold))]:
        assert ReferenceScorer().score(task, original).reward == 1
        for name in MUTATIONS:
            if mutant := mutate(name, task, original):
                found = causes(task, mutant)
                assert FAULT not in found.values(), (task.id, name)
                assert unamended.action(task, mutant) == ReferenceScorer().action(task, mutant)
                seen |= {name, *found.values()}
    assert seen >= {*MUTATIONS, AGREE}
    assert len(seen & DIFFERENCES.keys()) >= 6


@pytest.mark.parametrize(
    ("module", "name", "bug"),
    [
        (alignment, "matches", lambda step, call, toolbox: step.name == call.name),
        (alignment, "matches", lambda step, call, toolbox: step.arguments == call.arguments),
        (checks, "state_difference", lambda expected, actual: []),
    ],
)
def test_a_bug_planted_in_the_reward_is_a_fault(monkeypatch, module, name, bug):
    task = open_fd.task(0)
    mutants = list(filter(None, (mutate(m, task, play_steps(task)) for m in MUTATIONS)))
    monkeypatch.setattr(module, name, bug)
    assert any(FAULT in causes(task, mutant).values() for mutant in mutants)


def test_running_the_calls_again_without_an_edit_changes_nothing():
    for family in families():
        task = family.task(0, pool="reserve")
        original = play_steps(task)
        again = with_calls(task, original, {})
        assert again.messages == original.messages
        assert again.customer_actions == original.customer_actions
