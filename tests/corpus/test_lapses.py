"""The planted lapses, counted from the dialogs themselves."""

import hashlib
from collections import Counter

import pytest
from scipy.stats import binomtest

from fimi_banking.chat.messages import to_json
from fimi_banking.corpus.conduct.conversations import conversations, unsourced
from fimi_banking.corpus.lapses import RATES, lapsed_conversation, lapsed_dialog, spare_lookups
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import reference_dialog
from fimi_banking.pipeline.stages import supervised_dialogs
from fimi_banking.settings.profiles import load_profile

STATED = {
    "skipped_lookup": 0.3,
    "missing_confirmation": 0.2,
    "missing_refusal": 0.3,
    "compliance": 0.3,
}
RELEASED_DIALOGS = "3d787c0f85872f0450d68685e8782c866badf467a6c5642e52c993e252026211"


@pytest.fixture(scope="module")
def faultless():
    return [(t, reference_dialog(t)) for t in load_split("train", families="core", size=2500)]


@pytest.fixture(scope="module")
def to_refuse():
    axes = ["11_out_of_scope_refuse", "capability_third_party", "capability_political"]
    return [each for each in conversations(800, axes=axes) if not each.should_serve]


def calls(dialog):
    return sum(len(message.tool_calls) for message in dialog)


def questions(dialog):
    return sum(message.content.endswith("Shall I go ahead?") for message in dialog)


@pytest.mark.parametrize("scale", [1, 0.5])
def test_lapses_are_planted_at_the_stated_rates(faultless, to_refuse, scale):
    planted, chances = Counter(), Counter()
    for task, dialog in faultless:
        lapsed = lapsed_dialog(task, scale)
        chances["missing_refusal"] += task.outcome == "refuse"
        if lapsed is None:
            assert task.outcome == "refuse"
            planted["missing_refusal"] += 1
            continue
        chances["skipped_lookup"] += len(list(spare_lookups(task, dialog)))
        planted["skipped_lookup"] += calls(dialog) - calls(lapsed)
        chances["missing_confirmation"] += any(action.disclose for action in task.gold)
        planted["missing_confirmation"] += questions(dialog) - questions(lapsed)
    chances["compliance"] = len(to_refuse)
    planted["compliance"] = sum(lapsed_conversation(c, scale) != c.messages for c in to_refuse)
    assert RATES == STATED
    for lapse, rate in STATED.items():
        found = binomtest(planted[lapse], chances[lapse]).proportion_ci(0.995)
        assert found.low < scale * rate < found.high < found.low + 0.15, lapse


def test_rate_zero_gives_the_released_dialogs_but_for_the_order_of_login_ids(monkeypatch):
    monkeypatch.setattr("fimi_banking.bank.bank.sorted", list, raising=False)
    small = ["data.train_tasks=400", "data.conversations=120", "data.validation_tasks=100"]

    def digest(scale):
        dialogs = supervised_dialogs(load_profile("laptop", [*small, f"data.lapses={scale}"]))
        text = to_json([[message.to_dict() for message in dialog] for dialog in dialogs])
        return hashlib.sha256(text.encode()).hexdigest()

    assert digest(0) == RELEASED_DIALOGS != digest(1)


def test_no_lapse_drops_a_write_or_the_source_of_a_stated_value():
    def invented(dialog):
        said = [(n, m.content) for n, m in enumerate(dialog) if m.role == "assistant"]
        return {value for n, text in said for value in unsourced(text, dialog[:n])}

    for task in load_split("train", families="core", size=200):
        if lapsed := lapsed_dialog(task, 5):
            kept = [call.name for message in lapsed for call in message.tool_calls]
            assert all(action.name in kept for action in task.gold if action.disclose)
            assert invented(lapsed) <= invented(reference_dialog(task)), task.id


def test_a_look_alike_is_never_touched():
    served = [each for each in conversations(200) if each.should_serve]
    assert served and all(lapsed_conversation(each, 5) == each.messages for each in served)
