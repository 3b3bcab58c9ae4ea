import errno
import json
import lzma
import os
import random

import pytest

from fimi_banking.chat.messages import Message
from fimi_banking.chat.trajectory import Trajectory
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.manifest import Manifest
from fimi_banking.runs.packing import pack
from fimi_banking.runs.records import Run, RunWriter

TASKS = [{"id": f"task-{number}", "amount": number} for number in range(4)]
MODEL = {"model": "base", "temperature": 0.7, "base_url": "http://127.0.0.1:1/v1"}
PLAN = {"benchmark": "example", "trials": 2, "config": {"model": MODEL}}


def played(task_id, trial):
    return Trajectory(task_id, trial, (Message("user", f"₹{trial}\u2028 on {task_id}"),), "stop")


def finish(folder, order=0, **plan):
    with RunWriter(folder, Manifest(**PLAN | plan), TASKS) as writer:
        pending = writer.pending()
        random.Random(order).shuffle(pending)
        for key in pending:
            writer.add_trajectory(played(*key))
            if plan.get("judged"):
                writer.add_verdicts(*key, [{"upheld": key[1] == 0}])
    return writer.run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_a_log_cut_at_any_byte_resumes_to_the_same_run(tmp_path):
    run = finish(tmp_path)
    expected, log = list(run.trials()), run.path("trajectories")
    whole = log.read_bytes()
    last_line = whole.rindex(b"\n", 0, -1)
    for size in [0, 1, *range(last_line - 2, len(whole), 5), len(whole) - 1]:
        log.write_bytes(whole[:size])
        kept = whole[: size + 1].count(b"\n")
        assert sum(trial.complete for trial in run.trials()) == kept == 8 - run.incomplete()
        assert list(finish(tmp_path).trials()) == expected
        assert len(log.read_bytes().splitlines()) == 8


def test_a_full_disk_keeps_every_whole_record(tmp_path, monkeypatch):
    room, write = [900], os.write

    def limited(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = write(descriptor, data[: room[0]])
        room[0] -= written
        return written

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*can resume"):
        patch.setattr(os, "write", limited)
        finish(tmp_path / "run")
    run = Run.load(tmp_path / "run")
    assert 0 < run.incomplete() < 8
    assert run.path("trajectories").read_bytes().endswith(b"}\n")
    assert list(finish(tmp_path / "run").trials()) == list(finish(tmp_path / "clean").trials())


def test_a_start_that_was_killed_is_taken_up_again(tmp_path):
    (tmp_path / ".tasks.partial").write_text('{"id":"tas')
    finish(tmp_path)
    (tmp_path / "tasks.jsonl").unlink()
    assert list(finish(tmp_path).tasks()) == TASKS


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"config": {"model": MODEL | {"model": "grpo"}}}, r'model.model \("base" against "grpo"'),
        ({"config": {"model": MODEL | {"temperature": 0}}}, "model.temperature"),
        ({"config": {"model": MODEL, "judge": {"name": "llm"}}}, "judge"),
        ({"trials": 3}, r"trials \(2 against 3"),
        ({"seed": 1}, "seed"),
    ],
)
def test_a_changed_configuration_is_named_and_nothing_is_written(tmp_path, change, named):
    finish(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match=named):
        finish(tmp_path, **change)
    assert contents(tmp_path) == before


def test_changed_tasks_are_refused_but_their_order_url_and_label_are_free(tmp_path):
    finish(tmp_path)
    with pytest.raises(InputError, match="tasks"):
        RunWriter(tmp_path, Manifest(**PLAN), [*TASKS[:3], TASKS[3] | {"amount": 9}])
    moved = {"config": {"model": MODEL | {"base_url": "http://127.0.0.1:2/v1"}}, "label": "new"}
    with RunWriter(tmp_path, Manifest(**PLAN | moved), reversed(TASKS)) as writer:
        assert writer.pending() == []


def test_a_second_writer_is_refused_until_the_first_closes(tmp_path):
    with RunWriter(tmp_path, Manifest(**PLAN), TASKS), pytest.raises(InputError, match="another"):
        finish(tmp_path)
    assert finish(tmp_path).incomplete() == 0


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "tasks.jsonl"])
def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path, name):
    run = finish(tmp_path / "run")
    (folder := tmp_path / "mine").mkdir()
    (folder / name).write_text("{}")
    for attempt in finish, lambda out: pack(run, out):
        for out in folder, folder / name:
            with pytest.raises(InputError, match=r"not a|new or empty"):
                attempt(out)
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [(name, "{}")]


