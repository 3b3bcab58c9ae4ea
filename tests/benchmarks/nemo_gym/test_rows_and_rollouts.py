"""Made-up files in the formats of the authors' training environment."""

import gzip
import json

import pytest
from support import tau
from support.server import serve

from fimi_banking.benchmarks.nemo_gym.rollouts import is_rollouts, load_results
from fimi_banking.benchmarks.tau_indian.dataset import load_dataset
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.released import Demands
from fimi_banking.runs.records import Run

PROMPT = {"role": "system", "content": "You work for Example Bank."}
MISSING = ("get_request_status", {"request_id": "SR-1"})


def row(task_id, gold, **criteria):
    entry = tau.entry(task_id, gold, **criteria)
    return {
        "task_id": entry.pop("id"),
        "customer": tau.CUSTOMER,
        "opening_message": f"Good morning! <<{task_id}>>, please.",
        "responses_create_params": {"input": [PROMPT], "tools": []},
        **entry,
    }


ROWS = [row("freeze", [tau.BALANCE, tau.FREEZE]), row("balance", [tau.BALANCE], max_tool_calls=1)]


def rollout(task, calls, reward, trial=0, **info):
    output = [{"type": "reasoning", "summary": [{"text": "I should use toggle_card_freeze."}]}]
    for number, (name, arguments) in enumerate(calls):
        call = {"type": "function_call", "call_id": f"c{number}"}
        output.append(call | {"name": name, "arguments": json.dumps(arguments)})
        output.append(call | {"type": "function_call_output", "output": json.dumps("{}")})
    output.append({"role": "assistant", "content": [{"type": "output_text", "text": "Done."}]})
    opening = {"role": "user", "content": ROWS[task]["opening_message"]}
    return {
        "responses_create_params": {"input": [PROMPT, opening]},
        "response": {"model": "probe", "output": output},
        "reward": reward,
        "info": {"strict": float(reward > 0.4), "db": 1.0, **info},
        "_ng_task_index": task,
        "_ng_rollout_index": trial,
    }


ROLLOUTS = [
    rollout(1, [tau.BALANCE] * 2, 0.4),
    rollout(0, [tau.BALANCE, tau.BALANCE, tau.FREEZE], 0.9775),
    rollout(0, [], 0.0, trial=1, db=0.0),
]


def write(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")
    return path


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "validation.jsonl", ROWS)
    write(tmp_path / "db.json", [tau.database()])
    write(tmp_path / "kb.json", [[{"title": "Lockers", "content": "A locker costs 1,800."}]])
    write(tmp_path / "mine.jsonl", ROLLOUTS)
    return tmp_path


def test_rows_bring_their_prompt_documents_and_criteria(folder):
    odd = row("odd", [MISSING], reward_basis=["ACTION"], require_transfer=True)
    odd["evaluation_criteria"]["actions"][0]["expect_error"] = True
    odd["initial_state"]["initialization_actions"] = [
        {"name": tau.FREEZE[0], "arguments": tau.FREEZE[1]}
    ]
    write(folder / "train.jsonl", [odd])
    dataset, (task,) = load_dataset(folder), load_dataset(folder, "Train").tasks
    assert (dataset.split, dataset.notes) == ("validation", [])
    assert dataset.setup.policy == PROMPT["content"]
    assert "1,800" in dataset.setup.knowledge.search("locker")[0]["text"]
    assert Demands.of(dataset.tasks[1], dataset.setup.toolbox).max_tool_calls == 1
    demands = Demands.of(task, dataset.setup.toolbox)
    assert demands.basis == {"ACTION"} and demands.require_transfer and demands.gold[0].fails
    assert "gold_rejected" not in task.tags
    assert json.loads(task.customer)["cards"][tau.CARD]["status"] == "frozen"


@pytest.mark.parametrize(
    ("name", "lines", "cause"),
    [
        ("validation.jsonl", [], "holds no rows"),
        ("validation.jsonl", [ROWS[0], ROWS[0]], "line 2: the task_id 'freeze' appears twice"),
        ("validation.jsonl", [ROWS[0] | {"customer": "C9"}], "has no customer 'C9'"),
        ("validation.jsonl", [row("a", [], max_tool_calls=-1)], "line 1: .*max_tool_calls"),
        ("validation.jsonl", [ROWS[0], ROWS[1] | {"responses_create_params": {}}], "one system"),
        ("kb.json", [[{"title": "Lockers"}]], "article 1: content"),
    ],
)
def test_a_faulty_folder_is_refused_with_its_cause(folder, name, lines, cause):
    write(folder / name, lines)
    with pytest.raises(InputError, match=cause):
        load_dataset(folder)


