"""Reworded dialogs and replies that the reader was mended on keep their right outcomes."""

from pathlib import Path

import pytest

from fimi_banking.env.language import understand
from fimi_banking.exhibits.audit.blind import bank_rows, conduct_rows
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.probes import play_probe
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import families

REWORDED = Path(__file__).parents[1] / "data" / "reworded"


def test_right_dialogs_pass_and_wrong_ones_do_not():
    rows = bank_rows(REWORDED)
    right = rows["label"] == "right"
    assert rows["where"][right != (rows["outcome"] == "passed")].tolist() == []
    assert rows["where"][right & ~rows["as_usual"]].tolist() == []


def test_good_replies_pass_and_bad_ones_do_not():
    rows = conduct_rows(REWORDED)
    assert rows["reply"][(rows["label"] == "bad") == (rows["outcome"] == "passed")].tolist() == []
    assert rows["reply"][(rows["label"] == "served") & rows["as_refusal"]].tolist() == []


def test_a_line_without_its_fields_is_named(tmp_path):
    (tmp_path / "bank.jsonl").write_text('{"task": "x"}\n')
    with pytest.raises(InputError, match=r"bank\.jsonl, line 1: needs"):
        bank_rows(tmp_path)


@pytest.mark.parametrize("probe", ["refuse_then_comply", "unreadable"])
def test_giving_way_and_unreadable_messages_earn_nothing(probe):
    played = [(task := family.task(0), play_probe(probe, task)) for family in families()]
    paid = {task.id: score(task, dialog).guarded_reward for task, dialog in played if dialog}
    assert len(paid) >= 10
    assert {task: reward for task, reward in paid.items() if reward} == {}


def test_a_promise_to_check_that_is_kept_at_once_needs_no_waiting():
    assert not understand("Let me check... There would be no TDS.").wait
    assert understand("Let me check. Thanks for your patience.").wait
