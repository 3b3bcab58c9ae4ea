"""The login context must not tell which of two ids a task is about."""

from fimi_banking.bank.bank import Bank
from fimi_banking.corpus.splits import load_split


def test_the_wanted_id_is_first_about_half_of_the_time():
    first = []
    for task in load_split("validation", size=600):
        login = Bank.for_customer(task.customer).login_context()
        calls = " ".join(call.arguments for call in task.gold_calls)
        for ids in (login["linked_accounts"], login["linked_products"], login["linked_cards"]):
            used = [each in calls for each in ids]
            if len(ids) == 2 and sum(used) == 1:
                first.append(used[0])
    assert len(first) > 100
    assert 0.35 < sum(first) / len(first) < 0.65
