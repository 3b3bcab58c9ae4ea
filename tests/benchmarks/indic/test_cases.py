import codecs
import functools
import http.server
import json
import shutil
import threading

import pytest
from huggingface_hub import constants
from support.indic import CASES, CATALOGUE, case_of, data_of, write_json

from fimi_banking.benchmarks.indic import sources
from fimi_banking.benchmarks.indic.case import EXAMPLES, Case, load_cases, save_cases
from fimi_banking.benchmarks.indic.lint import lint
from fimi_banking.benchmarks.indic.tools import TOOL_FILES, ToolDefinition, load_catalogue
from fimi_banking.files.inputs import InputError


@pytest.mark.parametrize(
    "changes",
    [
        {"gold.arg_gate._comment": "a note", "gold.arg_gate.other": "not an object"},
        {"gold.arg_gate.list_cards": {"required": None, "optional_ok": {"card_ids": "any"}}},
        {"gold.arg_gate.list_cards": {"required": [], "optional_ok": ["card_ids"], "x": 1}},
        {"gold.tool_calls": [], "gold.dependencies": None},
        {"gold.tool_calls": [{"tool": "list_cards"}, {"tool": "list_cards", "arguments": None}]},
        {"mock": {"_comment": "no mocks"}},
        {"gold.dependencies": ["_comment: none"], "setup.prior_messages": [{"_note": "none"}]},
        {"setup.prior_messages": [{"role": "user", "content": "Hello"}]},
        {"setup.prior_messages": None, "setup.persona": {"age": 40}, "tool": None},
        {"tools_exposed": [], "reference_trajectory": [1], "added_later": True},
    ],
)
def test_irregular_cases_load(changes):
    assert case_of("lower_limit", changes).id == "example.lower_limit"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"case_id": "../up"}, "case_id"),
        ({"case_id": ".."}, "case_id"),
        ({"case_id": "Upper.001"}, "case_id"),
        ({"tools_exposed": ["list_card"]}, "did you mean 'list_cards'"),
        ({"tools_exposed": [{"inputs": []}]}, "needs a name"),
        ({"setup.current_date": "2026-02-30"}, "setup.current_date"),
        ({"setup.prior_messages": [{"role": "bank"}]}, r"prior_messages\[0\]"),
        ({"user_turns": []}, "user_turns"),
        ({"grading.facts": {"say": ["1"]}}, "grading.facts.0.say"),
    ],
)
def test_an_unusable_case_names_its_field(changes, cause):
    with pytest.raises(InputError, match=cause):
        case_of("lower_limit", changes)


def test_broken_files_are_named_and_the_rest_load(tmp_path):
    folder = tmp_path / "case_bank"
    write_json(folder / "a" / "good.json", data_of("lower_limit"))
    write_json(folder / "b" / "twin.json", data_of("lower_limit"))
    write_json(folder / "b" / "unknown.json", data_of("find_payment", {"tools_exposed": ["x"]}))
    write_json(folder / "_retired" / "old.json", data_of("locker_rent"))
    write_json(tmp_path / "outside.json", {})
    (folder / "deep.json").write_text("[" * 500 + "]" * 500)
    bank = load_cases(tmp_path, CATALOGUE)
    assert [case.id for case in bank.cases] == ["example.lower_limit"]
    assert [(entry.id, entry.axis) for entry in bank.broken] == [
        ("b/twin.json", "1_happy_path"),
        ("example.find_payment", "7_wrong_info"),
        ("deep.json", "unknown"),
    ]


def test_layout_and_notes_do_not_change_a_fingerprint_but_content_does(tmp_path):
    text = json.dumps(data_of("lower_limit", {"_note": "x"}), indent=4, sort_keys=True)
    (tmp_path / "A.JSON").write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    original = case_of("lower_limit").fingerprint()
    assert load_cases(tmp_path, CATALOGUE).cases[0].fingerprint() == original
    assert case_of("lower_limit", {"setup.current_time": "09:00"}).fingerprint() != original


def test_saved_cases_come_back_with_their_tools(tmp_path):
    save_cases(CASES.values(), tmp_path)
    assert sources.open_cases(tmp_path).cases == list(CASES.values())
    assert len(sources.open_cases(tmp_path / "case_bank" / "cards").cases) == 1


