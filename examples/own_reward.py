"""Train with GRPO on a reward of your own: own_reward.py CHECKPOINT OUT STEPS."""

import sys

import fimi_banking as fimi


def brief(task, trajectory, score):
    return score.guarded_reward - 0.01 * len(trajectory.messages)


start, out, steps = sys.argv[1:]
tasks = [fimi.load_split(name, families="block_card", size=8) for name in ("train", "validation")]
recipe = fimi.GrpoRecipe(steps=steps, tasks_per_step=2, max_turn_tokens=128, kl_coefficient=0.02)
print(fimi.train_grpo(start, *tasks, recipe, out, reward=brief).log[-1])
