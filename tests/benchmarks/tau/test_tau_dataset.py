"""Folders in TauIndianBankBench's format: reading them, and ACTION × DB."""

import json

import pytest
from support import tau
from support.server import serve
from support.tau import BALANCE, BOOK, CARD, CUSTOMER, FREEZE, GOLD, SAVINGS, STATEMENT, entry

from fimi_banking.benchmarks.tau_indian.dataset import load_dataset
from fimi_banking.benchmarks.tau_indian.scoring import ActionDbScorer
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Reply
from fimi_banking.env.episode import CustomerTurn, Episode
from fimi_banking.files.inputs import InputError, read_jsonl
from fimi_banking.reward.score import score

EVAL = ["eval", "--model", "probe", "--customer-model", "customer", "--retries", "0", "--json"]


def loaded(folder, *entries, **files):
    return load_dataset(tau.write_dataset(folder, tasks=list(entries), split_tasks=None, **files))


def test_a_run_resumes_and_then_needs_no_dataset(fimi, tmp_path):
    data, run = tau.write_dataset(tmp_path / "data"), tmp_path / "run"
    # One read serves both of the gold's there and not here; a stray freeze fails under both.
    chains = GOLD | {"rl_sqfd_0147": [BALANCE, BOOK], "rl_hpbal_0005": [BALANCE, FREEZE]}
    handle, down = tau.handler(chains), [True]

    def flaky(body):
        return 503 if down[0] and "rl_tlacctdet" in str(body["messages"]) else handle(body)

    with serve(flaky) as server:
        words = [*EVAL, "--base-url", server.url, "--data", data, "--trials", "2", "--out", run]
        first = fimi(*words)
        down[0], sent = False, len(server.requests)
        second = fimi(*words, "--no-probe")
        assert all("rl_tlacctdet" in str(body["messages"]) for body in server.requests[sent:])
        (data / "policy.md").write_text("Never confirm.")
        assert "another configuration" in fimi(*words).err
    partial, whole = json.loads(first.out), json.loads(second.out)
    assert (first.status, partial["incomplete"], second.status) == (1, 2, 0)
    assert partial["scoring"]["action_db"]["pass_rate"] == 2 / 4
    assert partial["figures"]["action_db"]["pass_hat"]["1"] == pytest.approx(2 / 3)
    assert (whole["pass_rate"], whole["scoring"]["action_db"]["pass_rate"]) == (2 / 4, 3 / 4)
    [categories] = whole["tables"].values()
    strict = {row["category"]: row["strict mean"] for row in categories}
    assert strict == {"Ctrl": 0, "Seq": 1, "Edge": 1, "Tools": 1, "all": 3 / 4}
    assert not any("bank differs" in note for note in whole["notes"])

    asked = next(body for body in server.requests if len(body.get("tools", ())) > 1)
    assert len(asked["tools"]) == 34 and "retired teacher" not in str(asked)
    assert asked["messages"][0]["content"].startswith(
        "<instructions>\nYou work for Example Bank.\n</instructions>\n<policy>\nConfirm before"
    )

    data.rename(tmp_path / "gone")
    page, packed, copy = tmp_path / "run.html", tmp_path / "packed", tmp_path / "copy"
    reported = fimi("report", run, "--json", "--html", page, "--pack", packed)
    assert json.loads(reported.out) | {"run": str(run), "played": 2, "reused": 6} == whole
    assert "toggle_card_freeze is no gold write" in page.read_text("utf-8")
    rescored = fimi("rescore", packed, "--judge", "rules", "--out", copy, "--json")
    assert json.loads(rescored.out)["scoring"] == whole["scoring"]
    [pair] = json.loads(fimi("compare", run, copy, "--reward", "action_db", "--json").out)["pairs"]
    assert (pair["before"], pair["after"]) == (3 / 4, 3 / 4)
    assert fimi("export", run, "--reward", "action_db", "--out", tmp_path / "r.json").status == 0
    assert json.loads(fimi("report", tmp_path / "r.json", "--json").out)["pass_rate"] == 3 / 4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "--customer-model"),
        ("--split lit", "did you mean 'lite'"),
        ("--families core", "use --split"),
        ("--bank x", "not allowed with"),
    ],
)
def test_a_wrong_option_stops_before_any_model_is_opened(fimi, tmp_path, words, cause):
    data = tau.write_dataset(tmp_path)
    with serve(lambda body: "Hello") as server:
        outcome = fimi(*EVAL[:3], "--base-url", server.url, "--data", data, *words.split())
    assert (outcome.status, server.requests) == (2, []) and cause in outcome.err


