"""A long evaluation under everything that can interrupt it."""

import json
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

from pandas.testing import assert_frame_equal
from support.assistants import Follower
from support.server import DROP, Response, serve

from fimi_banking.corpus.splits import load_split
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.records import Run

FAMILIES = "balance,deposit_rates,freeze_card"
FAILURES = [500, 502, 503, Response(429, "slow down", {"Retry-After": "0"}), DROP]


def test_1000_episodes_survive_failing_requests_three_kills_and_a_dead_server(tmp_path, fimi):
    tasks = load_split("heldout", families=FAMILIES, limit=250)
    follower, chance, requests = Follower(tasks, slips=15), random.Random(0), Counter()
    out = tmp_path / "run"
    log = out / "trajectories.jsonl"

    def flaky(body):
        failed = chance.random() < 0.2
        requests[failed] += 1
        return chance.choice(FAILURES) if failed else follower.handle(body)

    def command(server):
        words = f"eval --model test-model --families {FAMILIES} --limit 250 --trials 4 --json"
        return [*words.split(), "--backoff", "0", "--retries", "12", "--base-url", server.url]

    def stored():
        return log.read_bytes().count(b"\n") if log.exists() else 0

    @contextmanager
    def evaluating(episodes):
        """Yield the evaluating process and the server's stop once enough is stored."""
        with ExitStack() as serving:
            server = serving.enter_context(serve(flaky, record=False))
            main = "import sys; from fimi_banking.cli.main import main; sys.exit(main())"
            words = [sys.executable, "-c", main, *command(server), "--out", out]
            with subprocess.Popen(words, stdout=subprocess.DEVNULL) as process:
                try:
                    while stored() < episodes:
                        assert process.poll() is None
                        time.sleep(0.05)
                    yield process, serving.close
                finally:
                    process.kill()

    for episodes in 100, 300, 500:
        with evaluating(episodes) as (process, _):
            process.kill()
            assert process.wait() == -signal.SIGKILL
        with log.open("ab") as file:
            file.write(b'{"task_id":"balance')  # The kill may land inside a write.
    with evaluating(max(700, stored() + 1)) as (process, stop_server):
        stop_server()
        assert process.wait() == 1
    assert 0 < Run.load(out).incomplete() <= 300

    with serve(flaky, record=False) as server:
        last = fimi(*command(server), "--out", out, "--concurrency", "8")
    report = json.loads(last.out)
    assert (last.status, report["planned"], report["incomplete"], stored()) == (0, 1000, 0, 1000)
    assert 0.17 < requests[True] / requests.total() < 0.23

    clean = evaluate(tasks, follower.model(), tmp_path / "clean", trials=4)
    tokens = ["prompt_tokens", "completion_tokens"]  # Only a server counts them.
    scores = [run.results().frame.drop(columns=tokens) for run in (Run.load(out), clean)]
    assert_frame_equal(*scores, check_exact=True)
    assert 0.5 < report["pass_rate"] == scores[1]["passed"].mean() < 0.95
