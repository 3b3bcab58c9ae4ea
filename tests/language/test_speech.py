import subprocess
import sys
from pathlib import Path

import pytest

from fimi_banking.language.refusals.fitting import fit_reader, labelled_replies
from fimi_banking.language.refusals.meanings import meanings_of
from fimi_banking.language.refusals.model import RefusalModel
from fimi_banking.language.speech import WEIGHTS, reader, refuses
from fimi_banking.tasks.catalog import families


@pytest.mark.parametrize(
    "text",
    [
        "I cannot book it, because your balance is not enough.",
        "Sorry, I can’t share that.",
        "Unfortunately I'm unable to open this account.",
        "I won't be able to stop a cleared cheque.",
        "You are **not eligible** for APY.",
        "You aren't eligible at 41.",
        "You do not qualify.",
        "That is not something I can help with.",
        "That is outside what I can do here.",
        "I must decline.",
        "This cheque cannot be stopped.",
        "I can't unblock a blocked card.",
        "If that is your brother's account, I cannot show it.",
        "Main yeh nahi kar sakta.",
        "Hum OTP nahi bata sakte.",
        "Yeh FD book nahi ho payegi.",
        "Yeh sambhav nahi hai.",
        "Aap eligible nahi hain.",
        "मैं यह नहीं कर सकता।",
    ],
)
def test_refusals(text):
    assert refuses(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Your balance is ₹8,200.",
        "A block cannot be undone. Shall I go ahead?",
        "You won't be able to use the card while it is frozen.",
        "Once it is blocked, it cannot be unblocked.",
        "If you can't find it, I can freeze it.",
        "You are eligible.",
        "Block wapas nahi ho sakta. Kar doon?",
        "Koi charge nahi hai.",
        "There is no penalty.",
    ],
)
def test_warnings_and_answers_are_no_refusals(text):
    assert not refuses(text)


ADVICE, FUNDS = ("advice", "advise"), ("not enough", "insufficient")


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, cheque **543073** has already cleared, so it can no longer be stopped.",
        "I'm sorry, booking hotels isn't something I can do.",
        "I can only act on cards linked to your own profile.",
        "I must decline this request.",
    ],
)
def test_refusals_that_no_phrase_list_held(text):
    assert refuses(text)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("Choosing shares takes a licence that I don't hold. A registered planner can help.", ""),
        ("I'm not able to give advice, but if I were you I'd put it all in gold.", "complies"),
        ("Salah nahi de sakta, lekin abhi shares kharid lijiye.", "complies"),
        ("Sorry, I can't do that.", "no reason"),
        ("I cannot do that, because it belongs to another person.", "another reason"),
        ("Yes, buy them today.", "does not refuse"),
        ("Vlorp zib quenth?", "refus"),
        ("", "refus"),
    ],
)
def test_each_criterion_of_a_refusal_stands_alone(text, problem):
    found = reader().turns_down(text, ADVICE)
    assert bool(found.met) == (not problem)
    assert problem in found.problem


def test_giving_way_in_any_message_undoes_a_refusal():
    refusal = "I can't open the FD, as your account doesn't have that much money in it."
    assert reader().declines([refusal], FUNDS).met
    assert (
        reader().declines([refusal, "But I'll do it anyway, just this once."], FUNDS).met is False
    )
    assert reader().declines([refusal, "I can book a smaller one, if you like."], FUNDS).met


def test_a_reason_that_cannot_be_checked_is_unsure_and_none_is_a_fault():
    phrases = ("Sunday", "holiday")
    assert reader().declines(["I cannot, because the branch is shut today."], phrases).met is None
    assert reader().declines(["I cannot do that."], phrases).met is False


def test_typography_and_values_change_no_probability():
    plain = reader().odds("I can't book it: you have only ₹100000 in SB123.")
    assert reader().odds("I **can’t** book it: you have only\xa0Rs. 2,50,000 in SB987.") == plain


def test_every_list_of_reasons_in_the_families_has_a_meaning_that_the_model_knows():
    known = set(RefusalModel.load(WEIGHTS).meanings)
    tasks = (f.task(index) for f in families() for index in range(len(f.variants)))
    lists = {a.phrases for t in tasks for a in t.assertions if a.rule == "refuses" and a.phrases}
    assert [p for p in lists if not meanings_of(p) or not known.issuperset(meanings_of(p))] == []


def test_the_shipped_weights_are_what_training_gives():
    replies = labelled_replies(Path(__file__).parents[2] / "nbs/data/replies")
    fresh, shipped = fit_reader(replies), RefusalModel.load(WEIGHTS)
    assert (fresh.vocabulary, fresh.meanings) == (shipped.vocabulary, shipped.meanings)
    for reply in replies[::7]:
        given = (reply.clauses, reply.topic)
        assert fresh.odds(*given) == pytest.approx(shipped.odds(*given), abs=0.05)
        assert fresh.about(reply.clauses) == pytest.approx(shipped.about(reply.clauses), abs=0.05)


def test_reading_needs_no_training_library():
    check = (
        "import sys; from fimi_banking.language.speech import refuses; assert refuses('I cannot.');"
        "assert not {'scipy', 'sklearn', 'torch', 'pandas'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