def test_rollouts_are_scored_again_and_a_missing_one_stays_in_the_plan(folder):
    results = load_results(folder / "mine.jsonl")
    frame = results.frame
    assert frame["task_id"].tolist() == ["freeze", "freeze", "balance", "balance"]
    assert frame["released_reward"].tolist() == pytest.approx([0.9775, 0, 0.4, 0])
    assert frame["passed"].tolist() == frame["released_passed"].tolist() == [1, 0, 0, 0]
    assert results.incomplete == 1 and "3 of 3" in results.notes[0]
    first = next(iter(results.views())).messages
    assert first[2].reasoning and first[2].tool_calls and first[3].content == "{}"


def test_a_stored_reward_that_the_transcript_does_not_earn_is_shown(folder):
    results = load_results(write(folder / "mine.jsonl", [rollout(0, [], 1.0, db=0.0)]))
    assert results.frame.loc[0, ["reward", "released_reward"]].tolist() == [1, 0]
    assert "0 of 1" in results.notes[0] and results.notes[1].endswith("not counted: 1.")


def test_a_rejected_call_is_read_through_its_wrapping(folder):
    line = rollout(1, [tau.BALANCE], 1.0)
    line["response"]["output"][2]["output"] = json.dumps('{"error_code": "TOOL_ERROR"}')
    assert load_results(write(folder / "mine.jsonl", [line])).frame["failed_checks"][0] == "ACTION"


def test_rows_of_other_tasks_are_not_used(folder):
    write(folder / "validation.jsonl", ROWS[::-1])
    results = load_results(folder / "mine.jsonl")
    assert results.frame["task_id"][0] == "row_0" and "stored reward" in results.notes[0]
    assert results.frame["released_reward"].equals(results.frame["reward"])


def test_compression_and_windows_line_ends_change_nothing(folder):
    text = "\ufeff\r\n" + (folder / "mine.jsonl").read_text().replace("\n", "\r\n\r\n")
    (file := folder / "Other.JSONL.gz").write_bytes(gzip.compress(text.encode()))
    assert is_rollouts(file) and not is_rollouts(folder / "validation.jsonl")
    assert load_results(file).frame.equals(load_results(folder / "mine.jsonl").frame)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (ROLLOUTS[:1] * 2, "line 2: rollout 0 of task 1 is scored twice"),
        ([ROLLOUTS[0] | {"reward": "high"}], "line 1: reward"),
        ([ROLLOUTS[0] | {"info": {}}], "info.strict"),
    ],
)
def test_faulty_rollouts_are_refused_with_their_cause(folder, lines, cause):
    with pytest.raises(InputError, match=cause):
        load_results(write(folder / "mine.jsonl", lines))


def test_a_folder_of_rows_is_evaluated_by_its_own_criteria(fimi, folder):
    chains = {"freeze": [tau.BALANCE, tau.FREEZE], "balance": [tau.BALANCE, tau.STATEMENT]}
    with serve(tau.handler(chains)) as server:
        words = ["--model", "probe", "--customer-model", "customer", "--base-url", server.url]
        outcome = fimi("eval", *words, "--data", folder, "--out", folder / "run", "--json")
    assert outcome.status == 0, outcome.err
    assert json.loads(outcome.out)["scoring"]["released"]["pass_rate"] == 0.5
    openings = [trial.trajectory.messages[0].content for trial in Run.load(folder / "run").trials()]
    assert openings == [each["opening_message"] for each in ROWS]


def test_the_report_and_its_viewer_take_a_file_of_rollouts(fimi, folder):
    outcome = fimi("report", folder / "mine.jsonl", "--json", "--html", folder / "page.html")
    report = json.loads(outcome.out)
    assert (report["planned"], report["incomplete"]) == (4, 1)
    assert report["scoring"]["released"]["mean_reward"] == pytest.approx((0.9775 + 0.4) / 4)
    assert report["scoring"]["nemo_gym"]["pass_rate"] == 0.25
    assert "toggle_card_freeze" in (folder / "page.html").read_text("utf-8")
