"""`fimi report` and `fimi compare` on τ²-bench results files."""

import gzip
import json
from functools import partial

import pytest

from fimi_banking.benchmarks.tau2 import results as tau2
from fimi_banking.files import inputs

UNEVEN = "airline_grok-4-fast_41tasks_uneven"
# Tasks run, episodes, mean reward and pass^k, as listed beside the files.
LISTED = {
    "airline_grok-3_4tasks_4trials": (4, 16, 0.4375, [0.4375, 0.25, 0.25, 0.25]),
    "airline_grok-4_4tasks_4trials": (4, 16, 0.4375, [0.4375, 0.208333, 0.0625, 0]),
    UNEVEN: (41, 66, 0.560606, [0.512195]),
    "telecom_gpt-4.1_solo_5tasks_4trials": (5, 20, 0.8, [0.8] * 4),
}
KEY = "sk-0123456789abcdef"


@pytest.fixture
def real(reference_data):
    return lambda name: reference_data / "tau2-results" / f"{name}.json.gz"


@pytest.fixture
def report(fimi):
    def run(path, *words):
        outcome = fimi("report", path, "--json", *words)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    return run


@pytest.mark.parametrize("name", LISTED)
def test_a_real_file_gives_its_listed_figures(report, real, name):
    tasks, episodes, mean, pass_hat = LISTED[name]
    data = report(real(name))
    own = data["figures"]["tau2"]
    assert (own["tasks"], own["episodes"]) == (tasks, episodes)
    for figures in [own] if name == UNEVEN else [own, data]:
        assert figures["mean_reward"] == pytest.approx(mean, abs=1e-6)
        assert list(figures["pass_hat"].values()) == pytest.approx(pass_hat, abs=1e-6)
    assert data["planned"] - data["incomplete"] == episodes


def test_the_real_uneven_run_shows_its_missing_trials(fimi, report, real):
    data = report(real(UNEVEN))
    assert (data["tasks"], data["planned"], data["incomplete"]) == (50, 200, 134)
    assert data["mean_reward"] == data["pass_hat"]["1"] == pytest.approx(37 / 200)
    present = {row["trials present"]: row["tasks"] for row in data["tables"]["Missing trials"]}
    assert present == {0: 9, 1: 17, 2: 23, 3: 1}
    text = fimi("report", real(UNEVEN)).out
    assert "134 incomplete" in text and "own convention" in text and "0.5122" in text


def test_real_runs_with_other_customers_are_compared_only_on_request(fimi, real):
    files = [real(name) for name in list(LISTED)[:2]]
    assert "customer" in fimi("compare", *files).err
    allowed = fimi("compare", *files, "--allow-other-customer", "--json")
    [pair] = json.loads(allowed.out)["pairs"]
    assert (pair["difference"], pair["pass_rate"]["difference"]) == (-0.25, 0)


def simulation(task, trial, reward):
    if reward is None:
        return {"task_id": task, "trial": trial, "termination_reason": "infrastructure_error"}
    call = {"id": "c", "name": "get_balance", "arguments": {"id": "A-12"}}
    return {
        "task_id": task,
        "trial": trial,
        "termination_reason": "user_stop",
        "reward_info": {"reward": reward, "reward_breakdown": {"DB": reward}, "db_check": None},
        "messages": [
            {"role": "user", "content": "My balance in ₹, please."},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "id": "c", "content": f"Error: the key {KEY} was refused"},
        ],
    }


def results(trials=3, **rewards):
    agent = {"llm": "probe", "llm_args": {"temperature": 0.0, "api_key": KEY}}
    return {
        "info": {"num_trials": trials, "agent_info": agent},
        "tasks": [{"id": task} for task in rewards],
        "simulations": [
            simulation(task, trial, reward)
            for task, each in rewards.items()
            for trial, reward in enumerate(each)
        ],
    }


def written(path, data):
    text = data if isinstance(data, bytes) else json.dumps(data).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text)
    return path


EVEN = results(a=[1, 1, 1], b=[1, 0.9999995, 0], c=[0.5, 0, 0])
TEXT = json.dumps(EVEN, indent=1)


def test_a_complete_file_gives_the_same_figures_by_both_conventions(report, tmp_path):
    data = report(written(tmp_path / "even.json", EVEN))
    for figures in data, data["figures"]["tau2"]:
        assert figures["mean_reward"] == pytest.approx(5.5 / 9)
        assert figures["pass_hat"] == pytest.approx({"1": 5 / 9, "2": 4 / 9, "3": 1 / 3})
    assert data["pass_at"]["3"] == pytest.approx(2 / 3)
    assert (data["incomplete"], data["tables"], data["failed_checks"]) == (0, {}, {"DB": 4})


def test_pitfall_5_crashed_missing_and_unscored_trials_stay_in_the_denominator(report, tmp_path):
    stored = results(balance=[1, 1, 1], transfer=[None, None, 0], deposit=[])
    stored["simulations"][-1]["reward_info"] = None
    data = report(written(tmp_path / "uneven.json", stored))
    assert (data["planned"], data["incomplete"], data["unresolved_tasks"]) == (9, 6, 2)
    assert data["outages"] == {
        "missing from the file": 3,
        "infrastructure error": 2,
        "not scored": 1,
    }
    assert data["pass_hat"]["3"] == pytest.approx(1 / 3)
    assert data["figures"]["tau2"]["pass_hat"]["3"] == 1


