"""Our argument matching against the decisions stored in real τ²-bench result files.

That project lets one call serve several gold actions and counts the customer's calls, so each
action is matched on its own against every call.
"""

from inspect import Parameter, Signature
from typing import Any

import pytest

from fimi_banking.bank.toolbox import Tool, Toolbox
from fimi_banking.chat.messages import ToolCall, to_json
from fimi_banking.files.inputs import read_json
from fimi_banking.reward.alignment import matches
from fimi_banking.tasks.task import Action


def untyped_tool(name, keys):
    def function():
        pass

    function.__name__, function.__annotations__ = name, dict.fromkeys(keys, Any)
    parameters = [Parameter(key, Parameter.KEYWORD_ONLY, default=None) for key in ["state", *keys]]
    function.__signature__ = Signature(parameters)
    return Tool(function)


@pytest.mark.parametrize("with_schemas", [False, True])
def test_every_stored_action_check_is_reproduced(reference_data, with_schemas):
    cases, keys = [], {}
    for path in sorted((reference_data / "tau2-results").glob("*.json.gz")):
        for episode in read_json(path)["simulations"]:
            calls = [call for m in episode["messages"] for call in m.get("tool_calls") or ()]
            checks = episode["reward_info"].get("action_checks") or ()
            for each in [*calls, *(check["action"] for check in checks)]:
                keys.setdefault(each["name"], set()).update(each["arguments"])
            cases += [(check, calls) for check in checks]
    tools = [untyped_tool(name, sorted(names)) for name, names in keys.items()]
    toolbox = Toolbox(tools if with_schemas else ())
    for check, calls in cases:
        action, compared = check["action"], check["action"].get("compare_args")
        compared = None if compared is None else tuple(compared)
        step = Action(action["name"], to_json(action["arguments"]), compare_args=compared)
        assert (toolbox.canonical(step.name, step.arguments) is not None) == with_schemas
        made = [ToolCall.of(call["name"], call["arguments"]) for call in calls]
        assert any(matches(step, call, toolbox) for call in made) == check["action_match"], action
    assert [check["action_match"] for check, _ in cases].count(False) == 92
    assert len(cases) == 326
