"""`fimi train`, and the dry runs. Every server here is one that the test starts."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.server import serve
from support.vllm_stand_in import Engine, vllm_server

from fimi_banking import __version__
from fimi_banking.bank.setup import BankSetup
from fimi_banking.pipeline import readiness
from fimi_banking.pipeline.stages import train_reinforced
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.training import stage
from fimi_banking.training.models import checkpoints
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
from fimi_banking.training.models.toys import toy_model, toy_tokenizer

PROFILE = """
[mine]
student.model = student
student.chat_template = hermes_compact
data.families = balance
data.train_tasks = 8
data.validation_tasks = 2
sft.steps = 3
sft.batch_size = 2
sft.warmup_steps = 0
sft.lora_rank = 2
sft.checkpoint_every = 1
grpo.steps = 1
grpo.tasks_per_step = 1
grpo.max_turn_tokens = 4
control.steps = 1
control.batch_size = 2
evaluation.max_tokens = 4
"""
MINE = ["--settings", "mine.ini", "--profile", "mine"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working folder with a profile, and a student whose own template drops tools."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "visible_gpus", lambda: 0)
    Path("mine.ini").write_text(PROFILE)
    tokenizer = toy_tokenizer("smollm2")
    tokenizer.save_pretrained("student")
    toy_model(tokenizer).save_pretrained("student")


@pytest.fixture
def missing(fimi):
    """Return what a dry run misses, after checking that it wrote nothing."""

    def dry_run(name, *settings):
        words = [word for setting in settings for word in ("--set", setting)]
        start = [] if name == "sft" else ["--model", "student"]
        result = fimi("train", name, *MINE, *start, *words, "--dry-run", "--json")
        rows = json.loads(result.out)["findings"]
        found = {row["subject"]: row["detail"] for row in rows if not row["ready"]}
        assert result.status == bool(found) and not Path("out").exists()
        return found

    return dry_run


def hash_of(folder):
    return weights_hash(load_checkpoint(folder)[0])


def test_sft_resumes_and_grpo_continues_from_it(fimi, monkeypatch):
    assert "run `fimi train sft` first" in fimi("train", "grpo", *MINE).err
    assert fimi("train", "sft", *MINE, "--out", "whole").status == 0
    steps, step_end = [], stage._Progress.on_step_end

    def interrupt_once(progress, args, state, *rest, **options):
        steps.append(state.global_step)
        if steps == [1, 2]:
            raise KeyboardInterrupt
        step_end(progress, args, state, *rest, **options)

    monkeypatch.setattr(stage._Progress, "on_step_end", interrupt_once)
    assert fimi("train", "sft", *MINE).status == 130
    assert "Kept step 3 of 3" in fimi("train", "sft", *MINE).out and steps == [1, 2, 2, 3]
    tuned = hash_of("out/models/mine/sft")
    assert tuned == hash_of("whole") != hash_of("student")

    result = json.loads(fimi("train", "grpo", *MINE, "--json").out)
    manifest = json.loads(Path(result["checkpoint"], "training.json").read_text())
    assert (manifest["starting_weights"], result["steps"]) == (tuned, 1)


def test_arms_trained_beforehand_are_what_a_reproduction_expects(fimi, monkeypatch):
    study = [*MINE, "--set", "study.supervised_start=false", "--out", "study"]
    assert "train grpo before control" in fimi("train", "sft", "--arm", "control", *study).err
    assert "by `fimi train grpo`" in fimi("train", "dpo", "--arm", "grpo", *study).err
    assert fimi("train", "grpo", "--arm", "grpo", *study).status == 0
    assert fimi("train", "sft", "--arm", "control", *study).status == 0
    assert fimi("reproduce", *study, "--dry-run").out.endswith("Ready.\n")
    changed = fimi("reproduce", *study, "--set", "grpo.steps=2", "--dry-run")
    assert changed.status == 1 and "grpo.steps (1 against 2)" in changed.out

    monkeypatch.setattr(stage.StageTrainer, "train", None)  # It must not train again.
    workspace = Workspace.open("study")
    outcome = train_reinforced(workspace.arm("grpo")[1], workspace.model("grpo"), "student")
    assert outcome.log[-1]["step"] == 1


@pytest.mark.parametrize(
    ("setting", "subject", "cause"),
    [
        ("student.chat_template=own", "student", "drops tool schemas"),
        ("student.model=./nowhere/at/all", "student", "neither a folder nor a Hub id"),
        ("student.model=.", "student", "not a model folder"),
        ("data.families=balanse", "families", "did you mean 'balance'"),
    ],
)
def test_what_a_dry_run_misses_stops_a_real_one(fimi, missing, setting, subject, cause):
    found = missing("sft", setting)
    assert list(found) == [subject] and cause in found[subject]
    result = fimi("train", "sft", *MINE, "--set", setting)
    assert (result.status, result.err.count("\n")) == (2, 1) and cause in result.err


def test_a_dry_run_opens_no_connection_for_a_hub_model(missing, monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address))
    assert missing("sft", "student.model=nobody/not-cached") == {} and attempts == []


def test_a_dry_run_sees_the_launch(missing, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert "by 3 processes" in missing("sft")["sft"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "3")
    assert "lora_rank = 0" in missing("sft")["sft"] and "vllm_server" in missing("grpo")["grpo"]
    assert missing("sft", "sft.lora_rank=0") == {}
    monkeypatch.setattr(checkpoints, "visible_gpus", lambda: 8)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert "several GPUs" in missing("sft")["devices"]


def test_a_dry_run_asks_only_the_roles_that_the_stage_needs(missing):
    with serve(lambda _: "Hello") as customer, serve(lambda _: 401) as judge:
        roles = [f"customer.url={customer.url}", f"judge.url={judge.url}"]
        roles += ["customer.model=test-model", "judge.model=test-model"]
        assert missing("sft", *roles) == {} and not customer.requests
        found = missing("grpo", *roles)
        assert list(found) == ["judge"] and "no key was sent" in found["judge"]
        assert len(customer.requests) == 1
    assert "teacher.model" in missing("dpo", "dpo.construction=teacher")["teacher"]


def test_a_dry_run_names_each_setting_that_the_rollout_server_lacks(missing, monkeypatch):
    installed = readiness.find_spec
    monkeypatch.setattr(readiness, "find_spec", lambda name: name != "vllm" and installed(name))

    def at(url):
        return missing("grpo", "grpo.rollouts=vllm_server", f"grpo.vllm_url={url}")

    engine = Engine("student")
    with vllm_server(engine) as url:
        assert list(at(url)) == ["devices", "vLLM"]
        with monkeypatch.context() as proxied:  # The dry run stops before it would use the proxy.
            proxied.setenv("http_proxy", url)
            proxied.setenv("no_proxy", "")
            assert "add 127.0.0.1 to no_proxy" in at(url)["rollout server"]
        engine.configuration["weight_transfer_config"] = None
        assert "--weight-transfer-config" in at(url)["rollout server"]
        engine.configuration["model_config"]["logprobs_mode"] = "raw_logprobs"
        assert "--logprobs-mode" in at(url)["rollout server"]
    with serve(lambda _: "Hello") as plain:
        assert "VLLM_SERVER_DEV_MODE=1" in at(plain.url)["rollout server"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "does not answer" in at(url)["rollout server"]


def test_the_package_runs_as_a_module():
    command = [sys.executable, "-m", "fimi_banking"]
    assert subprocess.check_output([*command, "--version"], text=True).strip() == __version__
    assert subprocess.run([*command, "trane"], capture_output=True).returncode == 2


def test_grpo_plays_in_a_bank_of_ones_own(fimi):
    bank = Path(__file__).parents[2] / "examples" / "konkan_bank"
    result = fimi("train", "grpo", *MINE, "--model", "student", "--bank", bank, "--out", "own")
    assert result.status == 0, result.err
    assert BankSetup.from_folder(bank).fingerprint() in Path("own/training.json").read_text()
