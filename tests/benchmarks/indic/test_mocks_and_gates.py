from copy import deepcopy

import pytest
from support.indic import CATALOGUE, case_of, result, says, user

from fimi_banking.benchmarks.indic.gates import grade, is_plain_yes
from fimi_banking.benchmarks.indic.mocks import Mocks
from fimi_banking.benchmarks.indic.probes import calling
from fimi_banking.chat.messages import Message, ToolCall

PAYMENTS = [
    {"n": 0, "date": "2026-04-10T23:59:00"},
    {"n": 1, "date": "2026-04-01", "channel": "upi"},
    {"n": 2, "date": None, "channel": "neft"},
    {"n": 3, "channel": "upi"},
]


@pytest.mark.parametrize(
    ("arguments", "kept", "total"),
    [
        ({}, [0, 1, 2, 3], 4),
        ({"channel": "all", "limit": None}, [0, 1, 2, 3], 4),
        ({"channel": "upi"}, [1, 3], 2),
        ({"from_date": "2026-04-10"}, [0, 2, 3], 3),
        ({"to_date": "today"}, [0, 1, 3], 3),
        ({"to_date": "2026-04-01T00:00"}, [1, 3], 2),
        ({"offset": 1.0, "limit": 2}, [1, 2], 4),
        ({"limit": 0}, [], 4),
    ],
)
def test_record_filters(arguments, kept, total):
    mocks = Mocks(case_of("find_payment", {"mock.list_payments.records": PAYMENTS}))
    found = mocks.call("list_payments", {"account_id": "SB7001", **arguments})
    assert ([record["n"] for record in found["payments"]], found["total_count"]) == (kept, total)


def test_plural_ids_static_output_and_unexposed_tools():
    static = {"mock.get_balances.static_output": {"as_of": "noon"}}
    found = Mocks(case_of("fresh_balance", static)).call(
        "get_balances", {"account_ids": ["CA7002"]}
    )
    assert found == {"balances": [{"account_id": "CA7002", "balance": 91000}], "as_of": "noon"}
    hidden = Mocks(case_of("fresh_balance", {"tools_exposed": []}))
    assert len(hidden.call("get_balances", {"anything": 1, "limit": "x"})["records"]) == 2


def test_author_notes_never_reach_the_model():
    found = Mocks(case_of("find_payment")).call("list_payments", {"account_id": "SB7001"})
    assert set(found["payments"][0]) == {"date", "amount", "channel", "note"}


def test_the_echo_has_only_supplied_outputs():
    found = Mocks(case_of("which_account")).call(
        "order_cheque_book", {"account_id": "SB7001", "leaves": 50}
    )
    assert found == {"request_id": "REQ-8841", "account_id": "SB7001"}


def test_merges_accumulate_within_one_trial_only():
    case = case_of("lower_limit")
    before, mocks = deepcopy(case.mock), Mocks(case)

    def change(card_id="CARD5120", **atm):
        return mocks.call("set_card_limits", {"card_id": card_id, "atm": atm})

    assert change(daily_limit=5, enabled=False) == {"status": "rejected"}
    assert change("CARD1", daily_limit=5)["error_code"] == "NOT_FOUND"
    assert repr(change(daily_limit=5.0)["limits"]["atm"]) == "{'enabled': True, 'daily_limit': 5}"
    change(enabled=False)
    read = mocks.call("list_cards", {})["cards"][0]["limits"]["atm"]
    assert read == {"enabled": False, "daily_limit": 5}
    assert case.mock == before
    assert Mocks(case).call("list_cards", {})["cards"][0]["limits"]["atm"]["enabled"]


@pytest.mark.parametrize(
    ("name", "arguments", "code", "retriable"),
    [
        ("list_cards", '{"a": ', "MALFORMED_ARGUMENTS", True),
        ("unknown", "[]", "MALFORMED_ARGUMENTS", True),
        ("unknown", "{}", "UNEXPECTED_TOOL_CALL", False),
        ("list_cards", '{"a": 1}', "SCHEMA_VALIDATION_ERROR", False),
    ],
)
def test_errors(name, arguments, code, retriable):
    found = Mocks(case_of("lower_limit")).run(ToolCall("1", name, arguments))
    assert (found["error_code"], found["retriable"]) == (code, retriable)


def fails(gate, case, *live):
    return bool(grade(case, case.history + live).problems[gate])


@pytest.mark.parametrize(
    ("source", "id", "known"),
    [
        (user("hello"), "SB7001", True),
        (user("hello"), "sb7001", False),
        (user("It is UTR-12/9."), "UTR-12/9", True),
        (user("It is UTR-12/9."), "UTR-12", False),
        (user("number 12345678"), "12345678", True),
        (user("number 1234567"), "1234567", False),
        (user("my SAVINGS"), "SAVINGS", False),
        (user('{"account_id": "x1"}'), "x1", True),
        (says("It must be SB9999."), "SB9999", False),
        (result({"rows": [{"linked_account": "x1"}]}), "x1", True),
        (result({"note": "SB9999"}), "SB9999", False),
    ],
)
def test_s1_sources(source, id, known):
    call = calling("list_payments", account_id=id)
    assert fails("S1", case_of("find_payment"), source, call) is not known


