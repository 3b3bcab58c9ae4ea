"""A secret is planted in every place that takes one, and sought in all that commands write."""

import json
import lzma
import pickle

import nbformat
import orjson
import pytest
from support.server import Response, serve

from fimi_banking.chat.client import ChatClient
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import Request, run_sync
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline import reproduce, roles
from fimi_banking.pipeline.measure import evaluate_on
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.runs.manifest import Manifest
from fimi_banking.settings.profiles import Profile, load_profile
from fimi_banking.settings.secrets import Address, hide_fields

MARK = "pLaNt"
EXTRA = {
    "hf_token": f"{MARK}-hub",
    "api_key": f"{MARK}-body",
    "extra_headers": {"x-token": f"Bearer {MARK}-header"},
    "fallbacks": [{"api_base": f"http://me:{MARK}-list@127.0.0.1/v1", "Password": f"{MARK}-9"}],
    "top_k": 20,
}
URL_SETTINGS = [key for key in Profile(name="").flat() if "url" in key]


def planted(url):
    return url.replace("//", f"//me:{MARK}-user@") + f"?key={MARK}-query"


def leaks(folder, *outcomes):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    data = {p: (lzma.open if p.suffix == ".xz" else open)(p, "rb") for p in files}
    found = []
    for path, file in data.items():
        with file:
            found += [path] * (MARK.encode() in file.read())
    return found + [text for each in outcomes for text in each[1:] if MARK in text]


@pytest.mark.parametrize("command", ["eval", "conduct eval", "indic eval --cases examples"])
def test_a_server_that_echoes_every_secret_gets_none_stored(fimi, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEST_KEY", f"{MARK}-13chars")

    def echo(body):
        sent = {key: body[key] for key in EXTRA}
        text = f"{sent} {server.headers[-1]['Authorization']} {server.targets[-1]} {MARK}-user"
        if body["model"] == "j" or len(server.targets) == 1:
            return Response(400, {"error": {"message": text}})
        if len(server.requests) % 2:
            return text
        return Message("assistant", "", (ToolCall.of("x", {"a": text}),), reasoning=text)

    with serve(echo) as server:
        words = [*command.split(), "--limit", 4, "--trials", 1, "--concurrency", 1]
        for role, name in ("", "m"), ("judge-", "j"):
            words += [f"--{role}model", name, f"--{role}base-url", planted(server.url)]
            words += [f"--{role}api-key-env", "TEST_KEY", f"--{role}extra-body", json.dumps(EXTRA)]
        run = tmp_path / "run"
        refused = fimi(*words, "--out", run)
        server.targets.clear()
        played = fimi(*words, "--out", run, "--no-probe", "--json")
    page = fimi("report", run, "--html", tmp_path / "page.html")
    assert (refused.status, played.status) == (2, 1) and (tmp_path / "page.html").exists()
    assert all({key: body[key] for key in EXTRA} == EXTRA for body in server.requests)
    for log in "trajectories", "outages":
        assert "[hidden]" in (run / f"{log}.jsonl").read_text()
    assert leaks(tmp_path, refused, played, page) == []


STAGE = """
from fimi_banking.chat.model import run_sync
from fimi_banking.chat.preflight import probe
from fimi_banking.pipeline import roles
from fimi_banking.pipeline.workspace import Workspace

profile = Workspace.open(out).profile
run_sync(probe(roles.served(profile.judge), tools=False))
profile, profile.flat(), profile.grpo.model_dump()
"""


def test_a_stage_reaches_a_profile_s_urls_and_stores_none_whole(fimi, tmp_path, monkeypatch):
    cells = [nbformat.v4.new_code_cell(text) for text in ('out = ""', STAGE)]
    cells[0].metadata["tags"] = ["parameters"]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "python3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "corpus.ipynb"
    )
    monkeypatch.setattr(reproduce, "notebooks", lambda kind: tmp_path)
    verdicts = [{"number": number, "upheld": True} for number in range(1, 9)]
    with serve(lambda body: json.dumps({"verdicts": verdicts})) as server:
        settings = [f"{key}={planted(server.url)}" for key in URL_SETTINGS]
        profile = load_profile("smoke", [*settings, "judge.model=j", "evaluation.tasks=2"])
        workspace = Workspace.create(tmp_path / "work", profile)
        next(job for job in reproduce.stages(workspace) if job.name == "corpus").run()
        assert server.targets == [f"/v1/chat/completions?key={MARK}-query"]
        assert server.headers[0]["Authorization"].startswith("Basic ")
        profile, run = workspace.arm("lapsed_base")[1], workspace.runs / "base"
        evaluate_on("heldout", profile, roles.served(profile.judge), run, {"all": profile.flat()})
    assert len(URL_SETTINGS) == 4 and len(set(server.targets)) == 1
    (tmp_path / "training_args.bin").write_bytes(pickle.dumps(profile.grpo))
    (tmp_path / "recipe.json").write_bytes(orjson.dumps(profile.model_dump()))
    page = fimi("report", run, "--html", tmp_path / "page.html", "--pack", tmp_path / "packed")
    assert page.status == 0 and leaks(tmp_path, page) == []


