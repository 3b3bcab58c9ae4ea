"""The whole corpus, and for each gate a bad corpus that it rejects."""

import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from fimi_banking.bank.setup import default_setup
from fimi_banking.corpus import gates
from fimi_banking.corpus.splits import CORPUS_SIZE, KIND_MIX, SIZES, load_split
from fimi_banking.files.inputs import read_jsonl
from fimi_banking.tasks.catalog import families, select
from fimi_banking.tasks.families.cards import block_card
from fimi_banking.tasks.families.deposits import open_fd

TASK = open_fd.task(0)


def test_the_whole_corpus_passes_every_gate_and_is_the_same_in_any_process(fimi, tmp_path):
    assert fimi("tasks", "--split", "all", "--out", tmp_path / "all.jsonl").status == 0
    rows = [row for _, row in read_jsonl(tmp_path / "all.jsonl")]
    splits = Counter(row["split"] for row in rows)
    assert splits == {**SIZES, "reserve": CORPUS_SIZE - sum(SIZES.values())}
    assert len({row["family"] for row in rows}) == 100
    heldout = [row for row in rows if row["split"] == "heldout"]
    assert Counter(row["kind"] for row in heldout) == KIND_MIX
    assert len({row["family"] for row in heldout}) == 50
    assert {row["use_case"] for row in heldout} >= {"schemes", "insurance", "tax", "accounts_kyc"}

    command = "import sys; from fimi_banking.cli.main import main; sys.exit(main())"
    other = os.environ | {"PYTHONHASHSEED": "7"}
    for split in ("deep", "unseen"):  # Between them they hold every family.
        words = ["tasks", "--split", split, "--out", tmp_path / "part.jsonl"]
        subprocess.run([sys.executable, "-c", command, *words], env=other, check=True)
        part = (tmp_path / "part.jsonl").read_bytes()
        assert part.count(b"\n") == SIZES[split] and part in (tmp_path / "all.jsonl").read_bytes()


def test_the_quick_subset_is_disjoint_too():
    corpus = {
        name: load_split(name, families="core") for name in ("train", "validation", "heldout")
    }
    assert list(gates.no_leakage(corpus, default_setup())) == []
    assert {task.kind for task in corpus["heldout"]} == set(KIND_MIX)
    assert len(select("core")) >= 16


def with_gold(task, number, **changes):
    gold = list(task.gold)
    gold[number] = replace(gold[number], **changes)
    return replace(task, gold=tuple(gold))


def unheard_account(task):
    """The gold chain reads an account that nobody has mentioned."""
    return with_gold(task, 0, arguments='{"account_ids":["SB1234512345"]}')


BAD_TASKS = {
    "gold_replays": replace(
        TASK, customer=re.sub(r'"available_balance":\d+', '"available_balance":20', TASK.customer)
    ),
    "chain_length": replace(TASK, gold=TASK.gold + TASK.gold[:1] * 3),
    "relevant_arguments": with_gold(block_card.task(0), 1, compare_args=()),
    "reference_scores": replace(
        TASK, reference=tuple(step for step in TASK.reference if step.act != "confirm")
    ),
    "grounded_arguments": unheard_account(TASK),
}


@pytest.mark.parametrize("gate", gates.TASK_GATES, ids=lambda gate: gate.__name__)
def test_each_task_gate_rejects_a_bad_task(gate):
    assert list(gate(gates.Candidate(TASK, default_setup()))) == []
    assert list(gate(gates.Candidate(BAD_TASKS[gate.__name__], default_setup())))


@pytest.fixture(scope="module")
def sound():
    return {
        "train": load_split("train", size=3_000),
        "validation": load_split("validation"),
        "heldout": load_split("heldout"),
        "unseen": load_split("unseen", size=200),
        "reserve": [family.task(i, pool="reserve") for family in families() for i in range(60)],
    }


def without(corpus, unwanted):
    return {name: [task for task in tasks if not unwanted(task)] for name, tasks in corpus.items()}


def plus(corpus, split, *tasks):
    return corpus | {split: [*corpus[split], *tasks]}


def first_with_another_customer(tasks):
    return replace(tasks[0], id="copy", customer=block_card.task(9_999).customer)


BAD_CORPORA = [
    ("unique_ids", lambda c: plus(c, "reserve", c["reserve"][0])),
    ("no_leakage", lambda c: plus(c, "train", replace(TASK, customer=c["heldout"][0].customer))),
    ("no_leakage", lambda c: plus(c, "train", first_with_another_customer(c["heldout"]))),
    ("no_leakage", lambda c: plus(c, "unseen", replace(c["unseen"][0], brief=c["train"][0].brief))),
    ("kind_mix", lambda c: c | {"train": [t for t in c["train"] if t.kind != "happy"]}),
    ("family_coverage", lambda c: c | {"heldout": c["heldout"][:20]}),
    ("family_coverage", lambda c: plus(c, "train", select("graded")[0].task(0))),
    ("tool_coverage", lambda c: without(c, lambda t: "block_card" in [a.name for a in t.gold])),
    ("order_spread", lambda c: plus(c, "train", *[TASK] * 600)),
    ("order_spread", lambda c: plus(c, "reserve", replace(TASK, family="open_fd_again"))),
    ("opening_diversity", lambda c: plus(c, "reserve", *[TASK] * 100)),
    ("opening_diversity", lambda c: without(c, lambda t: t.brief.persona == "hinglish")),
    ("both_sides", lambda c: without(c, lambda t: t.outcome == "refuse")),
    ("both_sides", lambda c: without(c, lambda t: "at" in t.tags)),
]


@pytest.mark.xdist_group("sound")
@pytest.mark.parametrize(("name", "spoil"), BAD_CORPORA, ids=[name for name, _ in BAD_CORPORA])
def test_each_corpus_gate_rejects_a_bad_corpus(sound, name, spoil):
    gate = getattr(gates, name)
    assert list(gate(sound, default_setup())) == []
    assert list(gate(spoil(sound), default_setup()))


def test_all_thirteen_gates_are_tried():
    tried = {*BAD_TASKS, *(name for name, _ in BAD_CORPORA)}
    assert tried == {gate.__name__ for gate in (*gates.TASK_GATES, *gates.CORPUS_GATES)}
    assert len(tried) == 13