def test_a_file_in_which_everything_crashed_scores_nothing(report, tmp_path):
    data = report(written(tmp_path / "crashed.json", results(1, a=[None])))
    assert (data["incomplete"], data["pass_rate"], data["figures"]["tau2"]["episodes"]) == (1, 0, 0)


def test_a_scored_repeat_replaces_a_crash(report, tmp_path):
    stored = results(1, a=[None])
    stored["simulations"] += [simulation("a", 0, 1), simulation("a", 0, None)]
    assert report(written(tmp_path / "repeat.json", stored))["pass_rate"] == 1


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.replace("user_stop", "USER_STOP").replace('"assistant"', '"Assistant"').encode(),
        TEXT.replace('"reward_info"', '"Reward_Info"').replace('"simul', '"Simul').encode(),
    ],
    ids=["bom", "crlf", "case of values", "case of keys"],
)
def test_a_file_reads_the_same_however_it_was_saved(report, tmp_path, content):
    plain = report(written(tmp_path / "plain" / "run.json", EVEN))
    assert report(written(tmp_path / "run.json", content)) == plain


def test_the_directory_form_reads_like_the_single_file(report, tmp_path):
    plain = report(written(tmp_path / "run.json", EVEN))
    written(tmp_path / "run" / "results.json", {**EVEN, "simulations": None})
    for number, episode in enumerate(EVEN["simulations"]):
        written(tmp_path / "run" / "simulations" / f"{number}.json", episode)
    assert report(tmp_path / "run") == plain


def test_a_stored_key_reaches_neither_the_report_nor_the_viewer(report, tmp_path):
    data = report(written(tmp_path / "run.json", EVEN), "--html", tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text("utf-8")
    assert "the key [hidden] was refused" in page and KEY not in page + json.dumps(data)


def changed(**fields):
    return {**EVEN, "simulations": [{**EVEN["simulations"][0], **fields}]}


DAMAGED = {
    "empty": (b"", "not JSON"),
    "cut short": (TEXT[:900].encode(), "not JSON (line"),
    "gzip by another name": (gzip.compress(TEXT.encode()), "end its name in .gz"),
    "utf-16": (TEXT.encode("utf-16"), "save the file as UTF-8"),
    "binary": (bytes(range(128, 256)), "not UTF-8"),
    "nan": (changed(reward_info={"reward": float("nan")}), "not JSON"),
    "other json": ([1], "not a τ² results file"),
    "no trials": ({"simulations": []}, "holds no trials"),
    "not a list": ({**EVEN, "simulations": 3}, "simulations: "),
    "info": ({**EVEN, "info": [KEY]}, "info: must be a JSON object"),
    "no task": (changed(task_id=None), "simulations.0.task_id"),
    "word": (changed(reward_info={"reward": "full"}), "simulations.0.reward_info.reward"),
    "no reward": (changed(reward_info={}), "simulations.0.reward_info.reward"),
    "negative trial": (changed(trial=-1), "simulations.0.trial"),
    "role": (changed(messages=[{"role": "judge"}]), "messages.0.role"),
    "twice": (
        {**EVEN, "simulations": EVEN["simulations"] * 2},
        "trial 0 of task a is scored twice",
    ),
    "deep": (b'{"simulations":' + b"[" * 150 + b"]" * 150 + b"}", "limit of 100 levels"),
    "trials": (results(10**9, a=[1]), "info.num_trials"),
    "plan": (results(10_000, **{f"t{n}": [] for n in range(101)}), "limit of 1,000,000 trials"),
}


@pytest.mark.parametrize(("content", "cause"), DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_file_gets_one_line(fimi, tmp_path, content, cause):
    outcome = fimi("report", written(tmp_path / "damaged.json", content))
    [line] = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (2, "")
    assert "damaged" in line.replace(str(tmp_path), "") and cause in line and KEY not in line


def test_the_size_limit_is_on_the_unpacked_file(fimi, tmp_path, monkeypatch):
    monkeypatch.setattr(tau2, "read_json", partial(inputs.read_json, max_bytes=1 << 20))
    file = written(tmp_path / "large.json.gz", gzip.compress(TEXT.encode() + b" " * (2 << 20)))
    outcome = fimi("report", file)
    assert file.stat().st_size < 10_000
    assert outcome.status == 2 and "larger than the limit of 1,048,576 bytes" in outcome.err


def test_compare_pairs_files_and_refuses_other_tasks_or_missing_trials(fimi, tmp_path):
    def compared(**rewards):
        later = written(tmp_path / "b.json", results(**rewards))
        return fimi("compare", written(tmp_path / "a.json", EVEN), later, "--json")

    [pair] = json.loads(compared(a=[1] * 3, b=[1] * 3, c=[0] * 3).out)["pairs"]
    assert pair["difference"] == pytest.approx(1 / 3)
    assert "in one run only" in compared(a=[1] * 3).err
    assert "2 of 9 trials are incomplete" in compared(a=[1] * 3, b=[1] * 3, c=[1]).err
