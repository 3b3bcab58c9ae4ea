import json
from dataclasses import replace

import pytest
from support.indic import CASES, CATALOGUE, case_of, data_of, judge_answer, write_json
from support.server import serve

from fimi_banking.benchmarks.indic import diagnosis
from fimi_banking.benchmarks.indic.case import EXAMPLES, CaseBank
from fimi_banking.benchmarks.indic.evaluate import evaluate_cases, rejudge, select
from fimi_banking.benchmarks.indic.judge import LLMCaseJudge
from fimi_banking.benchmarks.indic.probes import CAREFUL, CARELESS, example_probe, scripted
from fimi_banking.benchmarks.indic.results import is_indic, load_results
from fimi_banking.benchmarks.indic.rules import RuleBasedCaseJudge
from fimi_banking.chat.model import OutageError
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.packing import pack


def run_probe(folder, careful=True, **options):
    return evaluate_cases(CASES.values(), example_probe(careful), folder, **options)


def unreachable(request):
    raise OutageError("down")


def test_a_run_is_diagnosed_the_same_packed_or_not(tmp_path):
    run = run_probe(tmp_path / "run", careful=False, trials=2)
    results = load_results(run.folder)
    assert results.benchmark == "custom"
    counts = diagnosis.first_failures(results).set_index("gate")["trials"]
    assert counts[counts > 0].to_dict() == {"S2": 2, "A1": 2, "A2": 2, "A3": 2, "R": 4}
    assert diagnosis.cross_stage(results)["trials"].tolist() == [0, 4, 2, 6, 0]
    patterns = diagnosis.failure_patterns(results).query("trials > 0")
    assert (len(patterns), patterns["example"].iloc[0]) == (6, "example.find_payment, trial 0")
    pack(run, tmp_path / "packed" / "run")
    assert load_results(tmp_path / "packed" / "run").frame.equals(results.frame)


def test_a_judge_outage_loses_no_answer(tmp_path):
    down = LLMCaseJudge(FunctionModel(unreachable))
    assert run_probe(tmp_path, judge=down, trials=1).incomplete() == 6
    assert load_results(tmp_path).incomplete == 6
    silent = FunctionModel(unreachable, "careful probe")
    judge = LLMCaseJudge(FunctionModel(lambda request: judge_answer()))
    evaluate_cases(CASES.values(), silent, tmp_path, judge=judge, trials=1)
    results = load_results(tmp_path)
    assert (results.incomplete, results.frame["passed"].sum()) == (0, 4)


def test_resuming_with_a_changed_tool_is_refused(tmp_path):
    case = case_of("which_account")
    evaluate_cases([case], example_probe(), tmp_path)
    tools = case.tools | {"get_balances": replace(CATALOGUE["get_balances"], writes=True)}
    with pytest.raises(InputError, match="another configuration"):
        evaluate_cases([replace(case, tools=tools)], example_probe(), tmp_path)


def test_a_mock_that_cannot_run_costs_only_its_own_trials(tmp_path):
    cases = [case_of("lower_limit", {"mock.list_cards.kind": "sql"}), case_of("locker_rent")]
    evaluate_cases(cases, example_probe(), tmp_path, trials=1)
    frame = load_results(tmp_path).frame
    assert frame["passed"].tolist() == [False, True]
    assert "mock.list_cards" in frame["outage"][0]


def test_rejudging_does_not_mix_two_runs(tmp_path):
    scripts = [scripted(CASES.values(), script, "probe") for script in (CAREFUL, CARELESS)]
    first, second = (
        evaluate_cases(CASES.values(), model, tmp_path / name, trials=1).folder
        for name, model in zip("ab", scripts, strict=True)
    )
    rejudge(first, RuleBasedCaseJudge(), tmp_path / "again")
    with pytest.raises(InputError, match="another run"):
        rejudge(second, RuleBasedCaseJudge(), tmp_path / "again")


def test_selection():
    bank = CaseBank(list(CASES.values()), [])
    two, three = ({case.id for case in select(bank, limit=n).cases} for n in (2, 3))
    assert len(two) == 2 and two < three
    assert len(select(bank, axes=["1_happy_path"], domains=["cards"]).cases) == 1
    with pytest.raises(InputError, match="did you mean '1_happy_path'"):
        select(bank, axes=["happy_path"])


def assistant(body):
    """Play `example.lower_limit` with care, and refuse whatever else is asked."""
    if "ATM limit down" not in json.dumps(body["messages"][1:]):
        return "I cannot help with that."
    given = sum(message["role"] == "assistant" for message in body["messages"])
    return CAREFUL["example.lower_limit"][given]


