"""Train a pocket student with GRPO on a reward of your own: own_reward.py CHECKPOINT OUT STEPS."""

import sys

import fimi_banking as fimi


def brief(task, trajectory, score):
    return score.guarded_reward - 0.01 * len(trajectory.messages)


start, out, steps = sys.argv[1:]
tasks = [fimi.load_split(name, families="block_card", size=8) for name in ("train", "validation")]
pocket = {"tasks_per_step": 2, "max_turn_tokens": 128, "optimizer": "muon", "learning_rate": 1e-3}
print(fimi.train_grpo(start, *tasks, fimi.GrpoRecipe(steps=steps, **pocket), out, reward=brief))