def played(task, setup, calls, signal="stop"):
    episode = Episode(task, setup, turn_budget=99 if signal else len(calls) + 1)
    episode.add_customer(CustomerTurn("Hello."))
    for name, arguments, *_ in calls:
        episode.add_assistant(Reply(Message("assistant", "", (ToolCall.of(name, arguments),))))
    episode.add_assistant(Reply(Message("assistant", "That is all.")))
    episode.add_customer(CustomerTurn("Thanks.", signal))
    return episode.trajectory()


def but(call, **arguments):
    return call[0], call[1] | arguments


TICKET = ("raise_request", {"description": "The app fails", "category": "app_issue"})
GENERAL = but(TICKET, category="general_query")
SEARCH = ("search_knowledge_base", {"query": "locker rent"})
PLACE = {"line1": "4 MG Road", "city": "Kochi", "state": "Kerala", "pincode": "682001"}
MOVE = ("update_address", {"address_type": "communication", **PLACE})
# The gold chain, the calls made, and the benchmark's ACTION and DB.
RULES = {
    "any order": ([BALANCE, FREEZE], [FREEZE, BALANCE], True, True),
    "extra read": ([FREEZE], [BALANCE, SEARCH, FREEZE], True, True),
    "missing read": ([BALANCE, FREEZE], [FREEZE], False, True),
    "missing write": ([BALANCE, FREEZE], [BALANCE], False, False),
    "failed stray write": ([BALANCE], [BALANCE, but(FREEZE, card_id="CARD9")], False, True),
    "stray statement": ([BALANCE], [BALANCE, STATEMENT], False, True),
    "statement twice": ([STATEMENT], [STATEMENT, STATEMENT], True, True),
    "tickets in either order": ([TICKET, GENERAL, MOVE], [MOVE, GENERAL, TICKET], True, True),
    "ticket twice": ([TICKET], [TICKET, TICKET], True, False),
    "other words": ([TICKET], [but(TICKET, description="x", account_id=SAVINGS)], True, True),
    "other for general": ([GENERAL], [but(TICKET, category="other")], False, True),
    "spelling": ([MOVE], [but(MOVE, line1="4, MG Road")], False, False),
    "omitted default": ([but(BOOK, payout_type="cumulative")], [BOOK], False, True),
    "extra argument": ([BOOK], [but(BOOK, payout_type="monthly")], True, False),
    "other query": ([SEARCH], [but(SEARCH, query="rent")], False, True),
    "name only": ([(*SEARCH, [])], [but(SEARCH, query="rent")], True, True),
    "empty gold": ([], [FREEZE], True, False),
    "null gold": (None, [FREEZE], True, True),
}


@pytest.mark.parametrize(("gold", "calls", "action", "db"), RULES.values(), ids=RULES)
def test_action_and_db_follow_the_benchmarks_rules(tmp_path, gold, calls, action, db):
    dataset = loaded(tmp_path, entry("t", gold))
    [task], setup = dataset.tasks, dataset.setup
    assert ActionDbScorer(setup).score(task, played(task, setup, calls)) == (action, db, True)


def test_an_episode_that_the_customer_did_not_end_scores_nothing(tmp_path):
    dataset = loaded(tmp_path, entry("t", [FREEZE]))
    [task], setup = dataset.tasks, dataset.setup
    found = ActionDbScorer(setup).score(task, played(task, setup, [FREEZE], signal=None))
    assert (found.action, found.db, found.reward) == (True, True, 0)


@pytest.mark.parametrize("amount", [250000.0, 0.1 + 0.2, 1234.567])
@pytest.mark.parametrize("gold", [[BALANCE, FREEZE], [FREEZE]])
def test_reading_a_float_amount_is_no_change(tmp_path, amount, gold):
    db = tau.database()
    db["customers"][CUSTOMER]["accounts"][SAVINGS]["available_balance"] = amount
    dataset = loaded(tmp_path, entry("t", gold), db=db)
    [task], setup = dataset.tasks, dataset.setup
    trajectory = played(task, setup, [BALANCE, FREEZE, FREEZE])
    assert ActionDbScorer(setup).score(task, trajectory).reward == 1
    assert score(task, trajectory, setup=setup).passed


