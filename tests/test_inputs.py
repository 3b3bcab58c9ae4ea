import gzip

import pytest

from fimi_banking.files.inputs import (
    InputError,
    parse_json,
    read_jsonl,
    read_table,
    read_text,
    write_atomically,
)


def saved(tmp_path, data):
    path = tmp_path / "file"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize(
    "data",
    [
        "₹5\r\nok\r\n".encode("utf-8-sig"),
        "₹5\rok\r".encode("utf-16"),
        gzip.compress("₹5\nok\n".encode(), mtime=0),
    ],
    ids=["bom", "utf-16", "gzip"],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, data):
    assert read_text(saved(tmp_path, data)) == "₹5\nok\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"ok\n\xe9", "line 2 is not UTF-8"),
        (gzip.compress(b"0" * 2000, mtime=0), "larger than the limit"),
        (gzip.compress(b"cut short", mtime=0)[:-6], "cannot be read"),
    ],
    ids=["latin-1", "too large", "truncated"],
)
def test_unreadable_text_names_its_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=cause):
        read_text(saved(tmp_path, data), max_bytes=1000)


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting_is_limited(depth):
    assert parse_json("[" * 100 + "]" * 100, "here")
    with pytest.raises(InputError, match="here"):
        parse_json("[" * depth + "]" * depth, "here")


def test_json_lines_skip_blanks_and_name_the_bad_line(tmp_path):
    lines = read_jsonl(saved(tmp_path, '{"a": "x\u2028y"}\n\n  \n{"a":'))
    assert next(lines) == (1, {"a": "x\u2028y"})
    with pytest.raises(InputError, match="line 4"):
        next(lines)


@pytest.mark.parametrize(
    "text", ["case_id,label\na,1", "My labels\n\nCase ID;Label\n;\na; 1", "LABEL\tcase-id\n1\ta"]
)
def test_tables_as_spreadsheets_save_them(tmp_path, text):
    [(_, row)] = read_table(saved(tmp_path, text), ["case_id", "label"])
    assert row == {"case_id": "a", "label": "1"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [("id\na", "no header row"), ("label,Label\n1,2", "twice"), ("label\n1,2", "line 2: more")],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read_table(saved(tmp_path, text), ["label"])


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = saved(tmp_path, "old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
