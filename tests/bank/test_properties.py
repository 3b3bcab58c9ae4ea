"""Random sequences of calls, generated from the schemas of every tool and customer action."""

import json
import random
import re
from collections import Counter
from fractions import Fraction

import jsonschema
import pytest

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.crosscheck import disagreements
from fimi_banking.bank.database import Database
from fimi_banking.bank.difference import MARKS, state_difference
from fimi_banking.bank.example import example_customer
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.store import Store

SETUP = default_setup()
TOOLS = [*SETUP.toolbox, *SETUP.actions]
JUNK = [None, True, -1, 0, 0.001, 1e308, float("nan"), "", "7", "'; --", "x" * 5000, [], {}, [[]]]
PREFIXES = {
    "account": "SB|CA",
    "deposit": "FD|RD",
    "loan": "LN",
    "card": "CARD",
    "mandate": "MND",
    "policy": "POL",
    "request": "SR-|CHQ|STMT|ADR",
    "transaction": "TXN",
    "claim": "CLM",
    "item": "MND|CARD",
}
SECRET = "Zzyzx"


def neighbour():
    """Another customer, with other ids, whose every name and description holds the secret."""
    text = re.sub(r"([A-Z-])1000", r"\g<1>9000", json.dumps(example_customer()))
    text = re.sub(
        r'"(name|payee|description|home_branch|network|policy_name)": "', rf"\g<0>{SECRET}", text
    )
    return json.loads(text.replace("CUST_0000AAAA", "CUST_0000BBBB"))


NEIGHBOUR = neighbour()


def customer(rng):
    record = example_customer()
    record["profile"] |= {
        "age": rng.choice([25, 45, 66]),
        "kyc_risk": "high",
        "business": "non_farm",
    }
    record["profile"]["kyc_updated_on"] = rng.choice(["2020-01-01", "2026-01-01"])
    record["accounts"]["CA1000000002"]["status"] = rng.choice(["ACTIVE", "INOPERATIVE"])
    record["insurance"]["POL100004"]["policy_type"] = rng.choice(["life", "health", "accident"])
    # On the record but not behind the login, so as unreachable as the neighbour's.
    record["accounts"]["SB9000000001"] = NEIGHBOUR["accounts"]["SB9000000001"]
    return record


def draw(schema, name, rng, ids):
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type"):
        case "object":
            wanted = schema.get("required", ())
            fields = schema["properties"].items()
            return {k: draw(s, k, rng, ids) for k, s in fields if k in wanted or rng.random() < 0.5}
        case "array":
            return [draw(schema["items"], name, rng, ids) for _ in range(rng.randint(1, 3))]
        case "boolean":
            return rng.random() < 0.5
        case "integer":
            return rng.randint(schema.get("minimum", 0), min(schema.get("maximum", 60), 60))
        case "number":
            amount = rng.choice(
                [1000, 25_000, 250_000, rng.randrange(1, 10 ** rng.randint(2, 8)) / 100]
            )
            return min(amount, schema.get("maximum", amount))
    if schema.get("format") == "date":
        return f"2026-{rng.randint(4, 9):02}-{rng.randint(1, 28):02}"
    if "pattern" in schema:
        return "411001"
    prefix = next((p for noun, p in PREFIXES.items() if noun in name), None)
    known = [key for key in ids if prefix and re.match(prefix, key)]
    return rng.choice(known or ["000102", "000555", "fixed deposit"])


def random_call(rng, ids):
    tool = rng.choice(TOOLS)
    arguments = draw(tool.schema["function"]["parameters"], "", rng, ids)
    if arguments and rng.random() < 0.15:
        arguments[rng.choice(list(arguments))] = rng.choice(JUNK)
    return tool, arguments


def ids_in(text):
    return sorted(set(re.findall(r'"([A-Z-]+\d{5,})"', text)))


def exact(rupees):
    amount = Fraction(str(rupees))
    assert (amount * 100).denominator == 1, f"{rupees} is not whole paise"
    return amount


def wealth(record):
    """Balances, the principal of open deposits and what was paid to schemes."""
    deposits = [d for d in record["deposits"].values() if d["status"] == "ACTIVE"]
    amounts = [account["available_balance"] for account in record["accounts"].values()]
    amounts += [deposit.get("principal") or deposit["total_deposited"] for deposit in deposits]
    amounts += [enrolment["debited"] for enrolment in record.get("schemes", {}).values()]
    return sum(map(exact, amounts))


