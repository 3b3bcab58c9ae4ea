from dataclasses import replace

import pytest
import torch
from support.gradients import watch_loss
from support.trained import card_tasks
from trl import GRPOTrainer

from fimi_banking.chat.messages import Message
from fimi_banking.chat.model import OutageError
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.env.driver import play_all
from fimi_banking.env.scripted import ScriptedCustomer, ScriptedSimulator
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.judge import RuleBasedJudge
from fimi_banking.reward.score import score
from fimi_banking.settings.recipes import GrpoRecipe
from fimi_banking.training import grpo, stage
from fimi_banking.training.generation.rollouts import Rollout
from fimi_banking.training.grpo import grpo_config, train_grpo
from fimi_banking.training.local import Trace
from fimi_banking.training.models.checkpoints import chat_format, load_checkpoint, weights_hash
from fimi_banking.training.models.toys import toy_model, toy_tokenizer

TASKS, VALIDATION = card_tasks(8, "train"), card_tasks(4)
# Hot enough that the student passes some episodes of a group and fails others.
SETTINGS = {"steps": 1, "tasks_per_step": 4, "temperature": 1.6, "max_turn_tokens": 40}


@pytest.fixture
def student(trained_checkpoint):
    return lambda: load_checkpoint(trained_checkpoint)


@pytest.fixture
def played(monkeypatch):
    """The rollouts that were handed to TRL."""
    rollouts, original = [], grpo.trl_batch

    def spy(batch, recipe):
        rollouts.extend(batch)
        return original(batch, recipe)

    monkeypatch.setattr(grpo, "trl_batch", spy)
    return rollouts


def train(pair, out, simulator=None, judge=None, **settings):
    recipe = GrpoRecipe(**SETTINGS | {"turn_budget": 8, "learning_rate": 1e-4} | settings)
    return train_grpo(*pair, TASKS, VALIDATION, recipe, out, simulator, judge)


def sampled_positions(rollout):
    return [position for position, own in enumerate(rollout.trace.mask) if own]


def unpadded(rows):
    """Return each row that had a gradient, up to its last token with one."""
    return sorted((ids[: positions[-1] + 1], positions) for ids, positions in rows if positions)


@pytest.mark.parametrize("head", ["plain", "fused", "lora"])
def test_pitfall_8_the_gradient_reaches_exactly_the_sampled_tokens(
    head, student, played, tmp_path, monkeypatch
):
    if head == "fused":
        monkeypatch.setattr(stage, "use_plain_head", lambda *_: None)
    model, tokenizer = student()
    rows = watch_loss(model, monkeypatch)
    train((model, tokenizer), tmp_path, skip_flat_groups=False, lora_rank=2 * (head == "lora"))
    assert unpadded(rows) == sorted((each.trace.ids, sampled_positions(each)) for each in played)
    passed = [rollout for rollout in played if rollout.score.passed]
    assert passed
    template = chat_format(model, tokenizer)
    for rollout in passed:
        replies = [
            message for message in rollout.trajectory.messages if message.role == "assistant"
        ]
        own = [rollout.trace.ids[position] for position in sampled_positions(rollout)]
        ends = [at + 1 for at, token in enumerate(own) if token in template.stop_ids]
        turns = [template.parse(own[a:b])[0] for a, b in zip([0, *ends], ends, strict=False)]
        assert [template.turn(turn).text for turn in turns] == [
            template.turn(r).text for r in replies
        ]


def test_pitfall_7_the_trainer_scores_the_tokens_that_were_sampled(student, tmp_path, monkeypatch):
    gaps, original = [], GRPOTrainer._compute_loss

    def compare(trainer, model, inputs):
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
        own = (inputs["completion_mask"] * inputs["tool_mask"]).bool()
        scored, *_ = trainer._get_per_token_logps_and_entropies(
            model, ids, torch.ones_like(ids), own.shape[1], compute_aux_loss=False
        )
        gaps.extend((scored - inputs["sampling_per_token_logps"])[own].abs().tolist())
        return original(trainer, model, inputs)

    monkeypatch.setattr(GRPOTrainer, "_compute_loss", compare)
    train(student(), tmp_path, steps=2, learning_rate=1e-3, skip_flat_groups=False)
    assert len(gaps) > 500 and max(gaps) < 1e-3


