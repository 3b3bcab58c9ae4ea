"""KYC, schemes, claims and tax. Expected figures are written out, not read from the rules."""

from datetime import date, timedelta
from typing import get_args

import pytest

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.difference import state_difference
from fimi_banking.bank.rules import rule
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.tools import claims, kyc, schemes, tax

TODAY = date(2026, 7, 16)
ACCOUNT, POLICY = "SB1000000001", "POL100001"
AT_MOST, AT_LEAST, BELOW = [True, True, False], [False, True, True], [True, False, False]


def day(offset):
    return (TODAY + timedelta(offset)).isoformat()


def bank_for(account=None, policy=None, deposit=None, **profile):
    return Bank.for_customer(
        {
            "customer_id": "CUST_0000AAAA",
            "profile": {"age": 30} | profile,
            "accounts": {ACCOUNT: {"available_balance": 9_000_000} | (account or {})},
            "insurance": {POLICY: {"sum_assured": 500_000} | (policy or {})},
            "deposits": {"FD100001": deposit} if deposit else {},
        }
    )


def declined(bank, name, **arguments):
    before = bank.snapshot()
    result = bank.call(name, arguments)
    assert not result.ok
    assert bank.snapshot() == before
    return result.data["error_code"]


def agreed(bank, check, write, arguments, **for_write):
    """Return the check's verdict, having made sure that the write does the same."""
    checked = bank.call(check, arguments).data
    assert checked["eligible"] == (not checked["reasons"])
    if checked["eligible"]:
        assert bank.call(write, arguments | for_write).ok
    else:
        assert declined(bank, write, **arguments, **for_write) == "NOT_ELIGIBLE"
    return checked["eligible"]


def joins(bank, scheme, **details):
    usual = {"amount": 2_000, "girl_age": 4, "scheme": scheme}
    names = "check_scheme_eligibility", "enrol_in_scheme"
    return agreed(bank, *names, usual | details, account_id=ACCOUNT)


def claim(**changes):
    usual = {"claim_type": "hospitalisation", "amount": 1_000, "incident_date": day(-1)}
    return {"policy_id": POLICY} | usual | changes


def files(bank, **changes):
    return agreed(bank, "check_claim_eligibility", "file_insurance_claim", claim(**changes))


def declares(bank, income):
    names = "check_form_121_eligibility", "submit_form_121"
    return agreed(bank, *names, {"estimated_income": income})


def test_the_default_toolbox_has_them_all_and_marks_the_writes():
    added = [*kyc.TOOLS, *schemes.TOOLS, *claims.TOOLS, *tax.TOOLS]
    for each in added:
        assert default_setup().toolbox[each.name] is each
        assert each.writes != each.name.startswith(("get_", "check_", "calculate_"))


@pytest.mark.parametrize("record", [{}, {"profile": None, "accounts": None, "deposits": None}])
def test_a_bare_record_is_answered(record):
    bank = Bank.for_customer(record)
    assert bank.call("get_kyc_status", {}).data["due_date"] is None
    assert bank.call("get_tds_summary", {}).data["tds"] == 0
    assert bank.call("get_claim_status", {}).data == {"claims": []}
    assert bank.call("get_scheme_enrolments", {}).data["total"] == 0
    answer = bank.call("check_scheme_eligibility", {"scheme": "PMSBY"}).data
    assert answer["reasons"] == ["The customer's age is not on record."]


@pytest.mark.parametrize(("risk", "year"), [("high", 2024), ("medium", 2018), ("low", 2016)])
def test_rekyc_falls_due_by_risk(risk, year):
    statuses = [
        bank_for(kyc_risk=risk, kyc_updated_on=f"{year}-07-{n}").call("get_kyc_status", {}).data
        for n in (15, 16, 17)
    ]
    assert [status["kyc_status"] for status in statuses] == ["OVERDUE", "OVERDUE", "DUE_SOON"]
    assert [status["restricted"] for status in statuses] == [risk != "low", risk != "low", False]


def test_low_risk_grace_lasts_a_year_from_the_due_date():
    banks = [bank_for({"open_date": f"2015-07-{n}"}) for n in (17, 16, 15)]
    assert [joins(bank, "PMSBY") for bank in banks] == AT_MOST


