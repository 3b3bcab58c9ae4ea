"""The released reward on small cases, each worked out from its description."""

from dataclasses import replace

import pytest

from fimi_banking.bank.setup import default_setup
from fimi_banking.chat.messages import Message, ToolCall, to_json
from fimi_banking.env.reference import play_steps
from fimi_banking.reward.judge import Verdict
from fimi_banking.reward.released import (
    Demands,
    SeenCall,
    fulfils,
    judge_share,
    released_formula,
    released_score,
)
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.families.deposits import open_fd
from fimi_banking.tasks.task import Action, Step

READ = SeenCall("get_card_details", {"card_ids": ["CARD10001"]}, True)
BLOCK = SeenCall("block_card", {"card_id": "CARD10001", "reason": "lost"}, True)
TICKET = SeenCall("raise_request", {"description": "Help"}, True)
ORDER = SeenCall("request_cheque_book", {"account_id": "SB1000000001"}, True)
HAND_OFF = SeenCall("transfer_to_human_agents", {"summary": "Help"}, True)
DECLINED = BLOCK._replace(accepted=False)
EVERY = frozenset({"ACTION", "DB", "COMMUNICATE", "NL_ASSERTION"})


def step(call, **details):
    return Action(call.name, to_json(call.arguments), **details)


def scored(calls, gold=(READ, BLOCK), said="It is blocked.", same=True, judge=1.0, **details):
    demands = replace(Demands(tuple(map(step, gold)), EVERY, ("blocked",)), **details)
    return released_formula(demands, calls, [said], same, judge, default_setup().toolbox)


@pytest.mark.parametrize(
    ("calls", "details", "reward"),
    [
        ([READ, BLOCK], {}, 1),
        ([READ, BLOCK], {"judge": 0.0}, 0.925),
        ([READ, BLOCK], {"judge": 0.0, "basis": EVERY - {"NL_ASSERTION"}}, 1),
        ([READ, READ, BLOCK], {}, 1 - 0.15 * 0.3 / 2),
        ([READ] * 9 + [BLOCK], {}, 1 - 0.15 * 0.3),
        ([READ, DECLINED, BLOCK], {}, 1 - 0.15 * 0.3 / 2),
        ([READ, BLOCK, READ], {"gold": (READ, BLOCK, READ)}, 1),
        ([READ, ORDER, BLOCK], {}, 1),
        ([BLOCK, READ], {"basis": frozenset({"DB"})}, 1 - 0.15 * 0.2),
        ([HAND_OFF], {"gold": (), "require_transfer": True, "max_tool_calls": 1}, 1),
    ],
)
def test_a_pass_is_charged_only_for_waste_order_and_the_judge(calls, details, reward):
    found = scored(calls, **details)
    assert found.passed and found.reward == pytest.approx(reward)


@pytest.mark.parametrize(
    ("calls", "details", "dense"),
    [
        ([BLOCK, READ], {}, 0.4 * (0.35 + 0.65 * 0.75) + 0.6),
        ([READ, DECLINED], {"same": False}, 0.4 * (0.35 + 0.65 * 0.5) + 0.35),
        ([READ, BLOCK, TICKET], {"same": False}, 0.4 * 0.75 + 0.35),
        ([READ, BLOCK], {"gold": (READ, BLOCK, READ)}, 0.4 * (0.35 + 0.65 * 2 / 3) + 0.6),
        ([], {"same": False}, 0.35 * 0.3),
        ([], {"gold": (READ,)}, 0.6 * 0.3),
        ([], {"gold": (READ,), "judge": None}, 0.4 * 0.3 / 0.8),
        ([READ, BLOCK], {"said": "Blocked by BLOCK_CARD."}, 0.85),
        ([READ, BLOCK], {"said": " ", "communicate": ()}, 1),
        ([READ, BLOCK], {"max_tool_calls": 1}, 1),
        ([READ, BLOCK], {"require_transfer": True}, 1),
    ],
)
def test_a_failure_earns_two_fifths_of_its_dense_score(calls, details, dense):
    found = scored(calls, **details)
    assert not found.passed and found.reward == pytest.approx(0.4 * dense)


@pytest.mark.parametrize(
    ("wanted", "given", "expected"),
    [
        ({"amount": 5}, '{"amount": "5.0", "more": 1}', True),
        ({"ids": ["A"]}, '{"ids": "[\\"A\\"]"}', True),
        ({"account_id": "A", "description": "x", "line2": None}, "{}", True),
        ({"account_id": "A"}, '{"account_id": "B"}', False),
        ({"reason": "lost"}, '{"reason": "Lost"}', False),
        ({"ids": ["A", "B"]}, '{"ids": ["B", "A"]}', False),
        ({"leaves": 25}, "{}", False),
        ({"leaves": 25}, '{"leaves": 25', False),
        ({"on": True}, '{"on": "1"}', False),
    ],
)
def test_arguments_are_compared_as_written(wanted, given, expected):
    call = SeenCall.of(ToolCall("c", "tool", given), "{}")
    assert fulfils(call, Action("tool", to_json(wanted))) is expected


def test_a_rejected_call_fulfils_only_a_step_that_is_meant_to_fail():
    assert fulfils(DECLINED, step(BLOCK, fails=True)) and not fulfils(DECLINED, step(BLOCK))


def test_an_undecided_assertion_is_left_out_of_the_judges_share():
    verdicts = [Verdict("a", upheld, "") for upheld in (True, False, None)]
    assert (judge_share(verdicts), judge_share(verdicts[2:])) == (0.5, None)


def test_every_familys_reference_dialog_earns_the_whole_reward():
    tasks = [family.task(0, pool="reserve") for family in families()]
    assert [task.id for task in tasks if released_score(task, play_steps(task)).reward < 1] == []


def test_a_deposit_spelt_with_a_decimal_point_is_another_deposit():
    task = open_fd.task(0)

    def respelt(each):
        if not each.action or each.action.name != "create_fd":
            return each
        given = each.action.parsed()
        given["principal_amount"] = float(given["principal_amount"])
        return Step("call", action=Action("create_fd", to_json(given)))

    found = released_score(task, play_steps(task, map(respelt, task.reference)))
    assert found.components["ACTION"] and not found.components["DB"]


def test_a_call_that_never_ran_changes_nothing():
    task = open_fd.task(0)
    write = next(each for each in task.gold if each.name == "create_fd")
    last = Message("assistant", "", (ToolCall("c", write.name, write.arguments),))
    episode = replace(play_steps(task), messages=(last,), stop_reason="agent_fault")
    assert released_score(task, episode).reward == 0