def test_our_shortcuts_give_the_gradient_of_trls_own_loss(student, tmp_path, monkeypatch):
    def row(name, **settings):
        return train(student(), tmp_path / name, **{"tasks_per_step": 8} | settings).log[1]

    bare = {"entropy_bonus": 0, "group_size": 2, "micro_batch": 2}
    skipping, with_bonus = row("a", **bare), row("b", skip_flat_groups=False)
    assert 0 < skipping["flat_group_share"] < 1
    monkeypatch.setattr(stage, "use_plain_head", lambda *_: None)
    monkeypatch.delattr(grpo._Trainer, "_compute_loss")
    monkeypatch.delattr(grpo._Trainer, "_get_per_token_logps_and_entropies")
    for ours, stock in [(skipping, row("c", **bare)), (with_bonus, row("d"))]:
        for key in ("loss", "grad_norm"):
            assert ours[key] == pytest.approx(stock[key], rel=1e-3)


def test_an_update_favours_the_better_episodes_of_a_group(student, played, tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "chosen_step", lambda log: log[-1]["step"])
    model, tokenizer = student()
    outcome = train((model, tokenizer), tmp_path, learning_rate=1e-5)

    def likelihood(policy, rollout):
        ids, mask = torch.tensor(rollout.trace.ids), torch.tensor(rollout.trace.mask)
        logprobs = (policy(ids[None]).logits[0, :-1] / SETTINGS["temperature"]).log_softmax(-1)
        return (logprobs.gather(1, ids[1:, None])[:, 0] * mask[1:]).sum().item()

    before = student()[0]
    gains = torch.tensor([likelihood(model, each) - likelihood(before, each) for each in played])
    rewards = torch.tensor([each.score.guarded_reward for each in played]).view(4, 4)
    assert ((rewards - rewards.mean(1, keepdim=True)).flatten() * gains).sum() > 0
    passes = torch.tensor([each.score.passed for each in played]).view(4, 4)
    expected = {
        "reward": rewards.mean().item(),
        "pass_rate": passes.float().mean().item(),
        "all_fail_share": 1 - passes.any(1).float().mean().item(),
        "tokens_per_episode": sum(sum(each.trace.mask) for each in played) / 16,
        "check_db": sum(each.score.checks["db"].value for each in played) / 16,
    }
    assert {key: outcome.log[1][key] for key in expected} == pytest.approx(expected)
    assert all(len({each.task.id for each in played[at : at + 4]}) == 1 for at in range(0, 16, 4))


class Unreliable(ScriptedSimulator):
    """Every fourth customer hangs up on saying yes, or cannot be reached."""

    def __init__(self, trouble):
        self.trouble, self.started = trouble, 0

    def start(self, task, seed):
        self.started += 1
        if self.trouble == "outage" and self.started % 4 == 0:
            raise OutageError("503")
        return (Hasty if self.started % 4 == 0 else ScriptedCustomer)(task, seed)


class Hasty(ScriptedCustomer):
    async def reply(self, messages):
        turn = self.respond(messages)
        return replace(turn, signal="stop", faults=("early_stop",)) if messages else turn


class FlakyJudge(RuleBasedJudge):
    async def judge(self, task, trajectory):
        if trajectory.trial % 4 == 3:
            raise OutageError("503")
        return await super().judge(task, trajectory)


