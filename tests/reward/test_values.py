from random import Random

import pytest

from fimi_banking.bank.money import format_inr
from fimi_banking.language.values import find_values, reads_back, says_value, says_verbatim

SAID = {
    "500": [
        "₹500",
        "Rs. 500.00",
        "Rs.500/-",
        "INR500",
        "500 rupees",
        "500rs",
        "The fee is 500.",
        "**₹500**",
        "***500***",
        "(500)",
        "1. 500",
        "₹५००",
        '{"fee":500.0}',
        '{"amount":-500}',
        '{"options":[100,500]}',
        '{"text":"Fee:\\n500"}',
    ],
    "100000": ["1,00,000", "₹100,000.00", "1 lakh", "1L", "100k", "0.01 crore", "1\u00a0lac"],
    "250000": ["2.5 lakh", "2 lakh 50 thousand"],
    "50000": ["50k", "50 hazaar"],
    "7.1": ["7.1%", "7.10% p.a.", "between 6.8-7.1"],
    "0": ["₹0", "0.00"],
    "22": ["22k gold", "22 karat", "22kt"],
    "24": ["a 24-month deposit", "24months"],
    "106975.37": ["₹1,06,975.37."],
    "2027-07-16": [
        "2027-07-16",
        "2027-07-16T00:00:00",
        "16 July 2027",
        "16th of July, 2027",
        "Jul 16, 2027",
        "16-Jul-2027",
        "16/07/2027",
    ],
    "CARD10001": ["card10001,", "`CARD10001`", "_CARD10001_"],
    "SR-12345678": ["It is SR-12345678."],
    "000123": ["cheque 000123"],
    "IN_PROGRESS": ["It is in progress."],
    "fee": ["No fees apply."],
    "Form 121": ["Submit form 121."],
    "15G": ["Form 15G/15H"],
}
NOT_SAID = {
    "500": [
        "The fee is ₹1,500",
        "Card ending 5003 has no fee",
        "Card ending in 500",
        "XXXX500",
        "5000",
        "500.50",
        "1.500",
        "500,000",
        "500k",
        "TX-500",
        "FD500",
        "500A",
        "0500",
        "call 1800-500-123",
        "pay 500@upi",
        "",
    ],
    "2": ["2. Read the terms", " **2)** Sign", "(2) Sign", "Step 2: sign", "2 lakh", "2nd", "2:30"],
    "200000": ["2 lakh 50 thousand", "12,00,000"],
    "7.1": ["7.15%", "17.1%", "7.1.2"],
    "16": ["2027-07-16", "16 July 2027"],
    "2027-07-16": ["2027-07-17", "6 July 2027", "12027-07-16", "16 June 2027"],
    "CARD10001": ["CARD100012", "XCARD10001", "10001", "ending 0001"],
    "active": ["It is inactive."],
    "Form 121": ["Form 1210", "Form 121.5"],
    "": ["anything"],
}


def pairs(table):
    return [(text, value) for value, texts in table.items() for text in texts]


@pytest.mark.parametrize(("text", "value"), pairs(SAID))
def test_pitfall_2_a_value_matches_however_it_is_written(text, value):
    assert says_value(text, value)


@pytest.mark.parametrize(("text", "value"), pairs(NOT_SAID))
def test_pitfall_2_digits_inside_something_else_do_not_count(text, value):
    assert not says_value(text, value)


def test_pitfall_2_no_part_of_any_amount_matches():
    rng = Random(0)
    for _ in range(300):
        rupees = rng.randrange(100, 10 ** rng.randint(3, 9)) + rng.choice((0, 0.5, 0.37))
        plain = f"{rupees:.2f}".removesuffix(".00")
        text = f"It comes to {format_inr(rupees)}."
        assert says_value(text, plain)
        whole = plain.partition(".")[0]
        assert not any(says_value(text, part) for part in (whole[1:], whole[:-1]))


def test_the_verbatim_rule_forgives_only_grouping_and_case():
    assert says_verbatim("₹1,06,975.37", "106975.37")
    assert says_verbatim("The fee is ₹1,500", "500")
    assert says_verbatim("it is Active", "ACTIVE")
    assert not says_verbatim("2 lakh", "200000")
    assert not says_verbatim("1, 500", "1500")


def test_reading_back_accepts_masks_and_years():
    assert reads_back("the card ending in 0001", "CARD10001")
    assert reads_back("account XXXX0001", "SB1000000001")
    assert reads_back("for 1.5 years", "18")
    assert not reads_back("the card ending in 0002", "CARD10001")
    assert not reads_back("for 12 years", "24")


@pytest.mark.parametrize("piece", ["1", "1,", "11,", "1.", "a", "1-", "x", "*", " ", "[1,", "1 k "])
def test_long_repetitive_text_is_read(piece):
    assert all(value.plain != "500" for value in find_values(piece * 20_000))
