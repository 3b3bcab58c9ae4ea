"""A version changes with behaviour, and with nothing else."""

import pytest

import fimi_banking.stats
from fimi_banking.files.versions import version_of

CODE = '''"""Fees."""
# %% fees.ipynb #3e2d3784
__all__ = ["fee"]
def fee(amount, waived=None):
    """Return the fee."""
    return f"₹{amount * 0.01:>{9}.2f}" if not waived else ""
'''


def version(tmp_path, text, name="fees.py"):
    path = tmp_path / str(len(list(tmp_path.iterdir()))) / name
    path.parent.mkdir()
    path.write_bytes(text.encode())
    return version_of(path.parent)


@pytest.mark.parametrize(
    ("old", "new"),
    [("3e2d3784", "0"), ("the fee.", "it."), ('["fee"]', "[]"), ("\n", "\r\n"), (" * ", "*")],
)
def test_what_is_not_behaviour_changes_nothing(tmp_path, old, new):
    assert version(tmp_path, CODE) == version(tmp_path, CODE.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [("0.01", "0.02"), ("₹", "Rs"), ("=None", "=0"), ("not ", ""), ('else ""', "else None")],
)
def test_behaviour_changes_the_version(tmp_path, old, new):
    assert version(tmp_path, CODE) != version(tmp_path, CODE.replace(old, new))


def test_every_python_gives_the_same_version(tmp_path):
    assert version(tmp_path, CODE) == "e961839f5cfc"


def test_data_counts_by_content_but_not_line_ends(tmp_path):
    first, same, other = (version(tmp_path, t, "a.md") for t in ("a\nb", "a\r\nb", "a\nc"))
    assert first == same != other


def test_a_package_is_itself_or_its_name():
    assert version_of(fimi_banking.stats) == version_of("fimi_banking.stats")
    assert version_of(fimi_banking.stats) != version_of("fimi_banking.stats.passes")
    with pytest.raises(ModuleNotFoundError, match="nothing"):
        version_of("fimi_banking.stats.nothing")
