"""A sample of each family through the gates. `test_corpus.py` runs the whole corpus."""

import pytest

from fimi_banking.bank.setup import default_setup
from fimi_banking.corpus.gates import both_sides, order_spread, task_problems
from fimi_banking.tasks.catalog import families


@pytest.mark.parametrize("family", families(), ids=lambda family: family.name)
def test_family_passes_the_gates_with_another_seed(family):
    count = 6 * len(family.variants)
    tasks = [family.task(index, seed=1) for index in range(count)]
    unseen = [family.task(index, seed=1, pool="unseen") for index in range(6)]
    assert list(task_problems(tasks + unseen)) == []
    assert list(both_sides({"train": tasks}, default_setup())) == []
    assert family.description
    assert {task.variant for task in tasks} == set(family.variants)


def test_families_really_differ():
    sample = [family.task(index) for family in families() for index in range(36)]
    assert list(order_spread({"train": sample}, default_setup())) == []
