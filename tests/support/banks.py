"""Folders with a bank of one's own."""

import json

from fimi_banking.bank.rates import DATA
from fimi_banking.bank.setup import BankSetup

POLICY = (DATA / "policy.md").read_text("utf-8")


def rates_with(changes):
    """Return the text of our rates.json, with other values at some dotted paths."""
    rates = json.loads((DATA / "rates.json").read_text("utf-8"))
    for path, value in changes.items():
        *parents, last = (int(p) if len(p) == 1 else p for p in path.split("."))
        place = rates
        for parent in parents:
            place = place[parent]
        place[last] = value
    return json.dumps(rates)


def bank_in(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return BankSetup.from_folder(folder)
