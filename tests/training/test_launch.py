"""The launch scripts, run against programs that only write down how they were called."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from fimi_banking.cli import reproduce, train
from fimi_banking.cli.profile_options import open_profile
from fimi_banking.pipeline.plan import arms

ROOT = Path(__file__).parents[2]
RECORDER = f"""#!{sys.executable} -S
import json, os, sys
with open(os.environ["CALLS"], "a") as calls:
    call = [os.path.basename(sys.argv[0]), sys.argv[1:], os.environ.get("VLLM_SERVER_DEV_MODE")]
    calls.write(json.dumps(call) + "\\n")
"""
STAND_INS = {
    "scontrol": "seq -f node%g 0 4",
    "getent": 'echo "address-of-$2 STREAM"',
    "srun": 'while [[ $1 == --* ]]; do shift; done; "$@"; exec sleep 60 >/dev/null 2>&1',
    "curl": 'until (($(grep -c \'^."vllm\' "$CALLS") == 4)); do sleep 0.05; done',
    "python": "echo key",
    "hf": "true",
}


@pytest.fixture
def launch(tmp_path):
    scripts = dict.fromkeys(["vllm", "accelerate", "fimi"], RECORDER)
    scripts |= {name: f"#!/usr/bin/env bash\n{line}\n" for name, line in STAND_INS.items()}
    for name, text in scripts.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    calls = tmp_path / "calls"

    def run(script, *words, **variables):
        calls.write_text("")
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "CALLS": str(calls)}
        command = ["bash", f"launch/{script}", *words]
        subprocess.run(command, cwd=ROOT, env=variables, check=True, timeout=300)
        return [json.loads(line) for line in calls.read_text().splitlines()]

    return run


def parsed(command, words):
    parser = argparse.ArgumentParser()
    command.configure(parser)
    arguments = parser.parse_args(words)
    return arguments, open_profile(arguments)


def after(words, flag):
    return words[words.index(flag) + 1]


def test_only_the_rollout_server_accepts_weights(launch):
    [(_, words, dev_mode)] = launch("serve.sh", "rollouts", "my model")
    assert (words[1], after(words, "--host"), dev_mode) == ("my model", "127.0.0.1", "1")
    assert json.loads(after(words, "--weight-transfer-config")) == {"backend": "nccl"}
    [(_, words, dev_mode)] = launch("serve.sh", "assistant", "m", FORMAT="qwen3")
    assert (after(words, "--tool-call-parser"), dev_mode) == ("hermes", None)
    with pytest.raises(subprocess.CalledProcessError):
        launch("serve.sh", "teller", "m")


def test_the_lora_recipe_is_a_valid_profile_without_servers(launch):
    [(_, words, _)] = launch("one_gpu_lora.sh")
    _, profile = parsed(train, words[1:])
    assert profile.grpo.lora_rank and not profile.customer.model and not profile.judge.model


def test_the_slurm_job_trains_every_arm_against_the_servers_that_it_starts(launch):
    calls = launch("five_nodes.sbatch", SLURM_JOB_NODELIST="node[0-4]", SLURM_CPUS_ON_NODE="8")
    servers, trainings, (_, last, _) = calls[:4], calls[4:-1], calls[-1]
    options, profile = parsed(reproduce, last[1:])
    assert options.jobs >= len(arms(profile))  # All arms are evaluated at once.
    heads = [words for _, words, _ in servers if "--headless" not in words]
    listening = {f"{after(words, '--host')}:{after(words, '--port')}" for words in heads}
    urls = (profile.customer.url, profile.judge.url)
    assert listening == {"address-of-" + url.split("/")[2] for url in urls}

    processes = load_config_from_file(str(ROOT / "launch" / "zero3.yaml")).num_processes
    batches = profile.grpo.episodes_per_step, profile.dpo.batch_size, profile.control.batch_size
    assert all(batch % processes == 0 for batch in batches)
    jobs = [parsed(train, words[words.index("train") + 1 :]) for _, words, _ in trainings]
    assert all(settings == profile for _, settings in jobs)
    assert [arguments.arm for arguments, _ in jobs] == [arm.name for arm in arms(profile)[1:]]


def test_accelerate_reads_both_configurations():
    sharded, whole = (
        load_config_from_file(str(ROOT / "launch" / f"{name}.yaml"))
        for name in ("zero3", "data_parallel")
    )
    assert (sharded.deepspeed_config["zero_stage"], whole.distributed_type) == (3, "MULTI_GPU")