def test_every_published_family_has_its_kind_and_its_tools(reference_data, tmp_path):
    rows = [r for _, r in read_jsonl(reference_data / "tau-indian-banking/family_gold_tools.jsonl")]
    entries = [entry(row["task_id"], [(name, {}) for name in row["gold_tools"]]) for row in rows]
    dataset = loaded(tmp_path, *entries)
    assert [task.family for task in dataset.tasks] == [row["family"] for row in rows]
    kinds = {(task.family[:2], task.kind) for task in dataset.tasks}
    assert kinds == {("hp", "happy"), ("sq", "seq"), ("ed", "edge"), ("tl", "tools")}
    used = {name for row in rows for name in row["gold_tools"]}
    assert set(dataset.setup.toolbox.names) == used | {"transfer_to_human_agents"}


def test_a_split_keeps_the_order_of_the_tasks_file(tmp_path):
    tau.write_dataset(tmp_path / "data" / "tau2" / "domains" / "indian_banking")
    ids = list(GOLD)
    assert [task.id for task in load_dataset(tmp_path, " Lite").tasks] == [ids[0], ids[2]]
    dataset = load_dataset(tmp_path, limit=3)
    assert (dataset.split, [task.id for task in dataset.tasks]) == ("base", ids[:3])
    [found] = dataset.setup.knowledge.search("locker")
    assert found["source_url"] == "https://bank.example/lockers" and dataset.notes == []


def test_the_initial_state_is_merged_and_then_acted_on_for_its_own_task_only(tmp_path):
    first, second = entry("a", [BALANCE]), entry("b", [BALANCE])
    update = {CUSTOMER: {"accounts": {SAVINGS: {"available_balance": 7.5, "cheques": []}}}}
    first["initial_state"]["initialization_data"]["agent_data"]["customers"] = update
    freeze = {"env_type": "assistant", "func_name": FREEZE[0], "arguments": FREEZE[1]}
    first["initial_state"]["initialization_actions"] = [freeze]
    seen = []
    for task in loaded(tmp_path, first, second).tasks:
        record = json.loads(task.customer)
        account, card = record["accounts"][SAVINGS], record["cards"][CARD]
        seen.append((account["available_balance"], len(account["cheques"]), card["status"]))
        assert account["home_branch"] == "Kochi"
    assert seen == [(7.5, 0, "frozen"), (250000, 2, "active")]


def test_the_least_that_the_format_allows_is_enough(tmp_path):
    bare = {"id": 7, "user_scenario": {"instructions": "Say hello."}}
    absent = dict.fromkeys(["policy", "agent_instruction", "lockers", "provenance"])
    dataset = loaded(tmp_path, bare, db={"customers": {"C1": {}}}, **absent)
    [task] = dataset.tasks
    assert (task.id, task.kind, task.customer_id) == ("7", "other", "C1")
    assert task.tags == ("no_actions", "other_basis")
    assert ["policy.md" in dataset.notes[0], "kb" in dataset.notes[1]] == [True, True]


def test_what_the_benchmark_ignores_does_not_stop_a_run(tmp_path):
    db = tau.database()
    db["customers"]["CUST_0000BBBB"] = {"deposits": {"FD1": {"kind": "unheard of"}}}
    provenance = [{"topic": "lockers", "urls": ["u"], "sections": 4, "as_of": "July 2026"}]
    gold = [but(BOOK, principal_amount=10**7), ("_transfer_to_human_agents", {"summary": "x"})]
    extras = {"communicate_info": [250000], "nl_assertions": ["It is polite."]}
    dataset = loaded(tmp_path, entry("t", gold, **extras), db=db, provenance=provenance)
    [task] = dataset.tasks
    assert [step.fails for step in task.gold] == [True, False] and task.tags == ("gold_rejected",)
    assert (task.checks, task.communicate) == (("seq", "db", "comm", "judge"), ("250000",))
    assert dataset.setup.knowledge.search("locker")[0]["source_url"] == "u"
    assert "provenance.json" in dataset.notes[0]


def test_doubtful_tasks_are_announced_and_counted(fimi, tmp_path):
    gold = {"rl_hpa_1": None, "rl_hpb_1": [but(FREEZE, card_id="CARD9")], "rl_hpc_1": [BALANCE]}
    data = tau.write_dataset(
        tmp_path / "d", tasks=[entry(*p) for p in gold.items()], split_tasks={}
    )
    with serve(tau.handler({})) as server:
        outcome = fimi(*EVAL, "--base-url", server.url, "--data", data, "--out", tmp_path / "run")
    for text in outcome.err, " ".join(json.loads(outcome.out)["notes"]):
        assert "1 (tag gold_rejected)" in text and "1 (tag no_actions)" in text
    assert "rl_hpb_1: toggle_card_freeze: Card CARD9 is not linked" in outcome.err


