import json

from support.trained import FAMILY, card_tasks

from fimi_banking.training.generation.speed import rollout_speed
from fimi_banking.training.models.checkpoints import load_checkpoint

TASKS = ["--split", "heldout", "--families", FAMILY, "--limit", 8]


def pass_rate(fimi, out, *model):
    outcome = fimi("eval", *model, *TASKS, "--out", out)
    assert outcome.status == 0, outcome.err
    report = json.loads(fimi("report", out, "--json").out)
    assert (report["planned"], report["incomplete"]) == (8, 0)
    return report["pass_hat"]["1"]


def test_a_checkpoint_passes_tasks_through_transformers_serve(
    fimi, trained_checkpoint, served_checkpoint, tmp_path
):
    model = ["--model", trained_checkpoint, "--base-url", served_checkpoint]
    assert pass_rate(fimi, tmp_path / "run", *model) >= 0.5


def test_a_checkpoint_passes_tasks_from_its_folder(fimi, trained_checkpoint, tmp_path):
    assert pass_rate(fimi, tmp_path / "run", "--model", trained_checkpoint) >= 0.5


def test_whole_greedy_episodes_equal_those_of_a_generate_loop(trained_checkpoint):
    speed = rollout_speed(*load_checkpoint(trained_checkpoint), card_tasks(8))
    assert speed.identical == 8 and speed.sampled_tokens > 8 * 30
