import gzip

import pytest

from fimi_banking.files.inputs import (
    InputError,
    parse_json,
    read_json,
    read_jsonl,
    read_table,
    read_text,
    write_atomically,
)


def saved(tmp_path, data, name="file"):
    path = tmp_path / name
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom", "₹5\r\nok\r\n".encode("utf-8-sig")),
        ("cr", "₹5\rok\r"),
        ("file.GZ", gzip.compress("₹5\nok\n".encode(), mtime=0)),
    ],
    ids=["bom", "cr", "gzip"],
)
def test_text_is_the_same_however_it_was_saved(tmp_path, name, data):
    assert read_text(saved(tmp_path, data, name)) == "₹5\nok\n"


UNREADABLE = {
    "latin-1": (b"\xef\xbb\xbfok\n\xe9", "line 2 is not UTF-8"),
    "utf-16": ("ok".encode("utf-16"), "save the file as UTF-8"),
    "unmarked utf-16": ("ok".encode("utf-16-le"), "save the file as UTF-8"),
    "large.gz": (gzip.compress(b"0" * 2000, mtime=0), "larger than the limit"),
    "cut.gz": (gzip.compress(b"cut short", mtime=0)[:-6], "cannot be read"),
    "plain.gz": (b"plain", "Not a gzipped file"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_text_names_its_cause(tmp_path, name):
    data, cause = UNREADABLE[name]
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_text(saved(tmp_path, data, name), max_bytes=1000)


def test_a_key_that_stands_twice_is_named(tmp_path):
    assert read_json(saved(tmp_path, '[{"rate": 7}, {"rate": 8}]'))[1] == {"rate": 8}
    with pytest.raises(InputError, match="file: the key 'rate' appears twice"):
        read_json(saved(tmp_path, '{"fd": {"rate": 7, "months": 12, "rate": 8}}'))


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
    [
        ("id\na", "no header row"),
        ("label,Label\n1,2", "twice"),
        ("label\n1,2", "line 2: more"),
        ('label,note\n1,"open\n2,\n3,', "line 2: a quoted cell"),
        ('label,note\n1,"two\nlines"\n2,"open\n3,"shut"', "line 4: a quoted cell"),
        ('"Title\nlabel\n1"', "line 2: the header is inside a quote"),
        ("1,a\nlabel,id\n2,b", "line 1: a row above the header"),
    ],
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
