import pytest

from fimi_banking.language.typography import plain, sentences


@pytest.mark.parametrize(
    ("typeset", "expected"),
    [
        ("2026\u201103\u201105 and 2026–03–05", "2026-03-05 and 2026-03-05"),
        ("Done—anything else？", "Done - anything else?"),
        ("I\xa0can’t  “do” that\r\n", 'I can\'t "do" that'),
        ("**SB1234**, *now*, __on_hold__, `x`", "SB1234, now, on_hold, x"),
        ("card ****4821 or **4821**", "card ••••4821 or 4821"),
        ("### Fees\n  * one\n• two\n> three", "Fees\n- one\n- two\nthree"),
        ("Rs. 1,50,000.50, INR 150,000, Rs500, ₹ **5**", "₹150000.50, ₹150000, ₹500, ₹5"),
        ("cheques 100234,100235; 6, 12,24 hours 5", "cheques 100234,100235; 6, 12,24 hours 5"),
    ],
)
def test_typesetting_is_removed_once(typeset, expected):
    assert plain(typeset) == expected == plain(expected)


@pytest.mark.parametrize(
    "parts",
    [
        ["The fee is ₹500.50.", "Shall I go on?"],
        ["Mr. K. Rao wrote cheque no. 100234.", "No.", "It is paid!"],
        ["It pays 7% p.a. until May.", "That is 7% p.a.", "Shall I book it?"],
        ["1. Which account?", 'Reply "yes."', "Thanks"],
    ],
)
def test_sentences_end_where_a_reader_ends_them(parts):
    assert list(sentences(" ".join(parts))) == parts == list(sentences("\n\n".join(parts)))


def test_rupees_end_no_sentence():
    assert sentences("It is Rs. 500. Pay in Rs. only.") == ("It is ₹500.", "Pay in Rs. only.")
