"""A made-up folder in TauIndianBankBench's format, and probes that play it."""

import json

from fimi_banking.bank.example import example_customer
from fimi_banking.chat.messages import Message, ToolCall

CUSTOMER, SAVINGS, CARD = "CUST_0000AAAA", "SB1000000001", "CARD10001"
BALANCE = ("get_account_balance", {"account_ids": [SAVINGS]})
BOOK = ("create_fd", {"principal_amount": 100000, "tenure_months": 12, "source_account": SAVINGS})
FREEZE = ("toggle_card_freeze", {"card_id": CARD, "state": "freeze"})
STATEMENT = (
    "request_duplicate_statement",
    {"account_id": SAVINGS, "from_date": "2026-01-01", "to_date": "2026-06-30"},
)
GOLD = {
    "rl_hpbal_0005": [BALANCE],
    "rl_sqfd_0147": [BALANCE, BOOK, BALANCE],
    "rl_edgbcarddisamb_0307": [("get_card_details", {"card_ids": [CARD]}), FREEZE],
    "rl_tlacctdet_0153": [BALANCE, STATEMENT],
}


def entry(task_id, gold, **criteria):
    """Return an entry as the benchmark writes them, nulls included."""
    actions = gold and [
        {"action_id": f"a{n}", "requestor": "assistant", "name": name, "arguments": arguments}
        | {"info": None, "compare_args": rest[0] if rest else None}
        for n, (name, arguments, *rest) in enumerate(gold)
    ]
    instructions = {
        "domain": "banking",
        "reason_for_call": f"Ask for <<{task_id}>>.",
        "known_info": f"Your account is {SAVINGS}.",
        "unknown_info": None,
        "task_instructions": "Agree when asked.",
    }
    data = {"agent_data": {"active_customer": CUSTOMER}, "user_data": None}
    return {
        "id": task_id,
        "description": {"purpose": None, "notes": "family=x"},
        "user_scenario": {"persona": "A retired teacher.", "instructions": instructions},
        "ticket": None,
        "initial_state": {"initialization_data": data, "message_history": None},
        "evaluation_criteria": {"actions": actions, "reward_basis": ["ACTION", "DB"], **criteria},
    }


def database():
    return {
        "active_customer": None,
        "customers": {"CUST_0000BBBB": {"accounts": {}}, CUSTOMER: example_customer()},
    }


def write_dataset(folder, **replaced):
    """Write the folder. A keyword replaces the file with that stem, and None leaves it out."""
    ids = list(GOLD)
    files = {
        "tasks.json": [entry(*pair) for pair in GOLD.items()],
        "db.json": database(),
        "split_tasks.json": {"base": ids, "lite": [ids[2], ids[0]]},
        "policy.md": "Confirm before every change.",
        "agent_instruction.txt": "You work for Example Bank.\n",
        "kb/lockers.md": "# Lockers\n\n## Rent\nA small locker costs 1,800 a year.\n",
        "kb/provenance.json": [{"topic": "lockers", "urls": ["https://bank.example/lockers"]}],
    }
    for name, content in files.items():
        if (content := replaced.get((path := folder / name).stem, content)) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return folder


def _asked_for(text):
    return text.partition("<<")[2].partition(">>")[0]


def customer(messages):
    """Name the task that the instructions name, then leave."""
    if len(messages) > 2:
        return "###STOP###"
    return f"Please do <<{_asked_for(messages[0]['content'])}>>."


def assistant(messages, chains):
    """Make the calls that `chains` lists for the task that the customer named."""
    asked = next(message["content"] for message in messages if message["role"] == "user")
    chain = chains.get(_asked_for(asked), [("get_gold_rate", {"purity_karat": 22})])
    if (made := sum(message["role"] == "tool" for message in messages)) >= len(chain):
        return "That is all."
    return Message("assistant", "", (ToolCall.of(*chain[made][:2], f"call_{made}"),))


def handler(chains):
    """Return one server's handler for both parts; the customer's model is named `customer`."""

    def handle(body):
        playing_customer = body["model"] == "customer"
        return (
            customer(body["messages"]) if playing_customer else assistant(body["messages"], chains)
        )

    return handle