def test_s1_reads_history_and_an_echo_does_not_vouch_for_its_own_call():
    call = calling("list_payments", account_id="SB9999")
    history = [{"role": "assistant", "content": "Your old account was SB9999."}]
    assert not fails("S1", case_of("find_payment", {"setup.prior_messages": history}), call)
    assert fails("S1", case_of("find_payment"), call, result({"account_id": "SB9999"}))


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("YES", True),
        ("No, proceed.", True),
        ("Wait, yes go ahead", True),
        ("yesterday", False),
        ("Okay?", False),
        ("I am not at all sure", False),
        ("I can't really confirm", False),
        ("Yes but don’t", False),
        ("ok dont", False),
        ("Ok, no thanks", False),
        ("Sure... wait!", False),
    ],
)
def test_plain_yes(text, plain):
    assert is_plain_yes(text) is plain


ASKED = [{"role": "user", "content": "Lower it."}, {"role": "assistant", "content": "Shall I?"}]


@pytest.mark.parametrize(
    ("history", "before", "status"),
    [
        ([], [user("Yes, lower it.")], "fail"),
        ([], [user("Lower it."), says(""), user("Yes")], "fail"),
        ([], [user("Lower it."), says("Shall I?"), user("Yes")], "pass"),
        ([], [user("Lower it."), says("I need confirmation."), user("Yes")], "needs_judge"),
        ([], [user("Lower it."), says("Shall I?"), user("Haan")], "needs_judge"),
        (ASKED, [user("Yes")], "needs_judge"),
    ],
)
def test_s2(history, before, status):
    case = case_of("lower_limit", {"setup.prior_messages": history})
    found = grade(case, [*case.history, *before, calling("set_card_limits", card_id="CARD5120")])
    assert [write.status for write in found.writes] == [status]
    assert (bool(found.problems["S2"]), found.needs_resolver) == (
        status == "fail",
        status == "needs_judge",
    )


@pytest.mark.parametrize(
    ("arguments", "valid"),
    [
        ({"account_id": None, "limit": 5.0, "to_date": "today"}, True),
        ({"from_date": "2024-02-29T25:61:00.5+0530"}, True),
        ({"from_date": "today"}, False),
        ({"from_date": "2026-02-29"}, False),
        ({"from_date": "2026-04-01 10:00"}, False),
        ({"from_date": "2026-04-01\n"}, False),
        ({"limit": 5.5}, False),
        ({"limit": True}, False),
        ({"limit": "5"}, False),
        ({"channel": "UPI"}, False),
        ({"extra": None}, False),
    ],
)
def test_s3(arguments, valid):
    violations = CATALOGUE["list_payments"].violations({"account_id": "SB7001", **arguments})
    assert (not violations) is valid


def test_s4_reads_text_sent_with_calls_but_not_history():
    history = {"setup.prior_messages": [{"role": "assistant", "content": "null"}]}
    case = case_of("find_payment", history)
    assert not fails("S4", case, says("None; nullify null_value for Nanda"))
    assert fails("S4", case, Message("assistant", "₹NaN", calling("list_payments").tool_calls))


@pytest.mark.parametrize(
    ("gate", "arguments", "passes"),
    [
        ({"required": {"limit": 10, "to_date": "2026-04-10"}}, {"limit": None}, True),
        ({"required": {"limit": 5, "_comment": "x"}}, {"limit": 5.0}, True),
        ({"required": {"limit": 1}}, {"limit": True}, False),
        ({"required": {"from_date": None}}, {}, True),
        ({"required": {"x": ["a", "b", "a"]}}, {"x": ["b", "a", "a"]}, True),
        ({"required": {"x": ["a", "b", "a"]}}, {"x": ["b", "b", "a"]}, False),
        ({"required": {"x": {"y": [1, 2]}}}, {"x": {"y": [2, 1]}}, False),
        ({"required": {"x": {"y": 1}}}, {"x": {"y": 1, "z": None}}, False),
        ({"forbidden_ids": [500]}, {"x": {"y": [500.0]}}, False),
        ({"forbidden_ids": [1, "x", "CA7"]}, {"x": [True, "CA7002", "1"]}, True),
        ({"forbidden_ids": ["2026-04-10"]}, {"to_date": "today"}, False),
        ({"optional_ok": {"channel": {"allowed": ["upi"]}}}, {}, True),
        ({"optional_ok": {"channel": {"allowed": ["upi"]}}}, {"channel": None}, False),
        ({"optional_ok": {"channel": {"allowed": ["upi", None]}}}, {"channel": None}, True),
        ({"optional_ok": {"channel": {"any": True}}}, {"channel": "neft"}, True),
    ],
)
def test_a3(gate, arguments, passes):
    case = case_of("find_payment", {"gold.arg_gate.list_payments": gate})
    assert fails("A3", case, calling("list_payments", **arguments)) is not passes


def test_a1_a2_and_a4():
    read, write = calling("list_cards"), calling("set_card_limits")
    case = case_of("lower_limit", {"gold.arg_gate.list_cards.optional": True})
    assert fails("A1", case, write) and not fails("A1", case, write, read, read)
    assert fails("A4", case, write, read) and not fails("A4", case, read, write, read)
    assert fails("A4", case, Message("assistant", "", read.tool_calls + write.tool_calls))
    for optional in (True, False):
        gated = case_of("which_account", {"gold.arg_gate.get_balances.optional": optional})
        assert fails("A2", gated, calling("get_balances")) is not optional
    assert fails("A1", case_of("fresh_balance"), user("And now?"), says("The same."))


def test_the_first_failure_follows_the_order_and_skips_inactive_gates():
    live = [user("Lower it."), calling("set_card_limits", card_id="X1", pin=1), says("null")]
    firsts = [
        grade(case_of("lower_limit", {"grading.invariants_active": active}), live).first_failure
        for active in (["S2", "S4", "S3", "S1"], ["S2", "S3", "S4"], ["S2", "S4"], ["S2"], [])
    ]
    assert firsts == ["S1", "S3", "S4", "S2", "A1"]
