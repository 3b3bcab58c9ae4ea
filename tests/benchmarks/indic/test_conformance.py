"""Agreement with upstream's own grader and mocks, on upstream's cases."""

import json

import pytest
from support.indic import play

from fimi_banking.benchmarks.indic.case import read_messages
from fimi_banking.benchmarks.indic.lint import lint_bank
from fimi_banking.benchmarks.indic.mocks import Mocks
from fimi_banking.benchmarks.indic.sources import open_cases
from fimi_banking.benchmarks.indic.verdict import decide
from fimi_banking.files.inputs import read_jsonl

HARNESS_ERRORS = {
    "MALFORMED_ARGUMENTS",
    "NOT_FOUND",
    "SCHEMA_VALIDATION_ERROR",
    "UNEXPECTED_TOOL_CALL",
}


@pytest.fixture(scope="module")
def folder(reference_data):
    return reference_data / "indicbankbench"


@pytest.fixture(scope="module")
def bank(folder):
    return open_cases(folder, folder / "tools")


@pytest.fixture(scope="module")
def cases(bank):
    return {case.id: case for case in bank.cases}


def rows(path):
    return [row for _, row in read_jsonl(path)]


def unworded(result):
    if result.get("error_code") in HARNESS_ERRORS:
        return {**result, "error_message": None}
    return result


def test_real_cases_load_and_lint_without_errors(bank):
    assert (len(bank.cases), bank.broken) == (24, [])
    assert [finding for finding in lint_bank(bank) if finding.level == "error"] == []


def test_mocks_agree_with_every_upstream_result(folder, cases):
    expected = rows(folder / "mock_results.jsonl")
    assert len(expected) == 399
    for row in expected:
        result = Mocks(cases[row["case_id"]]).call(row["tool"], row["arguments"])
        assert json.dumps(unworded(result), sort_keys=True) == json.dumps(
            unworded(row["result"]), sort_keys=True
        ), row


def test_mocks_reproduce_the_results_inside_upstream_transcripts(folder, cases):
    for row in rows(folder / "verdicts.jsonl"):
        mocks, messages = Mocks(cases[row["case_id"]]), read_messages(row["messages"], "row")
        results = [unworded(mocks.run(call)) for m in messages for call in m.tool_calls]
        stored = [unworded(json.loads(m.content)) for m in messages if m.role == "tool"]
        assert results == stored, (row["case_id"], row["mutation"])


def test_grade_agrees_with_every_upstream_verdict(folder, fimi):
    path = folder / "verdicts.jsonl"
    status, out, _ = fimi("indic", "grade", "--cases", folder, "--tools", folder / "tools", path)
    keys = ("case_id", "first_failure", "needs_resolver")
    expected = [{key: row[key] for key in keys} for row in rows(path)]
    assert (status, len(expected)) == (0, 792)
    assert [json.loads(line) for line in out.splitlines()] == expected


def test_the_turn_loop_replays_upstream_transcripts(folder, cases):
    for row in rows(folder / "verdicts.jsonl"):
        if not row["mutation"].startswith("edited_user"):
            case, messages = cases[row["case_id"]], read_messages(row["messages"], "row")
            played = play(case, *(m for m in messages if m.role == "assistant"))
            assert [m.role for m in played.messages] == [m.role for m in case.history + messages]
            assert decide(case, played).fail_reason == row["first_failure"], row["mutation"]
