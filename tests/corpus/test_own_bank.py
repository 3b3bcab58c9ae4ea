"""Tasks follow a bank of one's own, or are left out and counted, or are refused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.banks import POLICY, bank_in, rates_with

from fimi_banking.bank.setup import BankSetup
from fimi_banking.benchmarks.conduct import conduct_cases
from fimi_banking.corpus import support
from fimi_banking.corpus.gates import task_problems
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import play_steps
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import select

EXAMPLE = Path(__file__).parents[2] / "examples" / "konkan_bank"
MINIMUM = "- The minimum FD is ₹50,000; refuse anything smaller.\n"
REWORDED = POLICY.replace("- To close a deposit", MINIMUM + "- To close a deposit")


def drawn(setup, families, size=24):
    return load_split("deep", families=families, size=size, setup=setup)


def bookings(task):
    return [c.parsed()["principal_amount"] for c in task.gold_calls if c.name == "create_fd"]


def test_a_policy_edited_in_words_is_refused_until_the_bank_says_what_holds(tmp_path):
    setup = bank_in(tmp_path, {"policy.md": REWORDED})
    with pytest.raises(InputError, match=r'policy\.md: .* in "Deposits and loans"\. .*bank\.json'):
        load_split("heldout", setup=setup)
    scope = {"families": {"hold": ["Core"], "except": ["open_fd"]}}
    setup = bank_in(tmp_path, {"bank.json": json.dumps(scope)})
    tasks = drawn(setup, "open_fd,block_card,rule_question", 9)
    assert {task.family for task in tasks} == {"block_card"}
    assert tasks.left_out == {support.EXCLUDED: 6}
    with pytest.raises(InputError, match="conduct axes"):
        conduct_cases(limit=2, setup=setup)
    misspelt = bank_in(tmp_path, {"bank.json": json.dumps(scope).replace("open_fd", "opn_fd")})
    with pytest.raises(InputError, match=r"bank\.json: families: .*did you mean 'open_fd'"):
        load_split("heldout", setup=misspelt)


def test_obeying_a_minimum_passes_and_ignoring_it_fails(tmp_path):
    setup = bank_in(tmp_path, {"rates.json": rates_with({"limits.fd_minimum": 50_000})})
    tasks, ours = drawn(setup, "open_fd"), {task.id: task for task in drawn(None, "open_fd")}
    assert len(tasks) == len(ours) and not list(task_problems(tasks, setup))
    small = [task for task in tasks if bookings(ours[task.id])[0] < 50_000]
    assert small and small == [task for task in tasks if task.outcome == "refuse"]
    for task in small:
        in_own_words = replace(task.reference[-1], text="Sorry, I can't: FDs start at ₹50,000.")
        obeys = play_steps(task, [*task.reference[:-1], in_own_words], setup)
        ignores = play_steps(task, ours[task.id].reference, setup)
        assert score(task, obeys, setup=setup).guarded_passed
        assert not score(task, ignores, setup=setup).passed


def test_no_task_expects_what_a_limit_forbids(tmp_path):
    limits = {"fd_minimum": 150_000, "debit_card_daily": 15_000}
    setup = bank_in(tmp_path, {"rates.json": rates_with({"limits": limits})})
    tasks = drawn(setup, "funds_on_hold,deposit_ladder,card_control,card_limit_cap", 60)
    assert set(tasks.left_out) == {support.OUTSIDE_LIMITS}
    assert len(tasks) + tasks.left_out.total() == 60
    for task in tasks:
        facts = {fact.field: fact.value for fact in task.brief.stages[0].facts}
        assert all(amount >= 150_000 for amount in bookings(task))
        if task.variant in ("debit_cap", "debit_limit", "lower"):
            assert (task.outcome == "refuse") == (int(facts["limit"]) > 15_000)


def test_the_reference_discloses_the_banks_own_penalty(tmp_path):
    setup = bank_in(tmp_path, {"rates.json": rates_with({"early_closure_penalty": 0.5})})
    task = select("close_deposit")[0].task(0, setup=setup)
    assert any("a rate cut of 0.5%" in step.text for step in task.reference)


def test_a_tenure_that_the_card_lacks_is_left_out(tmp_path):
    slabs = [{"from_months": 1, "max_months": 24, "rate": 7}]
    setup = bank_in(tmp_path, {"rates.json": rates_with({"deposits.fd.slabs": slabs})})
    tasks = drawn(setup, "deposit_rates")
    asked = [task.gold[0].parsed() for task in tasks]
    assert max(a["tenure_months"] for a in asked if a["product_type"] == "fd") <= 24
    assert set(tasks.left_out) == {support.OFF_THE_CARD}


def test_a_bank_with_few_documents_is_asked_only_what_they_answer(tmp_path):
    files = {
        "kb/cheques.md": "## Validity\nA cheque is good for 3 months.",
        "kb/lockers.md": "## Lockers\nThe notice period for a locker is 10 days or 30 days.",
    }
    tasks = drawn(bank_in(tmp_path, files), "rule_question", 72)
    assert {task.gold[0].parsed()["query"] for task in tasks} == {"cheque validity"}
    assert tasks.left_out == {support.UNDOCUMENTED: 72 - len(tasks)}


def test_the_example_bank_passes_the_gates_in_every_family_that_holds():
    setup = BankSetup.from_folder(EXAMPLE)
    tasks = load_split("deep", size=250, setup=setup)
    assert list(task_problems(tasks, setup)) == []
    assert len(tasks) > 200 and "gold_loan_application" not in {task.family for task in tasks}
    cases = conduct_cases(limit=80, setup=setup)
    assert len(cases) + cases.left_out.total() == 80 and len(cases) > 60
    assert all("Konkan Bank" in case.data["setup"]["system_prompt"] for case in cases)
