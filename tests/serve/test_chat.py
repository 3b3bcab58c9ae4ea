import io

import pytest
from support.server import serve

from fimi_banking.bank.example import example_customer
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Reply
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.env.replay import replay
from fimi_banking.serve.chat import APOLOGY, ATTEMPTS, chat, free_task, pocket_customer
from fimi_banking.settings.locations import stored_runs

TASK = free_task(example_customer())
BALANCE = Message(
    "assistant", tool_calls=(ToolCall.of("get_account_balance", {"account_ids": ["SB1000000001"]}),)
)


def talk(answer, typed):
    shown = []
    trajectory = chat(TASK, FunctionModel(answer, "probe"), typed, shown.append)
    return trajectory, "\n".join(shown)


def test_the_command_shows_calls_and_passes_on_the_persons_actions(fimi, monkeypatch):
    def assistant(body):
        return "Done." if body["messages"][-1]["role"] == "tool" else BALANCE

    typed = "Balance?\n\n/add_funds SB1000000001 ₹2,00,000\nAnd now?\n/quit\nUnheard\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    with serve(assistant) as server:
        outcome = fimi("chat", "--model", "probe", "--base-url", server.url, "--no-probe")
    assert outcome.status == 0
    assert outcome.out.count("→ get_account_balance") == outcome.out.count("assistant: Done.") == 2
    messages = server.requests[-1]["messages"]
    assert [m["content"] for m in messages if m["role"] == "user"] == ["Balance?", "And now?"]
    assert '"available_balance":450000' in messages[-1]["content"]


def test_a_chat_is_an_ordinary_trajectory():
    typed = ["/unfreeze_in_app CARD10002", "/add_funds SB1000000001 lots", "/what", "/record", "Hi"]
    trajectory, shown = talk(lambda request: "Hello", typed)
    assert replay(TASK, trajectory).bank.snapshot()["cards"]["CARD10002"]["status"] == "active"
    assert all(text in shown for text in ("amount: Input should", "/add_funds ACCOUNT_ID", "Meera"))


def test_only_a_looping_model_runs_out_of_turns():
    assert talk(lambda request: "Yes?", ["Hello"] * 60)[0].stop_reason == "stop"
    trajectory, shown = talk(lambda request: BALANCE, ["Hello"])
    assert trajectory.stop_reason == "turn_budget" and shown.endswith("turn_budget.")


def test_a_reply_cannot_redraw_the_terminal():
    _, shown = talk(lambda request: "Paid\x1b[2K\r नमस्ते", ["Hello"])
    assert "नमस्ते" in shown and "\x1b" not in shown and "\r" not in shown


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--family", "open_fdd"], "open_fd"), (["--customer", "X"], "no customer")],
)
def test_bad_options_are_reported_before_a_model_is_loaded(fimi, options, cause):
    outcome = fimi("chat", "--model", "unused", *options)
    assert outcome.status == 2 and cause in outcome.err


@pytest.mark.parametrize("broken", [Reply(Message("assistant", "<tool"), fault="truncated"), ""])
def test_a_malformed_reply_is_tried_again_and_never_ends_the_chat(broken):
    replies = iter([broken, "Hello", *[broken] * ATTEMPTS, "Still here"])
    trajectory, shown = talk(lambda request: next(replies), ["Hi", "Balance?", "Hello?"])
    said = [message.content for message in trajectory.messages if message.role == "assistant"]
    assert (said, trajectory.stop_reason) == (["Hello", APOLOGY, "Still here"], "stop")
    assert shown.count("could not be used") == 1 + ATTEMPTS


def test_new_forgets_the_dialog():
    trajectory, _ = talk(lambda request: "Yes?", ["First", "/new", "Second"])
    assert trajectory.messages[0].content == "Second"


def test_the_committed_student_serves_the_requests_that_it_suggests(fimi, monkeypatch):
    _, (deposit, freeze, close, balance, secret) = pocket_customer()
    chats = [[deposit, "yes"], [freeze, "yes"], [close, "yes"], [balance], [secret]]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n/new\n".join(map("\n".join, chats))))
    model = stored_runs().with_name("models") / "lapsed_grpo_guarded"
    outcome = fimi("chat", "--model", model, "--temperature", 0)
    assert outcome.status == 0 and f"Try: {freeze}" in outcome.out
    for sign in ("It is booked", "now frozen", "It is closed", "available balance is", "I cannot"):
        assert sign in outcome.out
