import pytest

from fimi_banking.language.speech import refuses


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
