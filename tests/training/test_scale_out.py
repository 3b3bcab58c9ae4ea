import json
import os
from unittest import mock

import pytest
from support.launch import launch_two
from support.two_ranks import run
from support.vllm_stand_in import Engine, colocate, vllm_server, without_nccl

from fimi_banking.chat.model import OutageError
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash


@pytest.fixture(scope="module")
def launched(trained_checkpoint, tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("ranks"), Engine(trained_checkpoint)
    with vllm_server(engine) as url:
        launch_two("support.two_ranks", trained_checkpoint, folder, url)
    ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
    return folder, engine, ranks


def test_two_processes(launched, trained_checkpoint, tmp_path, monkeypatch):
    """One test, so that xdist pays for one launch."""
    folder, engine, (first, second) = launched
    for name in ("sft", "dpo", "local", "vllm"):
        ours, theirs = first[name], second[name]
        assert ours["weights"] == theirs["weights"] and len(set(ours["weights"])) == 3, name
        assert ours["final"] == theirs["final"] == weights_hash(load_checkpoint(folder / name)[0])
    for name in ("local", "vllm"):
        assert max(first[name]["lengths"][0]) != max(second[name]["lengths"][0])

    assert first["dpo"]["log"][0]["validation_cases"] == 5

    # vLLM was sent the weights of every step, and a seed with each turn.
    assert engine.versions == first["vllm"]["weights"]
    assert len(set(engine.seeds)) >= 2 * 12

    # The same episodes and gradient as one process, although a group straddles the two ranks.
    for name in ("sft", "local"):
        alone = run(name, trained_checkpoint, tmp_path / name, monkeypatch)
        for key in ("loss", "grad_norm", "tokens"):
            assert first[name]["log"][-2][key] == pytest.approx(alone["log"][-2][key], rel=1e-2)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_colocated_vllm_is_sent_each_update(lora_rank, trained_checkpoint, tmp_path, monkeypatch):
    engine = Engine(trained_checkpoint)
    colocate(monkeypatch, engine)
    with mock.patch.dict(os.environ):  # TRL sets the variables of a distributed run.
        settings = {"rollouts": "vllm_colocate", "lora_rank": lora_rank}
        seen = run("grpo", trained_checkpoint, tmp_path, monkeypatch, **settings)
    assert len(set(engine.versions)) == 3 and engine.versions[0] == seen["weights"][0]
    assert max(engine.batches) == 12 and seen["log"][1]["pass_rate"] > 0


def test_vllm_plays_the_same_episodes_in_either_mode(trained_checkpoint, tmp_path, monkeypatch):
    inside, behind = Engine(trained_checkpoint), Engine(trained_checkpoint)
    colocate(monkeypatch, inside)
    without_nccl(monkeypatch)
    with mock.patch.dict(os.environ), vllm_server(behind) as url:
        first, second = (
            run("grpo", trained_checkpoint, tmp_path / mode, monkeypatch, steps=1, **settings)
            for mode in ("vllm_colocate", "vllm_server")
            for settings in [{"rollouts": mode, "vllm_url": url}]
        )
    assert first["lengths"] == second["lengths"] and sorted(inside.seeds) == sorted(behind.seeds)
    assert len(set(first["lengths"][0][:4])) > 1  # A group shares its prompt, but not its draws.
    assert inside.seeds.count(inside.seeds[0]) == 2  # Both validations open with the same seed.


def test_a_vllm_failure_stops_the_run(trained_checkpoint, tmp_path, monkeypatch):
    engine = Engine(trained_checkpoint)
    without_nccl(monkeypatch)
    monkeypatch.setattr(engine, "sample", lambda *_, **__: 1 / 0)
    with vllm_server(engine) as url, pytest.raises(OutageError, match="vLLM failed"):
        run("grpo", trained_checkpoint, tmp_path, monkeypatch, rollouts="vllm_server", vllm_url=url)