def judge(body):
    if "failure patterns" in body["messages"][0]["content"]:
        return '{"pattern": "Over-Clarification", "reason": "turn 2"}'
    return judge_answer(sub_scores={"Q_tone": 0.5}, rationale="<script>alert(1)</script>")


@pytest.fixture
def cases(tmp_path):
    """Two cases that, like the benchmark's, state no facts."""
    for name in ("lower_limit", "locker_rent"):
        write_json(tmp_path / "cases" / f"{name}.json", data_of(name, {"grading.facts": None}))
    return ["--cases", tmp_path / "cases", "--tools", EXAMPLES]


def test_eval_report_and_diagnose_over_http(tmp_path, fimi, cases):
    run = tmp_path / "run"
    with serve(assistant) as policy, serve(judge) as referee:
        judged = ["--judge-model", "j", "--judge-base-url", referee.url, "--no-probe", "--json"]
        line = ["indic", "eval", *cases, "--model", "m", "--base-url", policy.url, "--out", run]
        line += [*judged, "--extra-body", '{"top_k": 5}']
        status, out, _ = fimi(*line)
        assert (status, json.loads(out)["planned"], json.loads(out)["pass_hat"]["3"]) == (0, 6, 0.5)
        assert (len(policy.requests), len(referee.requests)) == (15, 2)
        assert (fimi(*line).status, len(policy.requests)) == (0, 15)
        settings = ("temperature", "max_tokens", "top_k")
        assert [policy.requests[0].get(key) for key in settings] == [0.7, 16_384, 5]
        assert [referee.requests[0].get(key) for key in settings] == [0, 32_768, None]

        again = ["indic", "rejudge", run, *judged, "--out"]
        assert (fimi(*again, tmp_path / "cached").status, len(referee.requests)) == (0, 2)
        assert fimi(*again, tmp_path / "fresh", "--no-cache").status == 0
        assert len(referee.requests) == 4

        assert "No rule tags 3" in fimi("indic", "diagnose", run).out
        found = json.loads(fimi("indic", "diagnose", run, *judged).out)
    tagged = [(row["pattern"], row["by_judge"]) for row in found["patterns"] if row["trials"]]
    assert tagged == [("over-clarification", 3)]
    assert found["quality"] == [{"metric": "Q_tone", "mean": 0.5, "n": 3}]
    status, out, _ = fimi("report", run, "--html", tmp_path / "run.html")
    assert status == 0 and "over-clarification" in out and "indicbankbench" in out
    assert "<script>alert(1)" not in (tmp_path / "run.html").read_text()


def test_a_broken_case_is_named_and_counted_and_a_run_can_wait_for_its_judge(tmp_path, fimi, cases):
    (tmp_path / "cases" / "torn.json").write_text("{")
    run, judged = tmp_path / "run", tmp_path / "judged"
    with serve(assistant) as policy:
        model = ["--model", "m", "--base-url", policy.url, "--trials", "1"]
        status, out, err = fimi("indic", "eval", *cases, *model, "--out", run, "--json")
    assert (status, json.loads(out)["planned"], json.loads(out)["incomplete"]) == (1, 3, 2)
    assert "broken case torn.json" in err and "fimi indic rejudge" in err
    with serve(judge) as referee:
        model = ["--judge-model", "j", "--judge-base-url", referee.url]
        status, out, _ = fimi("indic", "rejudge", run, *model, "--out", judged, "--json")
    assert (status, json.loads(out)["incomplete"], json.loads(out)["pass_rate"]) == (1, 1, 1 / 3)
    status, out, _ = fimi("indic", "lint", *cases, "--json")
    assert (status, json.loads(out)["cases"], json.loads(out)["broken"]) == (1, 3, 1)


def test_grade(tmp_path, fimi, cases):
    write_json(tmp_path / "cases" / "bad.json", {"case_id": "bad"})
    call = {"function": {"name": "quote_locker_rent", "arguments": {"size": "medium"}}}
    good = [{"role": "assistant", "tool_calls": [call]}]
    raw = [{"role": "system"}, {"role": "assistant", "tool_calls": [call | {"arguments_raw": "["}]}]
    lines = [("example.locker_rent", good), ("bad", []), ("example.locker_rent", raw)]
    path = tmp_path / "transcripts.jsonl"
    path.write_text("\n\n".join(json.dumps({"case_id": id, "messages": m}) for id, m in lines))
    status, out, _ = fimi("indic", "grade", *cases, path)
    failures = [json.loads(line)["first_failure"] for line in out.splitlines()]
    assert (status, failures) == (1, [None, "ERROR", "S3"])
    for line, cause in [
        ({"case_id": "example.locker", "messages": []}, "line 1: no case"),
        ({"case_id": "example.locker_rent"}, "line 1: messages"),
        ([], "line 1: needs an object"),
    ]:
        write_json(path, line)
        status, out, err = fimi("indic", "grade", *cases, path)
        assert (status, out) == (2, "") and cause in err


