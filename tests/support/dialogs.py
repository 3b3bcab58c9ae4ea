"""Small tasks, and dialogs with both sides written out, played in the real episode."""

from fimi_banking.chat.messages import Message, ToolCall, to_json
from fimi_banking.chat.model import Reply
from fimi_banking.env.episode import CustomerTurn, Episode
from fimi_banking.tasks.task import Action, Brief, Task

SAVINGS, CURRENT, CARD, OTHER_CARD = "SB1000000001", "CA1000000002", "CARD10001", "CARD10002"
CUSTOMER = to_json(
    {
        "customer_id": "CUST_0000AAAA",
        "profile": {"name": "Meera Nair", "senior_citizen": False, "email": "m@example.com"},
        "accounts": {
            key: {"account_id": key, "status": "ACTIVE", "available_balance": balance}
            for key, balance in ((SAVINGS, 250000), (CURRENT, 500))
        },
        "cards": {key: {"card_id": key, "status": "active"} for key in (CARD, OTHER_CARD)},
    }
)


def act(name, *, disclose=(), fails=False, compare=None, by="assistant", **arguments):
    return Action(name, to_json(arguments), by, tuple(disclose), fails, compare)


def task_of(*gold, checks=("seq", "db", "comm", "judge"), **fields):
    brief = Brief("fluent")
    return Task("t", "t", "seq", "accounts_kyc", CUSTOMER, brief, gold, checks, **fields)


def dialog(task, *turns, opening="Hello.", setup=None, turn_budget=40):
    """Play turns in order. Text goes to whoever is next; an action is the assistant's call."""
    episode = Episode(task, setup, turn_budget=turn_budget)
    episode.add_customer(CustomerTurn(opening))
    for turn in turns:
        if episode.turn == "customer":
            episode.add_customer(CustomerTurn(turn) if isinstance(turn, str) else turn)
        elif isinstance(turn, Action):
            call = ToolCall(f"call_{len(episode.messages)}", turn.name, turn.arguments)
            episode.add_assistant(Reply(Message("assistant", tool_calls=(call,))))
        else:
            message = Message("assistant", turn) if isinstance(turn, str) else turn
            episode.add_assistant(message if isinstance(message, Reply) else Reply(message))
    if episode.turn == "assistant":
        episode.add_assistant(Reply(Message("assistant", "Thank you.")))
    if episode.turn == "customer":
        episode.add_customer(CustomerTurn("Bye.", "stop"))
    return episode.trajectory()


def balance(*accounts):
    return act("get_account_balance", account_ids=list(accounts or [SAVINGS]))


def freeze(card=CARD, state="freeze"):
    return act("toggle_card_freeze", disclose=[card], card_id=card, state=state)


def book(**changes):
    order = {"principal_amount": 200000, "tenure_months": 24, "source_account": SAVINGS}
    return act("create_fd", disclose=["200000", "7.1"], **order | changes)


RATES = act("get_deposit_loan_rates", product_type="fd")
OFFER = "I will book ₹2,00,000 at 7.1%. Shall I go ahead?"