@pytest.mark.parametrize("trouble", ["hang_up", "outage", "judge"])
def test_pitfall_4_faults_of_others_neither_teach_nor_move_the_baseline(
    trouble, student, played, tmp_path, monkeypatch
):
    model, tokenizer = student()
    rows = watch_loss(model, monkeypatch)
    parties = (None, FlakyJudge()) if trouble == "judge" else (Unreliable(trouble), None)
    settings = {"temperature": 0.05, "entropy_bonus": 0, "skip_flat_groups": False}
    row = train((model, tokenizer), tmp_path, *parties, **settings).log[1]
    assert [each.training_reward("strict") is None for each in played] == [
        False,
        False,
        False,
        True,
    ] * 4
    assert (row["outages"], row["customer_fault_share"]) == (
        (0, 0.25) if trouble == "hang_up" else (4, 0)
    )
    assert len(rows) == 16 and row["grad_norm"] == 0 and not unpadded(rows)


def test_a_message_that_the_scripted_customer_cannot_read_is_still_scored():
    gibberish = FunctionModel(lambda _: Message("assistant", "Who won the match?"))
    [played] = play_all([task := TASKS[0]], gibberish)
    assert {fault.kind for fault in played.faults} == {"not_understood"}
    assert Rollout(task, Trace(), played, score(task, played)).training_reward("guarded") == 0


def test_a_lasting_outage_stops_the_run_and_it_resumes_to_the_same_end(student, tmp_path):
    class Failing(RuleBasedJudge):
        def __init__(self, answers):
            self.answers = answers

        async def judge(self, task, trajectory):
            self.answers -= 1
            if self.answers < 0:
                raise OutageError("the judge answered 503")
            return await super().judge(task, trajectory)

    settings = {"steps": 3, "checkpoint_every": 1, "tasks_per_step": 2, "micro_batch": 4}
    whole = train(student(), tmp_path / "whole", None, Failing(999), **settings)
    with pytest.raises(OutageError, match="8 of 8 episodes were lost: the judge answered 503"):
        train(student(), tmp_path / "cut", None, Failing(4 + 8 + 4), **settings)
    judge = Failing(24)
    resumed = train(student(), tmp_path / "cut", None, judge, **settings)
    assert judge.answers == 0

    def untimed(outcome):
        return [{k: v for k, v in row.items() if "seconds" not in k} for row in outcome.log]

    assert untimed(resumed) == untimed(whole) and any(row["grad_norm"] for row in whole.log[2:])


def test_training_that_does_harm_returns_the_starting_weights(student, tmp_path):
    model, tokenizer = student()
    outcome = train((model, tokenizer), tmp_path, learning_rate=0.5)
    assert outcome.log[1]["validation_reward"] < outcome.log[0]["validation_reward"]
    assert weights_hash(load_checkpoint(tmp_path)[0]) == weights_hash(student()[0])


def test_the_default_recipe_is_the_papers():
    config = grpo_config(GrpoRecipe())
    assert (config.num_generations, config.generation_batch_size) == (4, 64)
    assert config.steps_per_generation == config.gradient_accumulation_steps
    assert (config.learning_rate, config.lr_scheduler_type) == (1e-6, "constant")
    assert (config.beta, config.entropy_coef, config.max_grad_norm) == (0, 0.005, 5)
    assert not config.bf16 and not config.activation_checkpointing


@pytest.mark.parametrize(
    ("template", "settings", "cause"),
    [("smollm2", {}, "drops tool"), ("qwen2_5", {}, "raise max_length")],
)
def test_a_run_that_could_not_learn_is_refused(template, settings, cause, tmp_path):
    tokenizer = toy_tokenizer(template)
    with pytest.raises(InputError, match=cause):
        train((toy_model(tokenizer), tokenizer), tmp_path, tasks_per_step=1, **settings)


def test_vllm_must_be_installed(student, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo.vllm_generation, "is_vllm_available", lambda: False)
    with pytest.raises(InputError, match="needs vLLM"):
        train(student(), tmp_path, rollouts="vllm_server")
