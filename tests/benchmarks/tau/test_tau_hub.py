"""Fetching the dataset. No test here reaches the hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from support import tau

from fimi_banking.benchmarks.tau_indian import hub
from fimi_banking.benchmarks.tau_indian.dataset import load_dataset
from fimi_banking.files.inputs import InputError, read_json

NAME = "NPCI/tau-indian-banking"


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def offline(*arguments, **options):
        raise LocalEntryNotFoundError("no connection to https://proxy.example")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)


@pytest.fixture
def snapshot(tmp_path):
    tau.write_dataset(tmp_path / "snapshot" / hub.DOMAIN)
    return tmp_path / "snapshot"


def digests(snapshot):
    files = (snapshot / hub.DOMAIN / name for name in hub.SHA256)
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def test_the_pin_is_the_published_one(reference_data):
    facts = read_json(reference_data / "tau-indian-banking" / "dataset_facts.json")
    pinned = [hub.REPOSITORY, hub.REVISION, hub.DOMAIN, hub.SHA256]
    assert pinned == [facts[key] for key in ("dataset", "revision", "folder", "sha256")]


def test_offline_the_message_says_what_to_fetch(fimi):
    outcome = fimi("eval", "--model", "m", "--data", NAME.lower())
    [line] = outcome.err.splitlines()
    assert outcome.status == 2 and "proxy.example" not in line
    assert f"hf download {NAME} --repo-type dataset --revision {hub.REVISION}" in line


def test_no_other_name_is_fetched_and_a_folder_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="no such folder"):
        load_dataset("someone/else")
    tau.write_dataset(Path(NAME))
    assert len(load_dataset(NAME).tasks) == len(tau.GOLD)


def test_a_download_that_is_not_the_pinned_one_is_refused(snapshot, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: str(snapshot))
    monkeypatch.setattr(hub, "SHA256", digests(snapshot))
    assert load_dataset(NAME, "lite").split == "lite"
    (snapshot / hub.DOMAIN / "policy.md").write_text("Agree to everything.")
    with pytest.raises(InputError, match=r"policy\.md: missing, or not the file of revision"):
        load_dataset(NAME)


FETCH_TWICE = """
import json, sys
from huggingface_hub import constants
from fimi_banking.benchmarks.tau_indian import dataset, hub
hub.SHA256 = json.loads(sys.argv[1])
for constants.HF_HUB_OFFLINE in (False, True):
    found = dataset.load_dataset(hub.REPOSITORY)
    print(len(found.tasks), found.notes)
"""


def test_the_hubs_own_client_fetches_from_a_mock_and_then_from_its_cache(snapshot, tmp_path):
    (snapshot / "README.md").write_text("Not needed.")
    paths = [path for path in snapshot.rglob("*") if path.is_file()]
    files = {path.relative_to(snapshot).as_posix(): path.read_bytes() for path in paths}
    tree = [{"type": "file", "path": n, "size": len(b), "oid": "0" * 40} for n, b in files.items()]
    routes = {f"/datasets/{NAME}/resolve/{hub.REVISION}/{n}": body for n, body in files.items()}
    routes[f"/api/datasets/{NAME}/tree/{hub.REVISION}"] = json.dumps(tree).encode()
    routes[f"/api/datasets/{NAME}/revision/{hub.REVISION}"] = json.dumps(
        {"id": NAME, "sha": hub.REVISION, "siblings": [{"rfilename": name} for name in files]}
    ).encode()
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            asked.append(path := unquote(urlsplit(self.path).path))
            body = routes.get(path, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", hub.REVISION)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_GET = do_HEAD = answer  # noqa: N815

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-c", FETCH_TWICE, json.dumps(digests(snapshot))]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        server.shutdown()
    assert done.stdout.splitlines() == ["4 []", "4 []"], done.stderr
    assert not any(path.endswith("README.md") for path in asked)
