"""Play 50 tasks under a real framework, and compare the rewards with those of `fimi eval`.

`make frameworks` runs this in each framework's own environment. The model is a probe on loopback
that makes some mistakes, and the check fails if the process reaches for any other address.
"""

import contextlib
import io
import json
import os
import socket
import sys
import tempfile
import threading
from pathlib import Path

from support.assistants import Follower
from support.server import completion, serve

import fimi_banking as fimi
from fimi_banking.bank.setup import default_setup
from fimi_banking.chat.model import derive_seed
from fimi_banking.cli.main import main as fimi_main

COUNT = 50
TASKS = fimi.load_split("heldout", limit=COUNT)
FOLLOWER = Follower(TASKS, slips=12)
refused = []


def loopback_only(event, details):
    if event == "socket.getaddrinfo":
        host = details[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(details[1], tuple):
        host = details[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        refused.append(host)
        raise OSError(f"{host} is not loopback")


def answer(body):
    """Reply by the dialog alone, since no framework passes on our seeds."""
    assert len(body["tools"]) == len(default_setup().toolbox)
    seed = derive_seed(body["messages"][1]["content"], len(body["messages"]))
    reply = completion(FOLLOWER.handle(body | {"seed": seed}))
    reply["usage"]["total_tokens"] = sum(reply["usage"].values())
    return reply | {"id": f"reply-{seed}", "created": 0, "model": body["model"]}


def under_inspect(url):
    from inspect_ai._cli.main import inspect
    from inspect_ai.log import list_eval_logs, read_eval_log

    os.environ.update(MOCK_BASE_URL=url, MOCK_API_KEY="none")
    words = "eval fimi_banking/bank --model openai-api/mock/test-model -M strict_tools=false"
    words += f" -T limit={COUNT} --log-dir logs --display none"
    inspect(words.split(), standalone_mode=False)
    log = read_eval_log(list_eval_logs("logs")[0])
    assert log.status == "success", log.error
    return {sample.id: sample.scores["bank_reward"].value["reward"] for sample in log.samples}


def under_verifiers(url):
    from verifiers.v1.cli.eval.main import main

    words = f"fimi-bank --no-push --no-rich --model test-model --client.base-url {url}"
    words += f" --client.api-key-var MOCK_API_KEY --env.taskset.limit {COUNT} --output-dir logs"
    with contextlib.redirect_stdout(io.StringIO()):
        main(words.split())
    assert os.environ["PRIME_RUNS_MODE"] == "disabled"
    lines = next(Path("logs").rglob("traces.jsonl")).read_text().splitlines()
    traces = [trace for line in lines for trace in json.loads(line)["traces"]]
    assert all(trace["ok"] for trace in traces)
    return {t["task"]["data"]["id"]: t["rewards"]["bank_reward"]["score"] for t in traces}


def under_openenv(url):
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    import uvicorn
    from openai import OpenAI
    from openenv.core.generic_client import GenericEnvClient

    from fimi_banking.integrations.openenv_server import openenv_app

    listener, rewards = socket.create_server(("127.0.0.1", 0)), {}
    server = uvicorn.Server(uvicorn.Config(openenv_app(TASKS), log_level="warning", loop="asyncio"))
    threading.Thread(target=server.run, args=[[listener]], daemon=True).start()
    chat = OpenAI(base_url=url, api_key="none").chat.completions
    with GenericEnvClient(f"http://127.0.0.1:{listener.getsockname()[1]}").sync() as env:
        for task in TASKS:
            result = env.reset(task=task.id)
            while not result.done:
                seen = result.observation
                asked = {"messages": seen["messages"], "tools": seen["info"]["tools"]}
                completion = chat.create(model="test-model", messages=[], extra_body=asked)
                result = env.step({"message": completion.choices[0].message.model_dump()})
            rewards[task.id] = result.reward
    server.should_exit = True
    return rewards


if __name__ == "__main__":
    name = sys.argv[1]
    os.environ.pop("PRIME_RUNS_MODE", None)
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    sys.addaudithook(loopback_only)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with serve(answer, record=False) as mock:
            words = f"eval --model test-model --base-url {mock.url} --limit {COUNT} --no-probe"
            with contextlib.redirect_stdout(io.StringIO()):
                assert fimi_main([*words.split(), "--out", "run"]) == 0
            theirs = globals()[f"under_{name}"](mock.url)
        ours = fimi.report("run").results.frame.set_index("task_id")["guarded_reward"].to_dict()
    assert not refused, f"reached for {refused}"
    assert len(ours) == COUNT and {0, 1} <= set(ours.values())
    assert theirs == ours, {
        id: (ours[id], theirs.get(id)) for id in ours if ours[id] != theirs.get(id)
    }
    mean = sum(ours.values()) / COUNT
    print(f"{name}: {COUNT} rewards equal those of `fimi eval` (mean {mean:.3f})")