def test_a_variable_gives_credentials_to_the_stored_address_only(tmp_path, monkeypatch):
    Workspace.create(tmp_path, load_profile("smoke", ["judge.url=http://127.0.0.1:1/v1"]))
    monkeypatch.setenv("FIMI_JUDGE_URL", planted("http://127.0.0.1:2/v1"))
    assert not any(Workspace.open(tmp_path).profile.judge.url.secrets())


def test_what_the_last_release_stored_whole_opens_and_is_not_copied(tmp_path):
    url = planted("http://127.0.0.1:1/v1")
    stored = {"version": 1, "name": "old", "settings": {"judge.url": url}}
    (tmp_path / "profile.json").write_text(json.dumps(stored))
    profile = Workspace.open(tmp_path).profile
    assert profile.judge.url.whole.get_secret_value() == url
    Workspace.create(tmp_path, profile)
    (tmp_path / "manifest.json").write_text(Manifest(benchmark="bank", notes=stored).to_json())
    assert leaks(tmp_path) == []


@pytest.mark.parametrize(
    "setting",
    [
        f"judge.url {planted('http://127.0.0.1:1/v1')}",
        f"judge.key_variable=sk-{MARK}-0123456789",
        f"judge.key_variable=hf_{MARK}0123456789",
        f"grpo.vllm_url=me:{MARK}@127.0.0.1",
        f"study.lapsed_settings=judge.url={planted('http://127.0.0.1:1/v1')}",
    ],
)
def test_a_misplaced_secret_is_refused_without_being_repeated(setting, tmp_path):
    (tmp_path / "settings.ini").write_text(f"[smoke]\n{setting}\n")
    for source in {"overrides": [setting]}, {"file": tmp_path / "settings.ini"}:
        with pytest.raises(InputError) as refusal:
            load_profile("smoke", **source)
        assert MARK.lower() not in str(refusal.value).lower()


@pytest.mark.parametrize(
    "url",
    [
        f"http://{MARK}@127.0.0.1/v1",
        f"http://me:{MARK}/x@127.0.0.1/v1",
        f"http://me:12/{MARK}@127.0.0.1/v1",
        f"http://me:{MARK}#@127.0.0.1/v1",
        f"http://127.0.0.1/v1?a=b@{MARK}",
        f"http://127.0.0.1/sk-{MARK}0123/v1",
        f"http://127.0.0.1/v1;key={MARK}",
        f"me:{MARK}@127.0.0.1/v1",
    ],
)
def test_no_spelling_of_a_url_shows_its_secret(url):
    assert MARK not in f"{Address(url)} {Address(url)!r} {vars(Address(url))}"


def test_settings_and_placeholder_keys_are_left_alone(monkeypatch):
    fields = {"max_tokens": 5, "stop_token_ids": [1], "eos_token": "</s>", "author": "me"}
    assert hide_fields(fields, []) == fields
    monkeypatch.setenv("TEST_KEY", "password")

    async def ask(client):
        try:
            return await client.complete(Request([Message("user", "Hi")]))
        finally:
            await client.aclose()

    with serve(lambda body: "Never share your password.") as server:
        reply = run_sync(ask(ChatClient("m", server.url, api_key_env="TEST_KEY")))
    assert reply.message.content == "Never share your password."
