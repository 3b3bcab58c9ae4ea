"""`fimi export`: what is written reads back as the same tasks and the same figures."""

import json
from dataclasses import replace

import pytest
from support.assistants import Follower
from support.server import serve

from fimi_banking.bank.example import example_customer
from fimi_banking.bank.setup import default_setup
from fimi_banking.benchmarks.tau2.formats import Turn
from fimi_banking.benchmarks.tau_indian.dataset import load_dataset
from fimi_banking.benchmarks.tau_indian.export_run import exported_messages
from fimi_banking.benchmarks.tau_indian.export_tasks import export_tasks
from fimi_banking.benchmarks.tau_indian.scoring import ActionDbScorer
from fimi_banking.chat.model import OutageError
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.corpus import splits
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import play_steps
from fimi_banking.files.inputs import read_json
from fimi_banking.reward.probes import play_probe
from fimi_banking.reward.released import without_free_text
from fimi_banking.reward.score import score
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.families.deposits import open_fd
from fimi_banking.tasks.task import Action, Step


@pytest.fixture(scope="module")
def corpus():
    """A task of every variant of every family."""
    return [f.task(n, pool="reserve") for f in families() for n in range(len(f.variants))]


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    export_tasks({"reserve": corpus}, folder := tmp_path_factory.mktemp("dataset"))
    return folder


def test_exported_tasks_come_back_whole_and_their_gold_passes(corpus, folder):
    dataset, built_in = load_dataset(folder), default_setup()
    setup, scorer = dataset.setup, ActionDbScorer(dataset.setup)
    assert (setup.toolbox.names, setup.rates) == (built_in.toolbox.names, built_in.rates)
    assert built_in.policy in setup.policy and dataset.notes == []
    for query in "TDS on interest", "failed UPI payment", "Form 15G":
        assert setup.knowledge.search(query) == built_in.knowledge.search(query)
    for ours, task in zip(corpus, dataset.tasks, strict=True):
        assert json.loads(task.customer) == json.loads(ours.customer)
        assert replace(task, customer=ours.customer) == without_free_text(ours, setup.toolbox)
        trajectory = play_steps(task, setup=setup)
        assert scorer.score(task, trajectory).reward == 1, task.id
        assert score(task, trajectory, setup=setup).guarded_passed, task.id
        assert scorer.score(task, play_probe("silent", ours)).reward == (not task.gold_calls)


def test_the_standard_fields_alone_carry_the_shared_tasks(corpus, folder, tmp_path):
    entries = [{**entry, "fimi": None} for entry in read_json(folder / "tasks.json")]
    shared = set(read_json(folder / "split_tasks.json")["shared_tools"])
    (tmp_path / "tasks.json").write_text(json.dumps([e for e in entries if e["id"] in shared]))
    (tmp_path / "db.json").write_bytes((folder / "db.json").read_bytes())
    dataset, originals = load_dataset(tmp_path), {task.id: task for task in corpus}
    assert len(dataset.setup.toolbox) == 34 and len(corpus) / 3 < len(shared) < len(corpus)
    for task in dataset.tasks:
        ours = originals[task.id]
        assert ActionDbScorer(dataset.setup).score(task, play_steps(ours)).reward == 1, task.id
        for stage in ours.brief.stages:
            words = [stage.request, *(fact.reply for fact in stage.facts)]
            assert all(text in task.brief.instructions for text in words)


def test_free_text_is_not_compared_letter_by_letter(folder):
    dataset = load_dataset(folder)
    task = next(t for t in dataset.tasks if t.gold and t.gold[0].name == "search_knowledge_base")
    reworded = replace(task.gold[0], arguments='{"query": "the rule, in other words"}')
    steps = [
        replace(s, action=reworded) if s.action and s.action.name == reworded.name else s
        for s in task.reference
    ]
    assert ActionDbScorer(dataset.setup).score(task, play_steps(task, steps)).reward == 1


def test_an_edit_to_the_standard_fields_counts(tmp_path):
    export_tasks({"heldout": [original := open_fd.task(0)]}, tmp_path)
    [entry] = read_json(tmp_path / "tasks.json")
    del entry["evaluation_criteria"]["actions"][0]
    (tmp_path / "tasks.json").write_text(json.dumps([entry], sort_keys=True))
    [task] = load_dataset(tmp_path).tasks
    assert (len(task.gold), task.brief.stages, task.tags) == (
        len(original.gold) - 1,
        (),
        ("edited",),
    )


def test_two_customers_with_one_id_stay_apart(tmp_path):
    first, second = open_fd.task(0), open_fd.task(1)
    second = replace(
        second, customer=second.customer.replace(second.customer_id, first.customer_id)
    )
    export_tasks({"heldout": [first, second]}, tmp_path)
    records = [json.loads(task.customer) for task in load_dataset(tmp_path).tasks]
    assert records == [json.loads(first.customer), json.loads(second.customer)]


def test_the_whole_corpus_keeps_its_splits(fimi, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "SIZES", dict.fromkeys(splits.SIZES, 3))
    words = ["--split", "all", "--families", "open_fd", "--limit", "2", "--out", tmp_path]
    assert fimi("export", *words).status == 0
    for name in (*splits.SIZES, "reserve"):
        assert [name in task.id for task in load_dataset(tmp_path, name).tasks] == [True, True]


