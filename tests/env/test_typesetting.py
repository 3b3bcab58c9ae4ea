"""How a message is typeset changes neither what the customer says nor any score."""

import re
from dataclasses import replace
from random import Random

import pytest
from support import wordings

from fimi_banking.bank.money import format_inr
from fimi_banking.chat.messages import to_json
from fimi_banking.env.reference import play_steps
from fimi_banking.reward.score import REWARDS, score


def typeset(text, rng):
    """Return the same message with other hyphens, spaces, quotes, emphasis and rupees."""
    sign = rng.choice(["₹", "₹ ", "Rs. ", "Rs ", "Rs.", "INR "])
    group = rng.choice([str, lambda n: format_inr(int(n))[1:], lambda n: f"{int(n):,}"])
    mark = rng.choice(["", "*", "**", "_", "__", "`", "***"])
    text = re.sub(r"₹([\d,]*\d)", lambda m: "₹" + group(m[1].replace(",", "")), text)
    words = text.split(" ")
    for index, word in enumerate(words):
        if rng.random() < (0.7 if re.search(r"\d", word) else 0.15):
            words[index] = re.sub(r"^(.*?)([.,?]?)$", rf"{mark}\1{mark}\2", word)
    text = " ".join(words).replace("₹", sign).replace("'", rng.choice("'’"))
    text = text.replace("-", rng.choice("-\u2010\u2011\u2012\u2013\u2212"))
    return re.sub(" ", lambda _: rng.choice([" ", " ", " ", "\xa0", "\u202f", "  "]), text)


@pytest.mark.parametrize("seed", range(3))
def test_typography_changes_no_reply_and_no_score(seed):
    rng, failed = Random(seed), 0
    for task in wordings.tasks()[100 * seed : 100 * (seed + 1)]:
        wrong = [replace(s, text=s.text.replace("₹", "₹9")) for s in task.reference]
        for steps in (task.reference, wrong):
            dressed = [replace(s, text=s.text and typeset(s.text, rng)) for s in steps]
            seen = []
            for trajectory in (play_steps(task, steps), play_steps(task, dressed)):
                result = score(task, trajectory)
                replies = [m.content for m in trajectory.messages if m.role == "user"]
                seen.append((replies, [result.value(name) for name in REWARDS]))
            assert seen[0] == seen[1], to_json([step.text for step in dressed])
            failed += min(seen[0][1]) < 1
    assert 20 < failed < 100