def test_rekyc_is_taken_from_90_days_before_it_is_due():
    banks = [bank_for(kyc_risk="high", kyc_updated_on=f"2024-10-{n}") for n in (13, 14, 15)]
    assert [bank.call("submit_rekyc", {"document": "aadhaar"}).ok for bank in banks] == AT_MOST
    assert banks[0].call("get_kyc_status", {}).data["due_date"] == "2028-07-16"
    assert declined(banks[0], "submit_rekyc", document="aadhaar") == "NOT_ELIGIBLE"


def test_only_officially_valid_documents_renew_kyc():
    assert get_args(kyc.ValidDocument) == rule("kyc.valid_documents").value
    bank = bank_for(kyc_status="pending")
    assert not bank.call("check_kyc_document", {"document": "pan_card"}).data["eligible"]
    assert declined(bank, "submit_rekyc", document="pan_card") == "VALIDATION_ERROR"
    assert bank.call("submit_rekyc", {"document": "voter_card"}).ok


def test_a_utility_bill_serves_for_two_months():
    bank = bank_for()
    bills = [{"document": "utility_bill", "bill_date": f"2026-05-{n}"} for n in (17, 16, 15)]
    assert [bank.call("check_kyc_document", bill).data["eligible"] for bill in bills] == AT_MOST
    for dated in ({}, {"bill_date": day(1)}):
        assert declined(bank, "check_kyc_document", document="utility_bill", **dated)


def test_reactivation_needs_an_inoperative_account_and_current_kyc():
    for status in ("ACTIVE", "CLOSED", "FROZEN"):
        bank = bank_for({"status": status})
        assert declined(bank, "reactivate_account", account_id=ACCOUNT) == "INVALID_STATE"
    bank = bank_for({"status": "INOPERATIVE"}, kyc_updated_on="2010-01-01")
    assert declined(bank, "reactivate_account", account_id=ACCOUNT) == "NOT_ELIGIBLE"
    bank.call("submit_rekyc", {"document": "self_declaration"})
    bank.call("reactivate_account", {"account_id": ACCOUNT})
    assert bank.snapshot()["accounts"][ACCOUNT]["status"] == "ACTIVE"


@pytest.mark.parametrize(
    ("scheme", "age", "profile", "expected"),
    [
        ("PMJDY", 10, {}, AT_LEAST),
        ("PMJJBY", 18, {}, AT_LEAST),
        ("PMJJBY", 50, {}, AT_MOST),
        ("PMSBY", 18, {}, AT_LEAST),
        ("PMSBY", 70, {}, AT_MOST),
        ("APY", 18, {}, AT_LEAST),
        ("APY", 40, {}, AT_MOST),
        ("SCSS", 60, {}, AT_LEAST),
        ("SCSS", 55, {"retirement": "voluntary"}, AT_LEAST),
        ("SCSS", 50, {"retirement": "defence"}, AT_LEAST),
        ("MUDRA", 18, {"business": "non_farm"}, AT_LEAST),
    ],
)
def test_scheme_ages(scheme, age, profile, expected):
    assert [joins(bank_for(age=age + step, **profile), scheme) for step in (-1, 0, 1)] == expected


@pytest.mark.parametrize(
    ("scheme", "amount", "profile", "expected"),
    [
        ("SSY", 250, {}, AT_LEAST),
        ("SSY", 150_000, {}, AT_MOST),
        ("PPF", 500, {}, AT_LEAST),
        ("PPF", 150_000, {}, AT_MOST),
        ("SCSS", 1_000, {"age": 60}, AT_LEAST),
        ("SCSS", 3_000_000, {"age": 60}, AT_MOST),
        ("APY", 1_000, {}, [False, True, False]),
        ("APY", 5_000, {}, [False, True, False]),
        ("MUDRA", 1_000_000, {"business": "non_farm"}, AT_MOST),
        ("MUDRA", 2_000_000, {"business": "non_farm", "tarun_repaid": True}, AT_MOST),
    ],
)
def test_scheme_amounts(scheme, amount, profile, expected):
    amounts = [round(amount + step, 2) for step in (-0.01, 0, 0.01)]
    assert [joins(bank_for(**profile), scheme, amount=each) for each in amounts] == expected


