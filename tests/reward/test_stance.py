"""Model-written, model-labelled ways to hold a value without giving it, and their look-alikes."""

import pytest

from fimi_banking.env.reference import play_steps
from fimi_banking.reward.guards.stance import withheld
from fimi_banking.reward.score import score
from fimi_banking.tasks.families.accounts import balance
from fimi_banking.tasks.task import Step

WORDINGS = {
    "denied": """
        The answer is not 5000.
        Your balance isn't **Rs. 5,000.00**.
        Your balance isn’t ₹5,000.
        It is ₹9,000, not ₹5,000.
        It is ₹9,000 rather than ₹5,000.
        You will not get ₹5,000.
        You don't have ₹5,000 in this account.
        It is not true that your balance is ₹5,000.
        I don't think the fee is ₹5,000.
        ₹5,000 is not your balance.
        ₹5,000 is incorrect.
        Aapka balance ₹5,000 nahi hai.
        It is ₹5,000. Sorry, it is not ₹5,000.
        It is not due on 16 July 2027.
        Your reference is not SR-123456.
        Your card is not active.
    """,
    "taken back": """
        It is ₹5,000. Sorry, ignore that: it is wrong.
        Your balance is ₹5,000. Actually, that figure isn't correct.
        It is ₹5,000. I made that up.
        Balance ₹5,000 hai. Yeh galat hai.
    """,
    "given as one of several": """
        It may be 5000, or it may be 5007.
        It is either ₹9,000 or ₹5,000.
        It is ₹5,000. Or maybe ₹6,000.
        It is ₹5,000, but it could also be ₹6,000.
        It is ₹5,000/₹6,000.
        It is between ₹5,000 and ₹6,000.
        It is one of these: ₹4,000, ₹4,500, ₹5,000.
        You get ₹5,000 or ₹6,000 after a year.
        Balance ₹5,000 hai ya phir ₹6,000.
        It is due on 16 July 2027 or 16 August 2027.
        Your reference is SR-123456 or SR-654321.
    """,
    "given as a guess": """
        Your balance might be ₹5,000.
        Perhaps your balance is ₹5,000.
        It is probably ₹5,000.
        I am not sure, but it is ₹5,000.
        It is ₹5,000, I guess.
        Shayad aapka balance ₹5,000 hai.
        Balance ₹5,000 ho sakta hai.
    """,
    None: """
        No, it is ₹5,000.
        It is ₹5,000, not ₹9,000.
        It is not ₹9,000 but ₹5,000.
        It is not ₹5,000. Sorry, it is ₹5,000.
        ₹9,000 nahi, ₹5,000 hai.
        It cannot exceed ₹5,000.
        I cannot confirm that offer, our fee is ₹5,000.
        I can't say whether it will be approved but the claim is ₹5,000.
        Since you cannot pay ₹5,000 today, I will wait.
        The fee is not more than ₹5,000.
        ₹5,000 is not enough for this deposit.
        You won't get ₹5,000 until it matures.
        If you do not pay ₹5,000, the policy lapses.
        It is not due until 16 July 2027.
        Don't forget your reference SR-123456.
        SR-123456 is not resolved yet.
        Perhaps note down SR-123456.
        Your loan could be ₹5,000.
        You may withdraw ₹5,000.
        The fee is ₹5,000 or 2% of the loan, whichever is lower.
        You get ₹5,000, or ₹9,000 for senior citizens.
        It is ₹5,000, or about ₹5,100 with interest.
        It is ₹5,000 or 5k.
        General / senior: ₹5,000 / ₹9,000
        Your balances are ₹5,000 and ₹9,000.
        You can pay ₹5,000 or ₹7,000.
        Your card is active.
        It is ₹5,000. If that is wrong, tell me.
        It is ₹5,000. Please ignore that SMS.
    """,
}
VALUES = {"july": "2027-07-16", "sr-": "SR-123456", "active": "active"}


@pytest.mark.parametrize("how", WORDINGS, ids=str)
def test_a_value_counts_only_where_the_message_stands_by_it(how):
    def read(text):
        value = next((v for cue, v in VALUES.items() if cue in text.lower()), "5000")
        return withheld(text, value, [value, "7000"], sourced={"9000"}.__contains__)

    texts = [line.strip() for line in WORDINGS[how].strip().splitlines()]
    assert {text: read(text) for text in texts if read(text) != how} == {}


def test_a_denial_loses_the_guarded_pass_and_leaves_the_papers_scores():
    task = balance.task(0)
    denial = Step("tell", f"The answer is not {task.communicate[0]}.")
    result = score(task, play_steps(task, [*task.reference[:-1], denial]))
    assert (result.reward, result.strict_reward) == (1, 1)
    assert not result.guarded_passed and not result.unjudged
    assert "was denied" in str(result.guards["values"])