def test_an_inline_tool_hides_its_defaults_and_leaves_unknown_types_unchecked():
    nominee = {"born": {"type": "date", "required": True}, "share": {"type": "integer"}}
    inputs = [
        {"name": "on", "type": "date", "default": "today", "description": "When."},
        {"name": "amount", "type": "money", "required": True},
        {"name": "nominee", "type": "object", "properties": nominee},
    ]
    tool = ToolDefinition.from_inline(
        {"name": "t", "requires_confirmation": True, "inputs": inputs}
    )
    shown = tool.schema["function"]["parameters"]
    assert shown["properties"]["on"] == {"type": "string", "format": "date", "description": "When."}
    assert (shown["properties"]["amount"], shown["required"]) == ({"type": "string"}, ["amount"])
    assert tool.writes
    assert tool.violations({"on": "today", "amount": 5}) == []
    assert tool.violations({"amount": 5, "nominee": {}}) == ["nominee.born is required"]


def test_schemas_as_pydantic_writes_them_are_checked():
    parameters = {
        "$defs": {"Limit": {"type": "object", "properties": {"daily": {"type": "integer"}}}},
        "properties": {"atm": {"anyOf": [{"$ref": "#/$defs/Limit"}, {"type": "null"}]}},
    }
    tool = ToolDefinition.from_schema({"function": {"name": "t", "parameters": parameters}}, False)
    assert tool.violations({"atm": {"daily": "5"}}) == ["atm.daily must be of type integer"]


@pytest.mark.parametrize(
    ("changes", "level", "text"),
    [
        ({"mock.list_cards.kind": "sql"}, "error", "kind must be"),
        ({"tools_exposed": ["set_card_limits"]}, "error", "list_cards is not exposed"),
        ({"gold.dependencies": [["list_cards", "list_cards"]]}, "error", "cycle"),
        ({"grading.invariants_active": ["S2", "S5"]}, "error", "S5"),
        ({"grading.facts": {"turn": 3}}, "error", "no user turn 3"),
        ({"grading.facts": {"asks_for": ["acount"]}}, "error", "did you mean 'account'"),
        ({"mock": {}}, "warning", "has no mock"),
        ({"grading.invariants_active": []}, "warning", "without S2"),
        ({"gold.dependencies": [["get_balances", "list_cards"]]}, "warning", "A2 forbids"),
        ({"target_behavior": "decline"}, "warning", "judge expects answer"),
    ],
)
def test_lint(changes, level, text):
    findings = lint(case_of("lower_limit", changes))
    assert any(finding.level == level and text in finding.text for finding in findings)


def test_the_examples_are_clean():
    assert [lint(case) for case in CASES.values()] == [[]] * 6


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """An empty folder served on loopback in place of upstream's repository."""
    served = tmp_path / "served"
    served.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("FIMI_INDIC_TOOLS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield served
        server.shutdown()


def test_tools_are_downloaded_once_and_only_when_needed(mirror, tmp_path):
    write_json(tmp_path / "inline" / "a.json", data_of("locker_rent"))
    assert len(sources.open_cases(tmp_path / "inline").cases) == 1
    write_json(tmp_path / "named" / "a.json", data_of("lower_limit"))
    for name in TOOL_FILES:
        shutil.copy(EXAMPLES / name, mirror)
    assert len(sources.open_cases(tmp_path / "named").cases) == 1
    for name in TOOL_FILES:
        (mirror / name).unlink()
    assert load_catalogue(sources.fetch_tools()) == CATALOGUE


@pytest.mark.parametrize("page", [None, "<html>Sign in</html>", "{}"])
def test_a_failed_download_says_what_to_fetch_and_caches_nothing(mirror, tmp_path, page):
    for name in TOOL_FILES if page else ():
        (mirror / name).write_text(page)
    with pytest.raises(InputError, match=r"fetch tools.json and harness_tool_spec.json.*--tools"):
        sources.fetch_tools()
    assert not (tmp_path / "cache").exists()


def test_hub_cases_come_from_the_pinned_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshots = tmp_path / "datasets--NPCI--IndicBankBench" / "snapshots"
    write_json(snapshots / ("0" * 40) / "case_bank" / "a.json", data_of("lower_limit"))
    with pytest.raises(InputError, match=f"hf download .* {sources.DATASET_REVISION}"):
        sources.open_cases(sources.DATASET, EXAMPLES)
    pinned = data_of("find_payment")
    write_json(snapshots / sources.DATASET_REVISION / "case_bank" / "a.json", pinned)
    assert sources.open_cases(sources.DATASET, EXAMPLES).cases == [
        Case.from_dict(pinned, CATALOGUE)
    ]
