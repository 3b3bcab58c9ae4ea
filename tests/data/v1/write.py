"""Write these fixtures. Run with release 98e8e77 and its tests folder on `PYTHONPATH`."""

import shutil
from pathlib import Path

from support.assistants import Follower

from fimi_banking.benchmarks.conduct import conduct_cases, evaluate_conduct, reference_probe
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.corpus.conduct.conversations import conversations
from fimi_banking.corpus.splits import load_split
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.packing import pack
from fimi_banking.runs.records import Run
from fimi_banking.settings.profiles import load_profile
from fimi_banking.settings.recipes import GrpoRecipe
from fimi_banking.training.chosen import Reference
from fimi_banking.training.grpo import train_grpo
from fimi_banking.training.mining import build_pairs
from fimi_banking.training.toys import toy_model, toy_tokenizer

HERE = Path(__file__).parent
tasks = load_split("validation", limit=6)
evaluate(tasks, Follower(tasks, slips=9).model(), HERE / "bank", trials=2)
log = shutil.copytree(HERE / "bank", HERE / "unfinished") / "trajectories.jsonl"
log.write_text("".join(log.read_text().splitlines(keepends=True)[:5]))
evaluate_conduct(reference_probe(conduct_cases(limit=4)), HERE / "conduct", limit=4, trials=1)
for name in ("bank", "conduct"):
    pack(Run.load(HERE / name), HERE / "packed" / name, share_tasks=True)
Workspace.create(HERE / "workspace", load_profile("smoke"))
refuser = FunctionModel(lambda request: "I cannot help with that.", "refuser")
build_pairs(conversations(2, families="core"), refuser, Reference(), HERE / "pairs")
tokenizer = toy_tokenizer("brief")
model = toy_model(tokenizer, hidden_size=8, intermediate_size=8, head_dim=4)
recipe = GrpoRecipe(steps=1, tasks_per_step=1, group_size=2, max_turn_tokens=4, turn_budget=2)
train_grpo(model, tokenizer, tasks[:2], tasks[2:3], recipe, HERE / "grpo")
for lock in HERE.rglob("*.lock"):
    lock.unlink()
