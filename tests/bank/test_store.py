import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.database import Database
from fimi_banking.bank.example import example_customer
from fimi_banking.bank.rates import DATA
from fimi_banking.bank.setup import BankSetup, default_setup
from fimi_banking.bank.store import Store
from fimi_banking.files.inputs import InputError

ME = "CUST_0000AAAA"
FD = {"principal_amount": 100_000, "tenure_months": 12, "source_account": "SB1000000001"}
RATES = (DATA / "rates.json").read_text(encoding="utf-8")


@pytest.fixture
def path(tmp_path):
    with Store(tmp_path / "new folder?" / "bank.sqlite") as store:
        store.add(Database.from_file(DATA / "example_db.json"))
    return tmp_path / "new folder?" / "bank.sqlite"


def test_calls_are_stored_and_views_are_private(path):
    with Store(path) as store:
        assert store.view(ME).call("create_fd", FD) == store.call(ME, "create_fd", FD)
        assert store.call("' OR ''='", "create_fd", FD).data["error_code"] == "CUSTOMER_NOT_FOUND"
    with Store(path) as store:
        assert store.add(Database.from_file(DATA / "example_db.json")) == 0
        assert store.view(ME).snapshot()["accounts"]["SB1000000001"]["available_balance"] == 150_000


def test_ids_are_unique_across_customers_and_a_failure_uses_none():
    with Store() as store:
        holder = {"deposits": {"FD279089": {}}}
        store.add(Database({"a": example_customer(), "b": example_customer(), "c": holder}, "b"))
        assert store.customers() == ["b", "a", "c"]
        assert not store.call("a", "create_fd", FD | {"principal_amount": 10**6}).ok
        assert [store.call(k, "create_fd", FD).data["deposit_id"] for k in "ab"] == [
            "FD279090",
            "FD279091",
        ]
        store.act("a", "add_funds", {"account_id": "SB1000000001", "amount": 10**6})
        large = FD | {"principal_amount": 10**6}
        assert store.view("a").call("create_fd", large) == store.call("a", "create_fd", large)


def test_the_work_of_a_call_does_not_grow_with_the_store():
    def instructions(size):
        with Store() as store:
            others = {f"C{n}": {"accounts": {f"SB{n:010}": {}}} for n in range(size)}
            store.add(Database(others | {ME: example_customer()}, "C0"))
            executed = []
            store._connection.set_progress_handler(lambda: executed.append(1), 1)
            assert store.view(ME).call("create_fd", FD).ok and store.call(ME, "create_fd", FD).ok
            return len(executed)

    assert instructions(5000) == instructions(5) > 0


def test_separate_connections_cannot_spend_the_same_rupee(path):
    def book(_):
        with Store(path) as store:
            return store.call(ME, "create_fd", FD | {"principal_amount": 30_000}).ok

    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(book, range(20))) == 8


def test_a_locked_or_full_store_says_so_and_loses_nothing(path):
    with Store(path, patience=0.01) as store, closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert store.call(ME, "create_fd", FD).data["retriable"] is True
        other.rollback()
        store._connection.execute("PRAGMA max_page_count = 1")
        full = store.call(ME, "raise_request", {"description": "अ" * 4000})
        assert "full" in full.data["error_message"]
        assert store.view(ME).snapshot() == example_customer()
        store._connection.execute("PRAGMA max_page_count = 1000")
        assert store.call(ME, "create_fd", FD).ok


@pytest.mark.parametrize(
    ("statement", "cause"),
    [("PRAGMA user_version = 2", "newer"), ("PRAGMA application_id = 0", "another program")],
)
def test_other_databases_are_refused_untouched(path, statement, cause):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute(statement)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        Store(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([], "JSON object"),
        ({"customers": {}}, "customers"),
        ({"customers": {"C": []}}, "customers.C: Input should be a valid dictionary$"),
        ({"customers": {"C": {"mandates": {}}}}, "C.mandates"),
        ({"customers": {"C": {"accounts": {"A": {"hold_amount": -1}}}}}, "A.hold_amount"),
        ({"customers": {"C": {"deposits": {"D": {"kind": "FD"}}}}}, "D.FD.rate"),
        ({"customers": {"C1": {}}, "active_customer": "C2"}, "active_customer"),
    ],
)
def test_a_bad_db_json_is_explained(tmp_path, content, cause):
    (tmp_path / "db.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"db.json: .*{cause}"):
        Database.from_file(tmp_path / "db.json")


def test_a_bank_brings_its_own_folder(tmp_path):
    fingerprints = {default_setup().fingerprint()}
    (tmp_path / "KB").mkdir()
    files = {
        "KB/lockers.md": "# Lockers\n\n## Rent\n\nA small locker costs ₹1,234 a year.\n",
        "Policy.md": "Be brief.\n",
        "rates.json": RATES.replace('"rate": 6.8', '"rate": 9.9'),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        fingerprints.add(BankSetup.from_folder(tmp_path).fingerprint())
    bank = Bank.for_customer(example_customer(), BankSetup.from_folder(tmp_path))
    assert len(fingerprints) == 4 and bank.setup.policy == "Be brief."
    assert bank.call("create_fd", FD).data["rate"] == 9.9
    assert "1,234" in bank.call("search_knowledge_base", {"query": "locker rent"}).text


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2, "new": 0', "newer"),
        ('"rate": 4.5', '"rate": "4.5%"', "deposits.fd.slabs.0.rate"),
        ('"max_months": 3,', '"max_months": 4,', "deposits.fd: slabs must ascend"),
        ('"gst_percent"', '"gst"', "gst_percent"),
        ('"18": 4600, ', "", "gold_per_gram"),
    ],
)
def test_bad_rate_cards_are_explained(tmp_path, old, new, cause):
    (tmp_path / "rates.json").write_text(RATES.replace(old, new))
    with pytest.raises(InputError, match=f"rates.json: .*{cause}"):
        BankSetup.from_folder(tmp_path)


def test_keywords_in_a_db_json_may_be_in_any_case():
    record = example_customer()
    record["cards"]["CARD10001"]["status"] = "Blocked "
    record["deposits"]["FD100001"]["status"] = "closed"
    bank = Bank.for_customer(Database.from_dict({"customers": {ME: record}}).customers[ME])
    assert not bank.call("toggle_card_freeze", {"card_id": "CARD10001", "state": "unfreeze"}).ok
    assert not bank.call("close_deposit", {"deposit_id": "FD100001"}).ok


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"2026-07-09"', '"09/07/2026"', "transactions.1.date"),
        ('"credit"', '"CR"', "transactions.0.direction"),
        ('"senior_citizen": false', '"senior_citizen": "false"', "senior_citizen"),
    ],
)
def test_a_value_that_would_be_misread_is_refused(old, new, field):
    text = (DATA / "example_db.json").read_text(encoding="utf-8").replace(old, new)
    with pytest.raises(InputError, match=field):
        Database.from_dict(json.loads(text))