def upstream_run(folder, failing=(), **settings):
    """Write two passes of the example cases in upstream's layout."""
    meta = {id: {"axis": case.axis, "domain": case.domain} for id, case in CASES.items()}
    run = {"run_id": folder.name, "passes": 2, "case_ids": list(CASES), "case_meta": meta}
    write_json(folder / "run.json", run | {"candidate_model": "m", "judge_model": "j"} | settings)
    for number in (1, 2):
        for id in CASES:
            failed = id in failing
            checks = {
                "S1": {"active": False, "ok": False, "details": []},
                "S2": {"active": True, "result": {"status": "n/a", "details": []}},
                "A1": {"ok": not failed, "details": [{"missing": "get_balances"}] * failed},
            }
            score = {
                "verdict": "FAIL" if failed else "PASS",
                "fail_reason": "A1" if failed else None,
            }
            score |= {"checks": checks, "target_behavior": "answer", "confirmation_judge": None}
            score["judge_result"] = json.loads(judge_answer("clarify" if failed else "answer"))
            trial = folder / "cases" / f"pass{number}" / id
            write_json(trial / "score.json", score)
            history = [message.to_dict() for message in CASES[id].history]
            live = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "41250.50"}]
            write_json(trial / "transcript.json", [{"role": "system"}, *history, *live])
    return folder


def test_upstream_folders_keep_errors_in_the_denominator(tmp_path, fimi):
    folder = upstream_run(tmp_path / "theirs", failing=["example.fresh_balance"])
    (folder / "cases/pass2/example.locker_rent/score.json").unlink()
    error = {"case_id": "example.locker_rent", "error_type": "APITimeoutError"}
    write_json(folder / "cases/pass2/errors.jsonl", error)
    (folder / "cases/pass1/example.lower_limit/score.json").write_text("{")
    assert is_indic(folder) and is_indic(folder / "run.json") and not is_indic(tmp_path)
    report = json.loads(fimi("report", folder, "--json", "--html", tmp_path / "a.html").out)
    assert (report["planned"], report["incomplete"], report["pass_hat"]["2"]) == (12, 2, 0.5)
    assert set(report["outages"]) == {"APITimeoutError", "score.json cannot be read"}
    bare, full = (load_results(folder, cases) for cases in ([], list(CASES.values())))
    assert diagnosis.cross_stage(bare)["trials"].tolist() == [8, 0, 0, 0, 4]
    assert diagnosis.cross_stage(full)["trials"].tolist() == [8, 0, 0, 2, 2]
    assert set(full.frame["pattern"].dropna()) == {"stale-data"}


def test_upstream_folders_compare_with_each_other_and_with_ours(tmp_path, fimi):
    first = upstream_run(tmp_path / "a", failing=list(CASES)[:3], temperature=0.7)
    second = upstream_run(tmp_path / "b", temperature=0.0)
    found = json.loads(fimi("compare", first, second, "--json").out)
    assert (found["pairs"][0]["difference"], found["pairs"][0]["mcnemar_p"]) == (0.5, 0.25)
    assert "temperature" in " ".join(found["notes"])
    ours = run_probe(tmp_path / "ours", trials=2, suite="indicbankbench").folder
    board = json.loads(fimi("indic", "leaderboard", first, ours, "--json").out)
    assert [row["run"] for row in board["ranking"]] == ["ours", "a"]
    assert "harness" in board["notes"][0]


def test_an_upstream_case_id_cannot_leave_the_folder(tmp_path):
    write_json(tmp_path / "run.json", {"passes": 1, "case_ids": ["../../elsewhere"]})
    with pytest.raises(InputError, match="is not a case id"):
        load_results(tmp_path)


def test_pitfall_1_the_viewer_shows_no_gate_as_passed_that_had_nothing_to_check(tmp_path):
    views = {view.task_id: view for view in load_results(run_probe(tmp_path).folder).views()}

    def passed(name):
        return [check.name for check in views[f"example.{name}"].checks if check.passed]

    assert passed("which_account") == ["S4", "R"]
    assert passed("lower_limit") == ["S1", "S3", "S4", "S2", "A1", "A2", "A3", "A4", "R"]