def inflow(bank, tool, arguments):
    """What a call would bring in from outside: the customer's funds, or quoted interest."""
    if tool.name == "add_funds":
        return exact(arguments["amount"])
    if tool.name == "close_deposit":
        asked = {"deposit_ids": [arguments["deposit_id"]]}
        return exact(
            bank.call("get_deposit_closure_quote", asked).data["quotes"][0]["interest_payable"]
        )
    return 0


def list_keys(value, key=""):
    if isinstance(value, list):
        yield key
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from list_keys(item, name)


@pytest.fixture(scope="module")
def steps():
    """Sixty sequences of a hundred calls, each on a store that holds two customers."""
    taken = []
    for seed in range(60):
        rng = random.Random(seed)
        with Store() as store:
            store.add(Database({"me": customer(rng), "other": NEIGHBOUR}, "me"))
            before = store.view("me")
            for _ in range(100):
                tool, arguments = random_call(rng, ids_in(before.record_text))
                if rng.random() < 0.15:
                    tool, arguments = random_call(rng, ids_in(json.dumps(NEIGHBOUR)))
                run = store.act if tool.name in SETUP.actions else store.call
                result, after = run("me", tool.name, arguments), store.view("me")
                taken.append((before, tool, arguments, result, after))
                before = after
            assert store.view("other").snapshot() == NEIGHBOUR
    return taken


def test_the_sequences_reach_every_tool_and_crash_none(steps):
    succeeded = Counter(tool.name for _, tool, _, result, _ in steps if result.ok)
    codes = Counter(result.data["error_code"] for _, _, _, result, _ in steps if not result.ok)
    assert set(succeeded) == {tool.name for tool in TOOLS}
    assert codes["INSUFFICIENT_FUNDS"] > 10 and codes["VALIDATION_ERROR"] > 100
    assert "INTERNAL_ERROR" not in codes


def test_money_is_conserved_and_every_movement_is_in_the_ledger(steps):
    for before, tool, arguments, result, after in steps:
        if not (result.ok and tool.writes):
            continue
        old, new = before.snapshot(), after.snapshot()
        assert wealth(new) - wealth(old) == inflow(before, tool, arguments)
        for key, account in new["accounts"].items():
            was = old["accounts"][key]
            entries = account["transactions"][len(was["transactions"]) :]
            moved = exact(account["available_balance"]) - exact(was["available_balance"])
            assert moved == sum(exact(entry["amount"]) for entry in entries)


def test_no_balance_falls_below_zero_or_its_hold(steps):
    for *_, after in steps:
        for account in after.snapshot()["accounts"].values():
            assert account["available_balance"] >= account["hold_amount"] >= 0


def test_a_read_or_a_failed_call_changes_nothing(steps):
    for before, tool, arguments, result, after in steps:
        if not (result.ok and tool.writes):
            assert after.record_text == before.record_text
            # A later write commits the working copy, and would carry any stray change with it.
            used, fresh = (
                Bank.for_customer(before.record_text),
                Bank.for_customer(before.record_text),
            )
            (used.act if tool.name in SETUP.actions else used.call)(tool.name, arguments)
            for bank in (used, fresh):
                assert bank.call("raise_request", {"description": "Any write"}).ok
            assert used.snapshot() == fresh.snapshot()


def test_no_other_customers_data_appears(steps):
    tried = [step for step in steps if "9000" in json.dumps(step[2])]
    assert len(tried) > 500
    assert not any(SECRET in result.text for _, _, _, result, _ in steps)
    unlinked = NEIGHBOUR["accounts"]["SB9000000001"]
    assert all(after.snapshot()["accounts"]["SB9000000001"] == unlinked for *_, after in tried)


def test_references_are_unique_and_figures_can_be_recomputed(steps):
    for _, tool, _, result, after in steps:
        issued = after.snapshot().get("issued_references", [])
        assert len(issued) == len(set(issued))
        assert disagreements(tool.name, result.data) == []


def test_the_bank_accepts_only_what_its_schema_allows(steps):
    validators = {
        t: jsonschema.Draft202012Validator(t.schema["function"]["parameters"]) for t in TOOLS
    }
    for _, tool, arguments, result, _ in steps:
        if result.ok:
            validators[tool].validate({k: v for k, v in arguments.items() if v is not None})


def test_pitfall_3_every_list_in_a_state_is_declared(steps):
    keys = {key for *_, after in steps[99::100] for key in list_keys(after.snapshot())}
    assert {"transactions", "pending_address_updates"} <= keys <= MARKS.keys()


def test_a_change_of_money_or_requests_is_always_a_difference(steps):
    for before, _, _, _, after in steps:
        old, new = before.snapshot(), after.snapshot()
        if any(old[key] != new[key] for key in ("accounts", "deposits", "cards", "requests")):
            assert state_difference(old, new) and state_difference(new, old)
