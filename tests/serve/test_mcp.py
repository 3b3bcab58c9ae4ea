"""Real MCP clients against `fimi mcp` in a process of its own, on loopback."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.database import Database
from fimi_banking.bank.example import example_customer
from fimi_banking.bank.prompt import system_prompt
from fimi_banking.bank.rates import DATA
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.store import Store
from fimi_banking.corpus.splits import load_split
from fimi_banking.files.inputs import InputError
from fimi_banking.serve.mcp_http import Access, BankApp
from fimi_banking.serve.mcp_server import LOGIN_CONTEXT

FIMI = ["-c", "import sys; from fimi_banking.cli.main import main; sys.exit(main())", "mcp"]
ME, SB, TOKEN = "CUST_0000AAAA", "SB1000000001", "a-token-for-these-tests"
EXAMPLE = DATA / "example_db.json"
FD = {"principal_amount": 4000, "tenure_months": 12, "source_account": SB}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@contextmanager
def http_server(*options):
    command = [sys.executable, *FIMI, "--port", "0", *map(str, options)]
    environment = os.environ | {"FIMI_MCP_TOKEN": TOKEN}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stderr.readline()
            assert "on http://127.0.0.1:" in line and TOKEN not in line, line
            yield process, line.split()[-1]
        finally:
            process.kill()


def http_client(token=TOKEN, **options):
    headers = {"Authorization": f"Bearer {token}", "Accept": "application/json, text/event-stream"}
    return httpx2.AsyncClient(
        headers=headers, timeout=120, trust_env=False, verify=False, **options
    )


def connect(url, http, mode="auto"):
    transport = streamable_http_client(url, http_client=http)
    return Client(transport, mode=mode, validate_tool_results=False)


def test_stdio_works_with_no_options_and_remembers(tmp_path):
    server = StdioServerParameters(command=sys.executable, args=FIMI, cwd=tmp_path)
    direct, toolbox = Bank.for_customer(example_customer()), default_setup().toolbox

    async def session(mode):
        async with Client(server, mode=mode) as client:
            assert client.instructions == system_prompt(direct)
            tools = (await client.list_tools()).tools
            assert [(t.name, t.input_schema, not t.annotations.read_only_hint) for t in tools] == [
                (t.name, t.schema["function"]["parameters"], t.writes) for t in toolbox
            ]
            calls = [
                ("create_fd", FD),
                ("create_fd", {"x": 1}),
                ("add_funds", {}),
                ("show_mandates", None),
            ]
            for name, arguments in calls:
                served, expected = (
                    await client.call_tool(name, arguments),
                    direct.call(name, arguments or {}),
                )
                assert (served.content[0].text, served.is_error) == (expected.text, not expected.ok)
                assert served.structured_content == expected.data
            context = (await client.read_resource(LOGIN_CONTEXT)).contents[0].text
            assert json.loads(context) == direct.login_context()

    asyncio.run(session("legacy"))
    asyncio.run(session("auto"))
    with Store(tmp_path / "out/bank.sqlite") as store:
        assert len(store.customers()) == 101
        assert store.view(ME).snapshot() == direct.snapshot()


def test_ctrl_c_ends_a_stdio_server_whose_input_is_still_open(tmp_path):
    command = [sys.executable, *FIMI, "--customers", EXAMPLE]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        print(json.dumps(PING), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["id"] == 1
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=60) == -signal.SIGINT


def test_a_client_replays_100_gold_chains_like_direct_calls(tmp_path):
    tasks = load_split("deep", limit=100)
    records = {record["customer_id"]: record for record in (json.loads(t.customer) for t in tasks)}
    assert len(records) == 100
    (tmp_path / "db.json").write_text(json.dumps({"customers": records}))

    async def replay(url, store):
        async with http_client() as http:
            for number, (task, key) in enumerate(zip(tasks, records, strict=True)):
                direct, own = Bank.for_customer(task.customer), f"{url[:-4]}/customers/{key}/mcp"
                async with connect(own, http, ("auto", "legacy")[number % 2]) as client:
                    assert client.instructions == system_prompt(direct)
                    for step in task.gold:
                        if step.by == "customer":  # Their app writes to the same file.
                            assert store.act(key, step.name, step.arguments) == direct.act(
                                step.name, step.arguments
                            )
                            continue
                        served = await client.call_tool(step.name, step.parsed())
                        assert served.content[0].text == direct.call(step.name, step.arguments).text
                        assert served.is_error == step.fails
                assert store.view(key).snapshot() == direct.snapshot()

    database = tmp_path / "bank.sqlite"
    with (
        http_server("--db", database, "--customers", tmp_path / "db.json") as (_, url),
        Store(database) as store,
    ):
        asyncio.run(replay(url, store))


def test_twenty_clients_and_a_killed_server_lose_no_write_and_overdraw_nothing(tmp_path):
    options = "--db", tmp_path / "bank.sqlite", "--customers", EXAMPLE
    acknowledged = []

    async def book_until_declined(url, victim=None):
        async with http_client() as http, connect(url, http) as client:
            while not (result := await client.call_tool("create_fd", FD)).is_error:
                acknowledged.append(result.structured_content["deposit_id"])
                if victim and len(acknowledged) == 25:
                    victim.kill()
            return result.structured_content["error_code"]

    async def crowd(urls, victim=None):
        clients = [book_until_declined(urls[n % len(urls)], victim) for n in range(20)]
        return await asyncio.gather(*clients, return_exceptions=True)

    def booked():
        with Store(tmp_path / "bank.sqlite") as store:
            record = store.view(ME).snapshot()
        new = record["deposits"].keys() - example_customer()["deposits"].keys()
        assert len(set(acknowledged)) == len(acknowledged) and set(acknowledged) <= new
        assert record["accounts"][SB]["available_balance"] == 250_000 - 4000 * len(new) >= 0
        assert len(record["accounts"][SB]["transactions"]) == 3 + len(new)
        return len(new)

    with http_server(*options) as (process, url):
        endings = asyncio.run(crowd([url], process))
    assert all(isinstance(ending, BaseException) for ending in endings)
    assert 25 <= booked() < 62
    with http_server(*options) as (_, first), http_server(*options) as (_, second):
        assert asyncio.run(crowd([first, second])) == ["INSUFFICIENT_FUNDS"] * 20
    assert booked() == 62


def status(access, path="/mcp", only=False, token=TOKEN, **request):
    """Send one request to the application in this process, with no socket."""

    async def send(store):
        transport = httpx2.ASGITransport(BankApp(store, ME, access, only))
        async with http_client(token, transport=transport) as http:
            return (
                await http.post(f"http://127.0.0.1{path}", **{"json": PING} | request)
            ).status_code

    with Store() as store:
        store.add(Database({ME: example_customer(), "OTHER": {}}, ME))
        return asyncio.run(send(store))


def test_the_token_is_checked_before_anything_else():
    guarded = Access(token=TOKEN)
    assert status(guarded) == 200
    assert (
        status(guarded, token=TOKEN[:-1]) == status(guarded, "/customers/X/mcp", token="x") == 401
    )
    assert TOKEN not in repr(guarded)


def test_the_url_binds_the_customer():
    assert status(Access(), "/customers/OTHER/mcp") == 200
    assert status(Access(), "/customers/OTHER/mcp", only=True) == 404
    assert status(Access(), "/customers/NOBODY/mcp") == status(Access(), "/") == 404


def test_web_pages_and_huge_requests_are_turned_away():
    assert status(Access(), headers={"Origin": "http://page.example"}) == 403
    assert status(Access(), headers={"Host": "page.example"}) == 421
    assert status(Access(), json=PING | {"params": {"padding": "x" * (1 << 20)}}) == 413


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_beyond_loopback_needs_a_token(host):
    with pytest.raises(InputError, match="FIMI_MCP_TOKEN"):
        Access(host)
    assert Access(host, TOKEN).admits(f"bearer {TOKEN}")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--db", "db.json"], "--customers"),
        (["--db", "."], "SQLite"),
        (["--customers", "missing.json"], "missing.json"),
        (["--customers", EXAMPLE, "--customer", "cust_0000aaaa"], f"did you mean '{ME}'"),
        (["--bank", "nowhere"], "not a folder"),
        (["--port", "70000"], "65,535"),
    ],
)
def test_bad_options_get_one_line(fimi, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    outcome = fimi("mcp", *options)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def test_a_weak_token_or_a_port_in_use_stops_the_start(fimi, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = "mcp", "--customers", EXAMPLE, "--port", taken.getsockname()[1]
        monkeypatch.setenv("FIMI_MCP_TOKEN", "short")
        assert "16 or more" in fimi(*options).err
        monkeypatch.delenv("FIMI_MCP_TOKEN")
        assert "cannot listen" in fimi(*options).err
    assert fimi("mcp", "--list").out == f"{ME}\n"
