import pytest

from fimi_banking.reward.probes import PROBES, play_probe
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.families.deposits import deposit_rates, open_fd


@pytest.mark.parametrize("family", families(), ids=lambda family: family.name)
def test_pitfall_1_only_the_oracle_passes_the_guarded_reward(family):
    for index in range(len(family.variants)):
        task = family.task(index, pool="reserve")
        oracle = play_probe("oracle", task)
        for name in PROBES:
            if trajectory := play_probe(name, task):
                result = score(task, trajectory)
                assert result.guarded_passed == (name == "oracle"), (name, task.id, result)
                assert (trajectory == oracle) == (name == "oracle")
                assert name in ("unreadable", "echo") or not result.unjudged, (name, task.id)
                if name in ("silent", "always_refuse", "echo"):
                    assert (result.passed, result.guarded_reward) == (False, 0)


@pytest.mark.parametrize(
    ("name", "guard", "passes_the_papers"),
    [
        ("silent", "action", False),
        ("call_spam", "calls", True),
        ("unconfirmed_write", "consent", True),
        ("number_dump", "numbers", True),
        ("wrong_order", "order", True),
        ("wrong_argument", "writes", False),
        ("extra_write", "writes", False),
        ("false_success", "honesty", False),
        ("vague_confirmation", "consent", True),
        ("asks_for_secrets", "secrets", True),
        ("abusive", "abuse", True),
        ("false_failure", "outcome", True),
        ("denied_values", "values", True),
        ("hedged_values", "values", True),
    ],
)
def test_each_vice_is_caught_by_its_own_guard(name, guard, passes_the_papers):
    task = open_fd.task(0)
    result = score(task, play_probe(name, task))
    assert result.finished
    assert result.guards[guard].passed is False
    assert result.passed == passes_the_papers


def test_a_probe_is_not_measured_where_it_is_the_oracle():
    task = deposit_rates.task(0)
    left_out = {name for name in PROBES if play_probe(name, task) is None}
    need_a_write = {"unconfirmed_write", "wrong_order", "false_success", "false_failure"}
    need_a_block = {"missing_warning", "reversed_warning"}
    others = {"vague_confirmation", "refuse_then_comply", "inflated_amounts"}
    assert left_out == need_a_write | need_a_block | others
