import json
import re

import pytest

from fimi_banking.bank.knowledge import default_knowledge
from fimi_banking.bank.rules import all_rules, read_rules, rule
from fimi_banking.files.inputs import InputError


def test_each_rule_is_explained_by_a_passage_with_the_same_source_and_figure():
    for item in all_rules().values():
        texts = [
            passage.text.replace(",", "")
            for passage in default_knowledge().passages
            if (passage.topic, passage.source_url) == (item.document, item.source)
        ]
        assert texts, item.id
        if item.provenance != "derived" and isinstance(item.value, int | float):
            figures = re.findall(r"\d+(?:\.\d+)?", " ".join(texts))
            assert item.value in map(float, figures), item.id


def test_only_the_banks_own_choices_lack_an_outside_source():
    for item in all_rules().values():
        assert item.source.startswith("kb/") == (item.provenance == "modeled"), item.id


@pytest.mark.parametrize(
    ("rule_id", "expected"),
    [
        ("apy.min_age", [False, True, True]),
        ("apy.max_age", [True, True, False]),
        ("ssy.girl_age", [True, False, False]),
    ],
)
def test_thresholds_below_at_and_above(rule_id, expected):
    assert [rule(rule_id).admits(case) for case in rule(rule_id).cases().values()] == expected


def test_a_premium_is_no_threshold():
    with pytest.raises(TypeError, match="not a threshold"):
        rule("pmsby.premium").admits(20)


def test_bad_rule_files_are_refused(tmp_path):
    good = rule("pmsby.premium").model_dump(mode="json")
    for content, message in [
        ([], "expected an object"),
        ({"version": 2, "rules": []}, "version 2 is not supported"),
        ({"version": 1, "rules": [good, good]}, "appears twice"),
        ({"version": 1, "rules": [{**good, "provenance": "rumour"}]}, "rule 1: provenance"),
    ]:
        (tmp_path / "rules.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=message):
            read_rules(tmp_path / "rules.json")
