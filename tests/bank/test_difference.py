from dataclasses import replace
from typing import Annotated, NotRequired

import pytest
from typing_extensions import TypedDict

from fimi_banking.bank.arguments import ORDERED, UNORDERED
from fimi_banking.bank.bank import Bank
from fimi_banking.bank.difference import declare_state, state_difference
from fimi_banking.bank.example import example_customer
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.state import State
from fimi_banking.bank.toolbox import tool

SB, CA = "SB1000000001", "CA1000000002"


def after(*calls, record=None, seed="tau2-banking"):
    bank = Bank.for_customer(record or example_customer(), replace(default_setup(), seed=seed))
    for name, arguments in calls:
        assert bank.call(name, arguments).ok
    return bank.snapshot()


def paths(expected, actual):
    return [difference.path for difference in state_difference(expected, actual)]


def fd(**more):
    return "create_fd", {"principal_amount": 9000, "tenure_months": 12, "source_account": SB} | more


def stop(*numbers):
    return "stop_cheque_payment", {"account_id": SB, "cheque_numbers": list(numbers)}


def move(line1, kind="communication", **more):
    place = {"city": "Pune", "state": "Maharashtra", "pincode": "411001"}
    return "update_address", {"address_type": kind, "line1": line1, **place, **more}


def ticket(description="Help", **more):
    return "raise_request", {"description": description, **more}


def book(**more):
    return "request_cheque_book", {"account_id": SB} | more


def limit(**control):
    return "set_card_controls", {"card_id": "CARD10001", "atm": {"domestic": control}}


def canonical(call):
    form = default_setup().toolbox.canonical(*call)
    assert form is not None
    return form


@pytest.mark.parametrize(
    ("gold", "made"),
    [
        (stop("7", "8"), stop("8", "7")),
        (fd(), fd(principal_amount=9000.0, payout_type="cumulative", nominee=None)),
        (fd(nominee={"name": "R. Nair"}), fd(nominee={"name": "r nair", "relationship": None})),
        (ticket(), ticket("In other words", category="other", account_id=SB)),
        (move("12, M.G. Road, Camp"), move("12 MG road", line2="Camp", city="PUNE")),
        (book(), book(leaves=25, delivery_address="Registered address")),
        (limit(daily_limit=5000), limit(enabled=True, daily_limit=5000.0)),
        (limit(enabled=False), limit(enabled=False, daily_limit=0)),
    ],
)
def test_pitfall_3_calls_that_mean_the_same_match_in_arguments_and_state(gold, made):
    assert canonical(gold) == canonical(made)
    assert paths(after(gold), after(made, seed="other ids")) == []


@pytest.mark.parametrize(
    ("gold", "made", "field"),
    [
        (stop("7", "8"), stop("7", "9"), f"accounts.{SB}.cheques[*].cheque_number"),
        (fd(), fd(tenure_months=11), "deposits.(new)[*].tenure_months"),
        (fd(), fd(principal_amount=9000.01), f"accounts.{SB}.available_balance"),
        (fd(), fd(nominee={"name": "Ravi"}), "deposits.(new)[*].nominee"),
        (ticket(), ticket(category="app_issue"), "requests.(new)[*].category"),
        (
            move("1/23 Hill Road"),
            move("12/3 Hill Road"),
            "pending_address_updates[0].address.lines",
        ),
        (move("मील रोड"), move("माल रोड"), "pending_address_updates[0].address.lines"),
        (book(), book(account_id=CA), "requests.(new)[*].account_id"),
        (book(), book(leaves=50), "requests.(new)[*].details.leaves"),
        (
            limit(daily_limit=5),
            limit(daily_limit=6),
            "cards.CARD10001.controls.atm.domestic.daily_limit",
        ),
    ],
)
def test_pitfall_3_a_real_mismatch_names_its_field(gold, made, field):
    assert canonical(gold) != canonical(made)
    assert field in paths(after(gold), after(made))


@pytest.mark.parametrize(
    "calls",
    [
        (fd(), fd(principal_amount=500)),
        (fd(), fd(payout_type="monthly")),  # These two swap ids when they swap places.
        (fd(), ("close_deposit", {"deposit_id": "FD100001"})),
        (ticket(), book()),
        (stop("7"), stop("8")),
        (move("1 Hill Road"), move("2 Hill Road", "permanent")),
    ],
)
def test_pitfall_3_independent_writes_commute(calls):
    assert after(*calls) != after(*reversed(calls))
    assert paths(after(*calls), after(*reversed(calls))) == []


def test_pitfall_3_a_swap_fails_where_order_has_meaning():
    moves = move("1 Hill Road"), move("2 Hill Road")
    assert paths(after(*moves), after(*reversed(moves)))
    joint, swapped = example_customer(), example_customer()
    joint["accounts"][SB]["holders"] = ["Meera", "Ravi"]
    swapped["accounts"][SB]["holders"] = ["Ravi", "Meera"]
    swapped["accounts"][SB]["transactions"].reverse()
    found = paths(joint, swapped)
    assert {f"accounts.{SB}.holders[0]", f"accounts.{SB}.transactions.0.date"} <= set(found)


def test_pitfall_3_duplicates_count():
    assert paths(after(ticket()), after(ticket(), ticket())) == ["requests.(new)[*]"]
    assert canonical(stop("7")) != canonical(stop("7", "7"))


def test_pitfall_3_a_list_argument_must_be_declared_at_any_depth():
    class Undeclared(TypedDict):
        enable: NotRequired[list[str]]

    class Declared(TypedDict):
        enable: NotRequired[Annotated[list[str], UNORDERED]]

    def careless(state: State, channels: Undeclared | None = None): ...

    def careful(state: State, steps: Annotated[list[Declared], ORDERED]): ...

    with pytest.raises(TypeError, match=r"careless\.channels\.enable"):
        tool()(careless)
    form = tool()(careful).canonical
    both, flipped = {"enable": ["atm", "online"]}, {"enable": ["online", "atm"]}
    assert (
        form({"steps": [both, {}]}) == form({"steps": [flipped, {}]}) != form({"steps": [{}, both]})
    )


def test_existing_ids_are_not_interchangeable():
    record = example_customer()
    record["deposits"]["FD100009"] = record["deposits"]["FD100001"] | {"deposit_id": "FD100009"}
    del record["login_context"]
    closed = [
        after(("close_deposit", {"deposit_id": k}), record=record) for k in ("FD100001", "FD100009")
    ]
    assert "deposits.FD100001.status" in paths(*closed)


def test_float_dust_in_a_record_is_no_difference():
    record = example_customer()
    record["accounts"][CA]["available_balance"] = 0.1 + 0.2
    read = "get_account_balance", {"account_ids": [CA]}
    assert paths(after(ticket(), record=record), after(read, ticket(), record=record)) == []


def test_invalid_calls_have_no_canonical_form():
    toolbox = default_setup().toolbox
    assert toolbox.canonical("create_fd", "{") is toolbox.canonical("no_such_tool", {}) is None


def test_a_key_has_one_meaning():
    with pytest.raises(ValueError, match="holders"):
        declare_state(unordered=["holders"])