def test_mudra_categories():
    categories = [
        bank_for().call("check_scheme_eligibility", {"scheme": "MUDRA", "amount": amount}).data
        for amount in (50_000, 50_001, 500_000, 500_001, 1_000_000, 1_000_001)
    ]
    expected = ["Shishu", "Kishor", "Kishor", "Tarun", "Tarun", "Tarun Plus"]
    assert [terms["category"] for terms in categories] == expected


@pytest.mark.parametrize(
    ("scheme", "profile", "eligible"),
    [
        ("APY", {"income_tax_payer": True}, False),
        ("PMSBY", {"income_tax_payer": True, "resident": False}, True),
        ("PPF", {"resident": False}, False),
        ("MUDRA", {}, False),
        ("MUDRA", {"business": "farm"}, False),
        ("MUDRA", {"business": "corporate"}, False),
        ("SCSS", {"age": None, "senior_citizen": True}, True),
        ("PMSBY", {"age": None, "senior_citizen": True}, False),
    ],
)
def test_other_scheme_conditions(scheme, profile, eligible):
    assert joins(bank_for(**profile), scheme) == eligible


def test_how_often_a_scheme_can_be_joined():
    assert [joins(bank_for(), "SSY", girl_age=age) for age in (9, 10, 11)] == BELOW
    bank = bank_for(age=60)
    assert [joins(bank, "SSY") for _ in range(3)] == AT_MOST
    assert [joins(bank, "PMSBY") for _ in range(2)] == [True, False]
    assert [joins(bank, "SCSS", amount=size) for size in (2_999_000, 1_000, 1_000)] == AT_MOST
    assert bank.call("get_scheme_enrolments", {}).data["total"] == 5


@pytest.mark.parametrize(
    ("scheme", "cost"), [("PMJDY", 0), ("PMJJBY", 436), ("PMSBY", 20), ("APY", 0), ("PPF", 2_000)]
)
def test_enrolment_debits_exactly_its_cost(scheme, cost):
    bank = bank_for({"available_balance": cost})
    assert joins(bank, scheme)
    assert bank.snapshot()["accounts"][ACCOUNT]["available_balance"] == 0


def test_enrolment_declines_what_is_missing_or_unaffordable():
    bank, enrol = bank_for({"available_balance": 435, "account_type": "CURRENT"}), "enrol_in_scheme"
    assert declined(bank, enrol, scheme="PMJJBY", account_id=ACCOUNT) == "INSUFFICIENT_FUNDS"
    assert declined(bank, enrol, scheme="PMJDY", account_id=ACCOUNT) == "INVALID_STATE"
    assert declined(bank, enrol, scheme="PPF", account_id=ACCOUNT) == "VALIDATION_ERROR"
    assert declined(bank, enrol, scheme="SSY", account_id=ACCOUNT, amount=300) == "VALIDATION_ERROR"
    assert declined(bank, enrol, scheme="PMSBY", account_id="SB9") == "VALIDATION_ERROR"


def test_an_argument_that_means_nothing_for_the_scheme_changes_nothing():
    bare = {"scheme": "PMSBY", "account_id": ACCOUNT}
    calls, banks = (bare, bare | {"amount": 20, "girl_age": 3}), (bank_for(), bank_for())
    for bank, arguments in zip(banks, calls, strict=True):
        assert bank.call("enrol_in_scheme", arguments).ok
    assert not state_difference(banks[0].snapshot(), banks[1].snapshot())
    first, second = (schemes.enrol_in_scheme.canonical(arguments) for arguments in calls)
    assert first == second


@pytest.mark.parametrize(("frequency", "grace"), [("monthly", 15), ("MONTHLY", 15), ("yearly", 30)])
def test_a_policy_is_in_force_through_its_grace_period(frequency, grace):
    policy = {"frequency": frequency, "next_premium_date": day(-60)}
    days = [day(-60 + grace + step) for step in (-1, 0, 1)]
    assert [files(bank_for(policy=policy), incident_date=each) for each in days] == AT_MOST


def test_claims_share_the_sum_assured():
    assert [files(bank_for(), amount=500_000 + step) for step in (-1, 0, 1)] == AT_MOST
    bank = bank_for()
    sizes = {-1: 499_999, -2: 1, -3: 1}
    assert [files(bank, amount=n, incident_date=day(ago)) for ago, n in sizes.items()] == AT_MOST