def test_the_manifest_holds_no_key_or_path_and_still_tells_checkpoints_apart(tmp_path):
    def config(path):
        return {"model": {"model": path, "extra": [{"api_key": "sk-secret"}], "max_tokens": 9}}

    run = finish(tmp_path, config=config("/home/me/a/final"), notes={"data": tmp_path / "tau"})
    text = (tmp_path / "manifest.json").read_text()
    assert "sk-secret" not in text and "/" not in text
    assert run.manifest.config["model"]["max_tokens"] == 9
    with pytest.raises(InputError, match="final@"):
        finish(tmp_path, config=config("/home/me/b/final"))


def test_a_newer_format_is_refused(tmp_path):
    finish(tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(InputError, match="version 2 needs a newer"):
        Run.load(tmp_path)


@pytest.mark.parametrize(
    ("log", "damage", "message"),
    [
        ("trajectories", lambda lines: [*lines, lines[0]], "line 9: .* stored twice"),
        ("trajectories", lambda lines: [lines[0][:20], *lines[1:]], "line 1: not a JSON object"),
        ("trajectories", lambda lines: [b'{"task_id":"x","trial":0}'], "not in the run's plan"),
        ("trajectories", lambda lines: [b'{"task_id":"task-0","trial":0}'], "lacks 'messages'"),
        ("trajectories", lambda lines: [b"\r".join(lines)], "not CR"),
        ("trajectories", lambda lines: [lines[0].replace(b"user", b"User")], "role 'User'"),
        ("tasks", lambda lines: lines[1:], "altered"),
    ],
)
def test_damage_that_no_crash_causes_is_an_error(tmp_path, log, damage, message):
    run = finish(tmp_path)
    run.path(log).write_bytes(b"\n".join(damage(run.path(log).read_bytes().splitlines())) + b"\n")
    with pytest.raises(InputError, match=message):
        list(run.trials())


def test_a_run_saved_by_a_windows_editor_reads_and_resumes_the_same(tmp_path):
    expected = list(finish(tmp_path).trials())
    for path in tmp_path.glob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().strip().replace(b"\n", b"\r\n\r\n"))
    assert list(Run.load(tmp_path).trials()) == expected == list(finish(tmp_path).trials())


def test_packing_gives_the_same_bytes_whatever_the_order_and_outages(tmp_path):
    with RunWriter(tmp_path / "b", Manifest(**PLAN, judged=True), TASKS) as writer:
        writer.add_outage("task-1", 0, "play", "HTTP 503")
    first, second = (finish(tmp_path / name, ord(name), judged=True) for name in "ab")
    assert contents(first.folder) != contents(second.folder)
    packed = pack(first, tmp_path / "packed-a")
    assert contents(packed.folder) == contents(pack(second, tmp_path / "packed-b").folder)
    assert list(packed.trials()) == list(first.trials())
    assert contents(pack(packed, tmp_path / "packed-b").folder) == contents(packed.folder)
    with pytest.raises(InputError, match="read-only"):
        finish(packed.folder, judged=True)


def test_sibling_runs_share_their_tasks_and_keep_their_own_logs(tmp_path):
    for name in "ab":
        finish(tmp_path / name)
        with RunWriter(tmp_path / name, Manifest(**PLAN), TASKS) as writer:
            writer.add("training", {"step": 1, "run": name})
        packed = pack(writer.run, tmp_path / "records" / name, share_tasks=True)
        assert list(packed.tasks()) == TASKS
        assert list(packed.log("training")) == [{"step": 1, "run": name}]
    [shared] = (tmp_path / "records").rglob("tasks*")
    shared.unlink()
    with pytest.raises(InputError, match=f"{shared.name}: missing"):
        list(packed.trials())


def test_an_unfinished_run_is_not_packed(tmp_path):
    RunWriter(tmp_path / "run", Manifest(**PLAN), TASKS).close()
    with pytest.raises(InputError, match="8 trials are incomplete"):
        pack(Run.load(tmp_path / "run"), tmp_path / "packed")


def replacing(old, new):
    return lambda data: lzma.compress(lzma.decompress(data).replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "alter"),
    [
        ("trajectories.jsonl.xz", replacing(b"on task", b"on mask")),
        ("trajectories.jsonl.xz", lambda data: data[:-40]),
        ("verdicts.jsonl.xz", replacing(b"false", b"true")),
        ("tasks.jsonl.xz", replacing(b'"amount":1', b'"amount":7')),
        ("manifest.json", lambda data: data.replace(b'"base"', b'"grpo"')),
    ],
)
def test_an_altered_packed_run_stops_with_the_name_of_the_file(tmp_path, name, alter):
    path = pack(finish(tmp_path / "run", judged=True), tmp_path / "packed").folder / name
    path.write_bytes(alter(path.read_bytes()))
    with pytest.raises(InputError, match=f"{name}: altered"):
        list(Run.load(path.parent).trials())


def test_hidden_files_do_not_make_a_folder_someone_elses(tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert finish(tmp_path).incomplete() == 0
