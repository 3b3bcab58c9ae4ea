import json

import pytest
from support.assistants import Follower
from support.server import serve

from fimi_banking.corpus.splits import load_split
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.records import Run

EVAL = ["eval", "--model", "test-model", "--families", "core", "--limit", "12", "--backoff", "0"]
REJECTS = json.dumps({"verdicts": [{"number": n, "upheld": False} for n in range(1, 9)]})


@pytest.fixture(scope="module")
def tasks():
    return load_split("heldout", families="core", limit=12)


@pytest.fixture(scope="module")
def runs(tasks, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for name, slips in ("weak", 3), ("strong", 0):
        evaluate(tasks, Follower(tasks, slips).model(), root / name, trials=2)
    evaluate(tasks[:5], Follower(tasks).model(), root / "short", trials=2)
    return root


def one_line(outcome, status=2):
    assert (outcome.status, outcome.out) == (status, "")
    [line] = outcome.err.splitlines()
    return line


def test_eval_and_report_agree_and_a_second_model_cannot_resume(fimi, tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serve(Follower(tasks).handle) as server:
        played = fimi(*EVAL, "--base-url", server.url, "--trials", "2", "--json")
        data = json.loads(played.out)
        assert (played.status, data.pop("run")) == (0, "out/runs/test-model-heldout")
        assert (data.pop("played"), data.pop("reused")) == (24, 0)
        words = ["--trials", "2", "--temperature", "0", "--out", "out/runs/test-model-heldout"]
        other = fimi(*EVAL, "--base-url", server.url, *words)
    assert "model.temperature (0.7 against 0.0)" in one_line(other)
    assert data == json.loads(fimi("report", "out/runs/test-model-heldout", "--json").out)
    assert (data["planned"], data["incomplete"], data["mean_reward"]) == (24, 0, 1)
    assert data["pass_hat"] == data["pass_at"] == {"1": 1, "2": 1}


def test_an_incomplete_run_exits_1_with_its_figures(fimi, tasks, tmp_path):
    follower = Follower(tasks)

    def handler(body):
        failing = follower.tasks.get(body["messages"][0]["content"]) is tasks[0]
        return 503 if failing else follower.handle(body)

    with serve(handler) as server:
        outcome = fimi(*EVAL, "--base-url", server.url, "--out", tmp_path, "--json")
    assert (outcome.status, json.loads(outcome.out)["incomplete"]) == (1, 1)
    assert "503" in outcome.err.splitlines()[-1] and "resume" in outcome.err


@pytest.mark.parametrize(
    ("answer", "advice"),
    [(401, "key"), ("<|tool_call>call:get_gold_rate{purity_karat:22}<tool_call|>", "tool parser")],
)
def test_a_failed_probe_leaves_no_run_behind(fimi, tmp_path, answer, advice):
    with serve(lambda body: answer) as server:
        assert advice in one_line(fimi(*EVAL, "--base-url", server.url, "--out", tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_each_role_has_its_own_endpoint_key_and_decoding(fimi, tasks, tmp_path, monkeypatch):
    monkeypatch.setenv("POLICY_KEY", "sk-policy-0123456789abcdef")
    monkeypatch.setenv("JUDGE_KEY", "sk-judge-0123456789abcdef")
    with (
        serve(Follower(tasks).handle) as policy,
        serve(lambda body: "Hello, I need some help.") as customer,
        serve(lambda body: REJECTS) as judge,
    ):
        words = f"""--base-url {policy.url} --api-key-env POLICY_KEY --turn-budget 2
            --customer-model c --customer-base-url {customer.url} --customer-temperature 1.1
            --judge-model j --judge-base-url {judge.url} --judge-api-key-env JUDGE_KEY"""
        outcome = fimi(*EVAL, *words.split(), "--out", tmp_path)
    assert outcome.status == 0
    sent = [
        {
            (body["model"], body["temperature"], headers.get("Authorization"))
            for body, headers in zip(server.requests, server.headers, strict=True)
        }
        for server in (policy, customer, judge)
    ]
    assert sent == [
        {("test-model", 0.7, "Bearer sk-policy-0123456789abcdef")},
        {("c", 1.1, None)},
        {("j", 0, "Bearer sk-judge-0123456789abcdef")},
    ]
    written = outcome.out + outcome.err + "".join(p.read_text() for p in tmp_path.iterdir())
    assert "0123456789abcdef" not in written and "127.0.0.1" not in written


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--trials 0", "--trials"),
        ("--temperature nan", "--temperature"),
        ("--split heldot", "heldout"),
        ("--extra-body [1]", "JSON object"),
        ("--customer llm", "--customer-model"),
        ("--judge rules --judge-model j", "takes no model"),
        ("--bank no-such-bank", "no-such-bank"),
    ],
)
def test_bad_options_get_one_line(fimi, tasks, tmp_path, words, cause):
    with serve(Follower(tasks).handle) as server:
        outcome = fimi(*EVAL, "--base-url", server.url, "--out", tmp_path / "run", *words.split())
    assert cause in one_line(outcome) and not (tmp_path / "run").exists()


def test_a_run_in_a_bank_of_ones_own_is_not_compared_with_ours(fimi, runs, tmp_path):
    (tmp_path / "policy.md").write_text("Be brief with every customer.")
    (tmp_path / "bank.json").write_text('{"families": {"hold": ["all"]}}')
    with serve(lambda body: "I cannot help with that.") as server:
        words = ["--base-url", server.url, "--bank", tmp_path, "--no-probe"]
        assert fimi(*EVAL, *words, "--trials", "2", "--out", tmp_path / "run").status == 0
    assert all("Be brief" in body["messages"][0]["content"] for body in server.requests)
    assert fimi("report", tmp_path / "run").status == 0
    assert fimi("report", tmp_path / "run", "--bank", tmp_path).status == 0
    mixed = fimi("compare", runs / "weak", tmp_path / "run", "--bank", tmp_path)
    assert "bank.fingerprint" in one_line(mixed)


def test_report_explains_what_it_cannot_open(fimi, runs, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "no such run" in one_line(fimi("report", tmp_path / "absent"))
    assert "not a run" in one_line(fimi("report", tmp_path))
    assert "notes.txt" in one_line(fimi("report", notes))
    assert "did you mean 'family'" in one_line(fimi("report", runs / "weak", "--by", "famly"))
    assert "not an HTML file" in one_line(fimi("report", runs / "weak", "--html", notes))
    assert notes.read_text() == "mine"


def test_a_packed_run_reports_the_same(fimi, runs, tasks, tmp_path):
    first = fimi("report", runs / "weak", "--by", "Family", "--pack", tmp_path / "weak")
    assert tasks[0].family in first.out
    assert fimi("report", tmp_path / "weak", "--by", "family").out == first.out


def test_compare_is_later_minus_earlier_and_refuses_other_tasks(fimi, runs):
    [pair] = json.loads(fimi("compare", runs / "weak", runs / "strong", "--json").out)["pairs"]
    assert 0.5 < pair["ci"][0] <= pair["difference"] <= pair["ci"][1]
    assert pair["mcnemar_p"] == pair["holm_p"] < 0.01
    assert (
        "weak → strong"
        in fimi("compare", runs / "weak", runs / "strong", "--reward", "guarded").out
    )
    assert "in one run only" in one_line(fimi("compare", runs / "weak", runs / "short"))


def test_rescore_judges_again_and_compare_then_refuses(fimi, runs, tmp_path):
    same = json.loads(fimi("rescore", runs / "strong", "--json").out)
    assert (same["pass_rate"], same["run"]) == (1, str(runs / "strong"))
    with serve(lambda body: REJECTS) as judge:
        words = ["--judge-model", "j", "--judge-base-url", judge.url, "--json"]
        outcome = fimi("rescore", runs / "strong", "--out", tmp_path, *words)
    assert outcome.status == 0 and json.loads(outcome.out)["failed_checks"]["judge"] > 0
    assert Run.load(tmp_path).manifest.judged
    assert "judge.name" in one_line(fimi("compare", runs / "strong", tmp_path))
