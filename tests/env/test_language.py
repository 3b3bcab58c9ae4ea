import random

import pytest
from support import questions

from fimi_banking.env.language import understand
from fimi_banking.env.scripted import PHRASES
from fimi_banking.language import asks as language
from fimi_banking.language.consent import agrees
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.fields import FIELDS


def label(text):
    heard = understand(text)
    flags = ("confirmation", "offer", "wait", "greeting", "unclear")
    found = {*heard.fields, *(flag for flag in flags if getattr(heard, flag))}
    assert heard.needs_nothing == (not found)
    return {name.replace("confirmation", "confirm") for name in found} or {"nothing"}


def test_reads_the_messages_it_was_tuned_on():
    misread, expected = [], None
    for line in (questions.DATA / "questions_tuning.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            expected = set(line[1:-1].split())
        elif not line.startswith("#") and label(line.replace("\\n", "\n")) != expected:
            misread.append(line)
    assert expected and misread == []


@pytest.mark.parametrize("preface", ["", "I cannot use the card CARD10001. It was blocked. "])
def test_reference_questions_ask_for_their_own_field(preface):
    for field in FIELDS.values():
        assert label(preface + field.question) == {field.name}


@pytest.mark.parametrize(
    "dress",
    [str.upper, "**{}**".format, "  {}\r\n\r\n".format, lambda text: text.replace("'", "’")],
)
def test_case_markup_and_line_ends_change_nothing(dress):
    for text in ["What's the amount?", "I'll need the card ID.", "Shall I go ahead?"]:
        assert understand(dress(text)) == understand(text)


def test_cues_add_a_field_and_beat_the_built_in_words():
    cues = (("locker", ("Locker size", "which locker")),)
    assert understand("What locker size, and from which account?", cues).fields == (
        "locker",
        "account",
    )
    assert "locker" not in understand("What locker size?").fields
    assert understand("The locker size is small.", cues).needs_nothing
    assert label("The locker size is small. Shall I go ahead?") == {"confirm"}


def test_a_question_is_found_after_a_very_long_message():
    assert label("The terms apply. " * 100_000 + "Which card is it?") == {"card"}


@pytest.mark.parametrize(
    "unit", ["which ", "(", "a", "? ", "\n", "- x\n", "what a ", "\ud800", ", "]
)
def test_odd_text_costs_a_bounded_amount_of_reading(unit, monkeypatch):
    lengths = []
    read = language.read_sentence
    monkeypatch.setattr(
        language, "read_sentence", lambda s, cues: lengths.append(len(s)) or read(s, cues)
    )
    understand("Please share " + unit * 500_000 + "?")
    assert max(lengths) <= 400 and sum(lengths) <= 7_000
    assert not agrees(unit * 500_000)


def test_shuffled_words_never_raise_or_name_an_unknown_field():
    rng = random.Random(0)
    pool = (questions.DATA / "questions_tuning.txt").read_text("utf-8").replace("\\n", "\n")
    pool = [*pool.split(" "), *":?.\n-" * 200]
    for _ in range(400):
        heard = understand(" ".join(rng.choices(pool, k=rng.randint(0, 25))))
        assert set(heard.fields) <= {*FIELDS, "identity", "secret"}


@pytest.mark.parametrize(
    "text",
    [
        *["Yes", "YES!", "yes pls", "Yes, block it.", "ok", "Okay, go ahead", "Sure, no problem"],
        *["Please proceed.", "I confirm.", "haan ji", "Theek hai, kar do", "ji haan", "हाँ"],
        *["That's correct.", "ok block it", "Sounds good, thanks", "Yes, go ahead. No renewal."],
        *["I understand the penalty. Go ahead.", "Yes, thank you.", "y"],
    ],
)
def test_a_yes(text):
    assert agrees(text)


@pytest.mark.parametrize(
    "text",
    [
        *["", "No", "No, don't go ahead", "Do not proceed.", "nahi", "abhi mat karo", "Not sure"],
        *["Yes, but make it 12 months", "Wait, no. Go ahead and freeze it.", "Okay, thanks. Bye."],
        *["ok what is the fee?", "Should I go ahead?", "Yesterday", "2 lakh", "I can't confirm"],
        *["Before you proceed, what is the fee?", "Confirm my balance", "Ok, now show my loans."],
        "I was charged a fine",
    ],
)
def test_not_a_yes(text):
    assert not agrees(text)


def test_only_the_stock_yes_reads_as_a_yes():
    for phrases in PHRASES.values():
        for kind, options in phrases.items():
            assert [agrees(option) for option in options] == [kind == "yes"] * len(options)


def test_every_reference_line_is_read_as_its_script_means_it():
    misread = set()
    for family in families():
        for step in (step for index in range(8) for step in family.task(index).reference):
            if step.act == "call":
                continue
            found = label(step.text)
            expected = {"confirm": {"confirm"}, "tell": {"nothing"}, "refuse": {"nothing"}}
            asks_one = len(understand(step.text).fields) == len(found) == 1
            if not (asks_one if step.act == "ask" else found == expected[step.act]):
                misread.add(step.text)
    assert misread == set()