@pytest.fixture(scope="module")
def tasks():
    return load_split("heldout", families="core", limit=16)


def test_an_exported_split_is_evaluated_like_our_own(fimi, tasks, tmp_path):
    chosen = ["--families", "core", "--limit", "16"]
    assert "heldout 16" in fimi("export", *chosen, "--out", tmp_path / "data").out
    follower = Follower(tasks, slips=9)
    by_login = {prompt.splitlines()[-2]: prompt for prompt in follower.tasks}

    def handle(body):
        system = body["messages"][0]
        system["content"] = by_login[system["content"].splitlines()[-2]]
        return follower.handle(body)

    with serve(handle) as server:
        words = ["eval", "--model", "probe", "--base-url", server.url, "--no-probe", "--json"]
        ours = json.loads(fimi(*words, *chosen, "--out", tmp_path / "a").out)
        theirs = json.loads(fimi(*words, "--data", tmp_path / "data", "--out", tmp_path / "b").out)
    assert 0 < theirs["scoring"].pop("action_db")["pass_rate"] < 1
    assert (theirs["scoring"], theirs["by"]) == (ours["scoring"], ours["by"])


@pytest.fixture(scope="module")
def run(tasks, tmp_path_factory):
    """A run with passes, failures, malformed calls, an outage and a trial never played."""
    follower = Follower(tasks, slips=7)

    def answer(request):
        if request.conversation == f"{tasks[0].id}/1":
            raise OutageError("HTTP 503")
        return follower.answer(request)

    run = evaluate(tasks, FunctionModel(answer), tmp_path_factory.mktemp("run"), trials=3)
    lines = run.path("trajectories").read_bytes().splitlines(keepends=True)
    run.path("trajectories").write_bytes(b"".join(lines[:-1]))
    return run


@pytest.mark.parametrize("reward", ["paper", "strict", "guarded"])
def test_an_exported_run_reports_the_same_figures(fimi, run, tmp_path, reward):
    file = tmp_path / "results.json.gz"
    outcome = fimi("export", run.folder, "--reward", reward, "--out", file)
    assert outcome.status == 0 and "leave out: 2" in outcome.err
    ours, theirs = (json.loads(fimi("report", path, "--json").out) for path in (run.folder, file))
    assert theirs["scoring"]["tau2"] == ours["scoring"][reward] and 0 < theirs["pass_rate"] < 1
    assert theirs["outages"] == {"infrastructure error": 1, "missing from the file": 1}
    if reward == "paper":
        assert (theirs["pass_hat"], theirs["pass_at"]) == (ours["pass_hat"], ours["pass_at"])


def test_an_exported_transcript_has_that_formats_shape(fimi, run, tmp_path):
    assert fimi("export", run.folder, "--out", tmp_path / "results.json").status == 0
    simulations = json.loads((tmp_path / "results.json").read_bytes())["simulations"]
    endings = {simulation["termination_reason"] for simulation in simulations}
    assert {"user_stop", "agent_error", "infrastructure_error"} <= endings
    kept = set()
    for simulation in simulations:
        messages = simulation["messages"]
        stopped = bool(messages) and messages[-1]["content"].endswith("###")
        assert stopped == (simulation["termination_reason"] == "user_stop")
        for position, message in enumerate(messages):
            kept |= set(message.get("raw_data", {}).get("malformed_arguments", {}).values())
            for answer, call in enumerate(message.get("tool_calls") or (), start=position + 1):
                assert isinstance(call["arguments"], dict) and messages[answer]["id"] == call["id"]
    assert kept == {'{"amount": 25'}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--out notes.txt", "not an empty folder"),
        ("--out .", "not an empty folder"),
        ("RUN --out notes.txt", "exists"),
        ("RUN --limit 3 --out new", "exported whole"),
        (". --out new", "not a run"),
        ("--reward strict --out new", "for exporting a run"),
        ("--split heldot --out new", "did you mean 'heldout'"),
    ],
)
def test_a_refused_export_changes_nothing(fimi, run, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    outcome = fimi("export", *(run.folder if word == "RUN" else word for word in words.split()))
    assert outcome.status == 2 and cause in outcome.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_exported_receipt_is_their_banks_and_ours_is_kept_beside_it():
    booking = {"monthly_installment": 1000.0, "tenure_months": 7, "source_account": "SB1000000001"}
    limit = {"card_id": "CARD10001", "atm": {"domestic": {"daily_limit": 5000}}}
    calls = [
        Action("create_rd", json.dumps(booking)),
        Action("set_card_controls", json.dumps(limit)),
    ]
    task = replace(open_fd.task(0), customer=json.dumps(example_customer()))
    episode = play_steps(task, [*(Step("call", action=a) for a in calls), Step("tell", "Done.")])
    messages = list(exported_messages(task, episode))
    deposit, card = (json.loads(m["content"]) for m in messages if m["role"] == "tool")
    quarter = 1 + deposit["rate"] / 400
    assert deposit["projected_maturity_amount"] == round(3000 * (quarter + quarter**2) + 1000, 2)
    assert card["controls"]["atm"]["domestic"] == {"enabled": False}
    read = [Turn.model_validate(message).content for message in messages[:-1]]
    assert read == [message.content for message in episode.messages[:-1]]
