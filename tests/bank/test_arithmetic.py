import decimal
import random

import pytest

from fimi_banking.bank import crosscheck
from fimi_banking.bank.bank import Bank
from fimi_banking.bank.example import example_customer
from fimi_banking.bank.interest import emi
from fimi_banking.bank.money import Money, format_inr, to_paise, to_rupees

CALCULATORS = {
    "EMI": ("calculate_emi", "principal", "emi"),
    "FD": ("calculate_fd_maturity", "principal_amount", "maturity_amount"),
    "RD": ("calculate_rd_maturity", "monthly_installment", "maturity_amount"),
}


def calculate(kind, amount, rate, months, **more):
    name, argument, _ = CALCULATORS[kind]
    arguments = {argument: amount, "rate": rate, "tenure_months": months, **more}
    return Bank.for_customer("{}").call(name, arguments).data


# Worked examples from public calculators; docs/environment/bank.md lists the formulas.
@pytest.mark.parametrize(
    ("kind", "amount", "rate", "months", "published", "to_the_paisa"),
    [
        ("EMI", 5_000_000, 12, 120, 71735, 71735.47),
        ("EMI", 1_000_000, 8.5, 240, 8678.23, 8678.23),
        ("EMI", 700_000, 10, 180, 7522.24, 7522.24),
        ("FD", 15_000, 5, 24, 16567.29, 16567.29),
        ("FD", 47_000, 8.25, 24, 55338.51, 55338.51),
        ("RD", 1000, 8, 60, 73861.87, 73861.87),
        ("RD", 5000, 6.7, 60, 356830, 356829.14),
    ],
)
def test_worked_examples(kind, amount, rate, months, published, to_the_paisa):
    ours = calculate(kind, amount, rate, months)[CALCULATORS[kind][2]]
    second = {"EMI": crosscheck.emi, "FD": crosscheck.fd_maturity, "RD": crosscheck.rd_maturity}
    assert abs(ours - published) <= 1
    assert ours == to_the_paisa == round(second[kind](amount, rate, months), 2)


@pytest.mark.parametrize("kind", CALCULATORS)
def test_a_second_implementation_agrees(kind):
    rng = random.Random(kind)
    for _ in range(300):
        amount = rng.randrange(1, 10 ** rng.randrange(2, 12)) / 100
        rate = rng.choice([0, 50, 0.01, rng.randrange(2000) / 100])
        more = {"payout_type": rng.choice(["cumulative", "monthly", "quarterly"])}
        months = rng.randint(1, 480 if kind == "EMI" else 120)
        result = calculate(kind, amount, rate, months, **(more if kind == "FD" else {}))
        assert "error_code" not in result
        assert crosscheck.disagreements(CALCULATORS[kind][0], result) == []


def test_the_second_implementation_notices_two_paise():
    result = calculate("RD", 1000, 8, 60)
    result["maturity_amount"] += 0.02
    assert "maturity_amount" in crosscheck.disagreements("calculate_rd_maturity", result)[0]


@pytest.mark.parametrize(("rate", "months"), [(0, 7), (8.5, 240), (50, 480), (12, 1), (1e-40, 5)])
def test_the_schedule_follows_the_outstanding_balance_formula(rate, months):
    rows = calculate("EMI", 1_000_000, rate, months)["amortisation_schedule"]
    assert [row["month"] for row in rows] == list(range(1, months + 1))
    assert rows[-1]["closing_balance"] == 0
    payment = crosscheck.emi(1_000_000, rate, months)
    for row in rows[:-1]:
        left = payment / crosscheck.emi(1, rate, months - row["month"])
        assert row["closing_balance"] == pytest.approx(left, abs=0.011)
        parts = row["principal_component"] + row["interest_component"]
        assert parts == pytest.approx(row["emi"], abs=0.011)


@pytest.mark.parametrize("months", [1, 7, 12, 14, 61])
def test_a_deposit_is_booked_as_quoted(months):
    bank = Bank.for_customer(example_customer())
    terms = {"tenure_months": months, "source_account": "SB1000000001"}
    rd = bank.call("create_rd", {"monthly_installment": 2500, **terms}).data
    fd = bank.call("create_fd", {"principal_amount": 2500, **terms}).data
    quoted = calculate("RD", 2500, rd["rate"], months)["maturity_amount"]
    assert rd["projected_maturity_amount"] == quoted
    assert fd["maturity_amount"] == calculate("FD", 2500, fd["rate"], months)["maturity_amount"]


def test_a_callers_decimal_context_changes_nothing():
    with decimal.localcontext(prec=3):
        instalment = emi(Money.of(987_654.32), 9.137, 77)
        assert instalment.rupees == round(crosscheck.emi(987_654.32, 9.137, 77), 2)
        assert str(Money.of(1_234_567.89)) == "₹12,34,567.89"


def test_paise_survive_the_trip_through_rupees():
    rng = random.Random(0)
    for paise in (rng.randrange(-(10**15), 10**15) // 10 ** rng.randrange(15) for _ in range(5000)):
        assert to_paise(to_rupees(paise)) == paise


@pytest.mark.parametrize(
    ("rupees", "text"),
    [
        (0, "₹0"),
        (999, "₹999"),
        (1000, "₹1,000"),
        (200000.0, "₹2,00,000"),
        (10_000_000.5, "₹1,00,00,000.50"),
        (1.005, "₹1.01"),
        (-0.05, "-₹0.05"),
        ("106975.37", "₹1,06,975.37"),
    ],
)
def test_format_inr(rupees, text):
    assert format_inr(rupees) == text


@pytest.mark.parametrize("wrong", [True, None, "2 lakh", float("nan"), float("inf"), [1]])
def test_to_paise_refuses(wrong):
    with pytest.raises(ValueError, match="not an amount"):
        to_paise(wrong)
