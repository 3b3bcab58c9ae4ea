"""Every way in which a served model can fail, followed from the wire to the report."""

import pytest
from support.server import completion, serve

from fimi_banking.chat.client import ChatClient
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.chat.replies import FAULTS
from fimi_banking.env.llm_customer import LLMSimulator
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.summary import summarise
from fimi_banking.tasks.families.accounts import balance

LEAK = '<|tool_call>call:get_balance{account:<|"|>A-12<|"|>}<tool_call|>'
ANSWERS = {
    "malformed_arguments": Message("assistant", "", (ToolCall("c", "create_fd", '{"amount": 25'),)),
    "empty_reply": "",
    "leaked_markup": LEAK,
    "truncated": completion("Your balance is", "length"),
    "refused_by_filter": completion("", "content_filter"),
    "malformed_reply": Message("assistant", "", (ToolCall("c", "", "{}"),)),
}


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "context_overflow"])
def test_pitfall_5_every_fault_of_the_model_is_scored_kept_and_never_drawn_again(fault, tmp_path):
    with serve(lambda body: ANSWERS[fault]) as server:
        client = ChatClient("test-model", server.url, backoff=0)
        for _ in range(2):
            run = evaluate([balance.task(0)], client, tmp_path, trials=2, turn_budget=1)
    data = summarise(run.results()).to_dict()
    assert (data["planned"], data["incomplete"], data["pass_rate"]) == (2, 0, 0)
    assert data["agent_faults"] == {fault: 2} and len(server.requests) == 2
    assert all(trial.trajectory.messages[1].role == "assistant" for trial in run.trials())


def test_pitfall_10_leaked_markup_is_kept_and_never_reaches_the_customer(tmp_path):
    heard = []

    def customer(request):
        heard.extend(message.content for message in request.messages)
        return "What is my balance?"

    with serve(lambda body: LEAK) as server:
        simulator = LLMSimulator(FunctionModel(customer))
        client = ChatClient("test-model", server.url)
        [trial] = evaluate([balance.task(0)], client, tmp_path, simulator=simulator).trials()
    assert (trial.trajectory.messages[-1].content, trial.trajectory.calls) == (LEAK, [])
    assert heard and not any("tool_call" in text for text in heard)
