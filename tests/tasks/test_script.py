import orjson
import pytest

from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.family import family
from fimi_banking.tasks.script import ScriptError
from fimi_banking.tasks.task import Task

WORDS = (["Help.", "Please help."], ["help", "help pls"], ["madad", "madad karo"])


def build(steps):
    @family("edge", "cross_cutting")
    def example(s):
        account = s.has.account(20_000)
        s.request(*WORDS)
        steps(s, account)

    return example.task(0)


def book(amount, **options):
    def steps(s, account):
        s.confirm("I will book it.")
        terms = {"principal_amount": amount, "tenure_months": 12, "source_account": account}
        s.call("create_fd", **terms, **options)
        s.tell("That is all.")

    return steps


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (book(50_000), r"example-train-0000: step 1 \(create_fd\).*INSUFFICIENT_FUNDS"),
        (book(5_000, fails=True), r"step 1 \(create_fd\), declared to fail"),
        (lambda s, a: s.call("get_account_balance", account_ids=[a, "SB1"]), "not linked"),
        (lambda s, a: s.call("get_balance"), r"step 1 \(get_balance\)"),
        (lambda s, a: s.customer_does("add_funds", account_id="SB1", amount=5), "add_funds"),
    ],
    ids=["rejected", "succeeds", "error in a batch", "no such tool", "customer's action"],
)
def test_pitfall_6_a_gold_step_that_fails_unannounced_rejects_the_task(steps, cause):
    with pytest.raises(ScriptError, match=cause):
        build(steps)


def test_pitfall_6_a_declared_failure_is_kept():
    assert build(book(50_000, fails=True)).gold[0].fails


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (lambda s, a: s.call("request_cheque_book", account_id=a), "before the customer has"),
        (lambda s, a: s.ask("tenure"), "knows no 'tenure'"),
        (lambda s, a: s.request(*WORDS), "must answer before"),
        (lambda s, a: (s.tell("Done."), s.call("show_mandates")), "after the assistant"),
        (lambda s, a: s.call("show_mandates"), "must end with"),
    ],
)
def test_a_conversation_that_cannot_happen_is_refused(steps, cause):
    with pytest.raises(ScriptError, match=cause):
        build(steps)


def test_every_family_survives_json():
    for task in (each.task(index) for each in families() for index in range(4)):
        assert Task.from_dict(orjson.loads(task.to_json())) == task