def test_an_added_tool_in_any_gold_chain_offers_them_all(tmp_path):
    tasks = [entry("a", [BALANCE]), entry("b", [("get_kyc_status", {})])]
    folder = tau.write_dataset(tmp_path, tasks=tasks, split_tasks={"base": ["a"]})
    assert "submit_rekyc" in load_dataset(folder).setup.toolbox


def one(**fields):
    return {"tasks": [entry("t", [BALANCE]) | fields], "split_tasks": None}


def bound(**agent_data):
    return one(initial_state={"initialization_data": {"agent_data": agent_data}})


def acting(**action):
    return one(evaluation_criteria={"actions": [action]})


def holding(**record):
    return {"db": {"customers": {CUSTOMER: record}}}


START = entry("t", [])["initial_state"]
DAMAGED = [
    ({"tasks": None}, "holds no tasks.json"),
    ({"db": None}, "holds no db.json"),
    ({"tasks": "[{"}, "tasks.json: not JSON"),
    ({"tasks": "[" * 200 + "]" * 200}, "limit of 100 levels"),
    ({"tasks": []}, "one or more tasks"),
    ({"tasks": [3]}, "entry 1: must be a JSON object"),
    ({"tasks": [entry("t", [])] * 2}, "entry 2: the id 't' appears twice"),
    ({"db": []}, "db.json: must be a JSON object"),
    ({"split_tasks": []}, "split_tasks.json: must be a JSON object"),
    ({"split_tasks": {"base": "rl_hpbal_0005"}}, "base must be a list"),
    ({"split_tasks": {"base": ["lost"]}}, "base lists 'lost'"),
    ({"policy": " \n"}, "policy.md: is empty"),
    ({"policy": "x" * (2 << 20)}, "policy.md: larger than the limit"),
    ({"provenance": "{"}, "provenance.json: not JSON"),
    ({"provenance": [3]}, "provenance.json, entry 1"),
    (holding(accounts={SAVINGS: {"available_balance": "2,500"}}), f"{SAVINGS}.available_balance"),
    (holding(mandates=[{"amount": 1e308}]), "too large"),
    (one(user_scenario={}), "task t: user_scenario.instructions"),
    (one(fimi={"version": 99}), "needs a newer fimi_banking"),
    (one(initial_state={"message_history": [{"role": "user"}]}), "message_history"),
    (one(initial_state=START | {"initialization_actions": [{"func_name": "reset"}]}), "no tool"),
    (bound(), "names no customer"),
    (bound(active_customer="CUST_0000AAAB"), f"did you mean '{CUSTOMER}'"),
    (bound(active_customer=CUSTOMER, customers=[1]), "agent_data.customers"),
    (acting(name="get_balance"), "did you mean 'get_account_balance'"),
    (acting(name="add_funds", requestor="user"), "the customer's action"),
    (acting(name="block_card", arguments=[]), "actions.0.arguments"),
]


@pytest.mark.parametrize(("files", "cause"), DAMAGED, ids=[cause for _, cause in DAMAGED])
def test_a_damaged_folder_names_the_cause(tmp_path, files, cause):
    with pytest.raises(InputError) as refusal:
        load_dataset(tau.write_dataset(tmp_path, **files))
    assert cause in str(refusal.value) and str(tmp_path) in str(refusal.value)


def test_a_folder_reads_the_same_as_windows_saves_it(tmp_path):
    plain, windows = (tau.write_dataset(tmp_path / name) for name in ("plain", "windows"))
    for path in [path for path in windows.rglob("*") if path.is_file()]:
        text = path.read_text("utf-8").replace("\n", "\r\n") + "\r\n"
        path.write_text(text.replace('"evaluation_criteria"', '"Evaluation_Criteria"'), "utf-8-sig")
    for name in "tasks.json", "db.json", "policy.md", "kb":
        (windows / name).rename(windows / name.upper())
    first, second = load_dataset(plain), load_dataset(windows)
    assert (first.tasks, first.config()) == (second.tasks, second.config())
