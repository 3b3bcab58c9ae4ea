"""One small dialog with every kind of turn, for tests of chat templates and trainers."""

from fimi_banking.chat.messages import Message, ToolCall


def _schema(name, **types):
    properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _schema("get_balance", account="string"),
    _schema("transfer", amount="integer", note="string", urgent="boolean"),
]
DIALOG = [
    Message("system", 'Be brief.\n<login_context>\n{"customer_id":"C1"}\n</login_context>'),
    Message("user", "What is in SB1001?"),
    Message("assistant", tool_calls=(ToolCall.of("get_balance", {"account": "SB1001"}, "a"),)),
    Message("tool", '{"balance":8200}', tool_call_id="a"),
    Message("assistant", "You have ₹8,200."),
    Message("user", "Move 200 to savings"),
    Message(
        "assistant",
        tool_calls=(
            ToolCall.of("transfer", {"amount": 200, "note": 'बचत "fee"', "urgent": False}, "b"),
            ToolCall.of("get_balance", {"account": "1002"}, "c"),
        ),
    ),
    Message("tool", '{"status":"DONE"}', tool_call_id="b"),
    Message("tool", '{"balance":200}', tool_call_id="c"),
    Message("assistant", "Moved."),
]
REPLIES = [message for message in DIALOG if message.role == "assistant"]