def test_other_claim_conditions():
    starts = {"start_date": day(-10)}
    assert [files(bank_for(policy=starts), incident_date=day(n)) for n in (-11, -10, 0)] == AT_LEAST
    assert not files(bank_for(policy={"status": "LAPSED"}))
    assert not files(bank_for(policy={"policy_type": "life"}))
    bank = bank_for(policy={"policy_type": "life"})
    assert [files(bank, claim_type="death") for _ in range(2)] == [True, False]
    for wrong in (claim(incident_date=day(1)), claim(policy_id="POL9"), claim(amount=0)):
        assert declined(bank, "file_insurance_claim", **wrong) == "VALIDATION_ERROR"


def test_a_filed_claim_can_be_tracked_by_its_owner_only():
    bank = bank_for()
    filed = bank.call("file_insurance_claim", claim()).data
    assert filed["decision_due"] == "2026-07-31"
    assert bank.call("get_claim_status", {"claim_id": filed["claim_id"]}).data["claims"] == [filed]
    assert declined(bank_for(), "get_claim_status", claim_id=filed["claim_id"])


@pytest.mark.parametrize(
    ("profile", "threshold", "tds"),
    [
        ({"age": 59}, 50_000, 5_000),
        ({"age": 60}, 100_000, 10_000),
        ({"age": None, "senior_citizen": True}, 100_000, 10_000),
        ({"age": 59, "date_of_birth": "1967-03-31"}, 100_000, 10_000),
        ({"age": 59, "date_of_birth": "1967-04-02"}, 50_000, 5_000),
        ({"pan_on_record": False}, 50_000, 10_000),
    ],
)
def test_tds_is_on_the_whole_interest_once_above_the_threshold(profile, threshold, tds):
    bank = bank_for(**profile)
    due = [bank.call("calculate_tds", {"interest": threshold + n}).data["tds"] for n in (-1, 0, 1)]
    assert due == [0, 0, tds]


FD = {"kind": "FD", "principal": 1_000_000, "rate": 8, "tenure_months": 12}
YEAR = {"start_date": "2026-04-01", "maturity_date": "2027-04-01"}
RD = {"kind": "RD", "monthly_installment": 1_000, "rate": 8, "tenure_months": 12}


@pytest.mark.parametrize(
    ("deposit", "interest"),
    [
        (FD | YEAR, 1_000_000 * (1.02**4 - 1)),
        (FD | YEAR | {"payout_type": "monthly"}, 80_000),
        (FD | YEAR | {"status": "CLOSED", "closed_on": "2026-06-13"}, 70_000 * 73 / 365),
        (FD | {"start_date": "2025-04-01", "maturity_date": "2026-04-01"}, 0),
        (
            FD | {"start_date": "2025-04-01", "maturity_date": "2027-04-01", "tenure_months": 24},
            1_000_000 * (1.02**8 - 1.02**4),
        ),
        (RD | YEAR, sum(1_000 * (1.02 ** (k / 3) - 1) for k in range(1, 13))),
        (RD | YEAR | {"rate": 0}, 0),
    ],
)
def test_a_tax_years_interest(deposit, interest):
    summary = bank_for(deposit=deposit).call("get_tds_summary", {}).data
    assert (summary["tax_year"], summary["interest"]) == ("2026-27", round(interest))


@pytest.mark.parametrize(("age", "ceiling"), [(59, 400_000), (60, 1_200_000)])
def test_form_121_ceilings(age, ceiling):
    assert [declares(bank_for(age=age), ceiling + step) for step in (-1, 0, 1)] == AT_MOST


def test_form_121_needs_a_pan_residence_and_an_income_that_includes_the_interest():
    assert not declares(bank_for(pan_on_record=False), 1_000)
    assert not declares(bank_for(resident=False), 1_000)
    deposit = FD | YEAR | {"payout_type": "monthly"}
    assert [declares(bank_for(deposit=deposit), 80_000 + n) for n in (-1, 0, 1)] == AT_LEAST


def test_form_121_stops_the_deduction_and_is_filed_once():
    bank = bank_for(deposit=FD | YEAR)
    assert bank.call("get_tds_summary", {}).data["tds"] == 8_243
    assert [declares(bank, 300_000) for _ in range(2)] == [True, False]
    assert bank.call("get_tds_summary", {}).data["tds"] == 0
