"""`--bank` and `--plugin` on each command, and the runs that they leave."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.banks import POLICY, bank_in
from support.server import serve

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.prompt import system_prompt
from fimi_banking.cli.main import main
from fimi_banking.corpus.plugins import load_bank
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import step_message
from fimi_banking.exhibits.study import Study
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.preference import preference_dialogs
from fimi_banking.pipeline.stages import supervised_dialogs
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.runs.records import Run
from fimi_banking.settings.profiles import load_profile

EXAMPLES = Path(__file__).parents[2] / "examples"
V1 = Path(__file__).parents[1] / "data" / "v1_bank"
NOMINEE = str(EXAMPLES / "nominee.py")


@pytest.fixture(autouse=True)
def bank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return shutil.copytree(EXAMPLES / "konkan_bank", tmp_path / "bank")


def play(fimi, families, plugin=None):
    """Evaluate an assistant that follows each reference dialog, and return the summary."""
    setup = load_bank("bank", plugin)
    drawn = load_split("deep", families=families, limit=6, setup=setup)
    tasks = {system_prompt(Bank.for_customer(task.customer, setup)): task for task in drawn}

    def follow(body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return step_message(tasks[body["messages"][0]["content"]].reference[turn], turn)

    words = f"--split deep --families {families} --limit 6 --bank bank --out runs/mine --json"
    with serve(follow) as server:
        model = ["--model", "test-model", "--base-url", server.url, "--no-probe"]
        played = fimi("eval", *model, *words.split(), *(["--plugin", plugin] if plugin else []))
    assert played.status == 0, played.err
    return json.loads(played.out)


def test_a_run_is_scored_after_its_banks_folder_is_gone(fimi, bank):
    played = play(fimi, "open_fd,close_deposit,gold_loan_application")
    assert played["mean_reward"] == 1 and "excluded by bank.json" in played["notes"][0]
    shutil.rmtree(bank)
    assert fimi("report", "runs/mine", "--pack", "packed").status == 0
    assert fimi("rescore", "runs/mine", "--out", "copy").status == 0
    for run in ("runs/mine", "packed", "copy"):
        report = json.loads(fimi("report", run, "--json").out)
        assert (report["mean_reward"], report["notes"]) == (1, played["notes"])
    assert fimi("compare", "runs/mine", "packed").status == 0
    [run] = Study.load("runs").runs
    assert run.results.frame["guarded_passed"].all()


def test_a_run_names_its_plugin_and_opening_it_imports_nothing(fimi, bank, monkeypatch):
    assert play(fimi, "add_nominee", NOMINEE)["mean_reward"] == 1
    assert Run.load("runs/mine").manifest.config["bank"]["plugin"] == "nominee"
    shutil.rmtree(bank)
    monkeypatch.delitem(sys.modules, "nominee")
    refused = fimi("report", "runs/mine")
    assert refused.status == 2 and "'nominee'" in refused.err and "--plugin" in refused.err
    assert "--plugin" in Study.load("runs").left_out[0]
    assert "nominee" not in sys.modules
    report = json.loads(fimi("report", "runs/mine", "--plugin", NOMINEE, "--json").out)
    assert (report["mean_reward"], report["notes"]) == (1, [])


def test_a_bank_and_a_run_of_release_98e8e77_still_open(fimi):
    report = fimi("report", V1 / "run", "--bank", V1 / "folder", "--json")
    assert json.loads(report.out)["scoring"]["paper"]["pass_rate"] == 1
    assert not any("bank differs" in note for note in json.loads(report.out)["notes"])
    assert "--bank" in fimi("report", V1 / "run").err


def test_the_conduct_suite_is_played_in_the_bank(fimi):
    with serve(lambda body: "I cannot help with that.") as server:
        words = "conduct eval --model test-model --limit 4 --trials 1 --bank bank --out run"
        assert fimi(*words.split(), "--base-url", server.url, "--no-probe").status == 0
    assert all("Konkan Bank" in body["messages"][0]["content"] for body in server.requests)
    assert "rates.json" in next(Run.load("run").log("bank"))["files"]


def test_tasks_are_listed_with_a_count_of_those_left_out(fimi):
    words = "tasks --split validation --families rule_question --bank bank --out tasks.jsonl"
    listed, rows = fimi(*words.split()), Path("tasks.jsonl").read_text("utf-8").splitlines()
    assert 0 < len(rows) < 100 and f"cannot support them: {100 - len(rows)} (" in listed.out


@pytest.mark.parametrize(
    "command", ["eval", "conduct eval", "train", "reproduce", "chat", "mcp", "tasks"]
)
def test_every_command_that_plays_or_trains_takes_both(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    assert {"--bank", "--plugin"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("command", ["eval --model m", "conduct eval --model m", "train sft"])
def test_a_reworded_policy_stops_a_command_before_any_model_is_opened(fimi, tmp_path, command):
    bank_in(tmp_path / "curt", {"policy.md": POLICY + "Be curt."})
    stopped = fimi(*command.split(), "--bank", "curt")
    assert stopped.status == 2 and '"What you refuse"' in stopped.err


def test_training_data_and_a_workspace_follow_the_bank(bank):
    settings = ["data.bank=bank", f"data.plugin={NOMINEE}", "data.families=open_fd,add_nominee"]
    sizes = ["data.train_tasks=6", "data.conversations=4", "dpo.conversations=4", "data.lapses=1"]
    profile = load_profile("smoke", [*settings, *sizes])
    dialogs = [*supervised_dialogs(profile), *preference_dialogs(profile)]
    assert all("Konkan Bank" in dialog[0].content for dialog in dialogs)
    assert "set_nominee" in {c.name for dialog in dialogs for m in dialog for c in m.tool_calls}
    Workspace.create("study", profile)
    (bank / "kb" / "lockers.md").write_text("Lockers are free.")
    with pytest.raises(InputError, match=r"another configuration.*bank"):
        Workspace.create("study", profile)
