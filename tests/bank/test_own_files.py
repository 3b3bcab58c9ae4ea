"""A bank's own files are read as it meant them, or refused by name."""

import hashlib
import json
import shutil

import orjson
import pytest
from support.banks import POLICY, bank_in, rates_with

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.database import Database
from fimi_banking.bank.example import example_customer
from fimi_banking.bank.rates import DATA, Rates, default_rates
from fimi_banking.bank.setup import BankSetup, default_setup
from fimi_banking.bank.wording import statements
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import reference_dialog
from fimi_banking.files.inputs import InputError

FD = {"principal_amount": 10_000, "tenure_months": 12}
PRINTED = [(1, 11, 5.5), (12, 23, 7.5), (24, 60, 7.2)]


def best(setup, query):
    return setup.knowledge.search(query, top_k=1)[0]


def book(setup, **changes):
    bank = Bank.for_customer(example_customer(), setup)
    source = bank.login_context()["linked_accounts"][0]
    return bank.call("create_fd", FD | changes | {"source_account": source})


def fd_slabs(first_key):
    slabs = [{first_key: low, "max_months": high, "rate": rate} for low, high, rate in PRINTED]
    return rates_with({"deposits.fd.slabs": slabs})


def test_the_default_bank_is_that_of_release_98e8e77_but_for_the_order_of_login_ids(monkeypatch):
    monkeypatch.setattr("fimi_banking.bank.bank.sorted", list, raising=False)

    def digest(value):
        return hashlib.sha256(orjson.dumps(value)).hexdigest()[:16]

    setup = default_setup()
    tasks = [task for name in ("heldout", "deep", "unseen") for task in load_split(name, limit=200)]
    dialogs = [[message.to_dict() for message in reference_dialog(task)] for task in tasks]
    assert digest(setup.policy) == "360fdce0cb9d9569"
    assert digest(setup.toolbox.schemas) == "d1ac1e087a80b99c"
    assert setup.knowledge.fingerprint() == "d7bb729f8c25c27f"
    assert digest([task.to_json() for task in tasks]) == "a83b239bda69f9d1"
    assert digest(dialogs) == "03dbfa288f8b7946"  # With every tool result.
    assert setup.fingerprint().startswith("50dc00a7d1b4ec02+")


def test_the_packaged_texts_quote_the_packaged_figures():
    texts = [POLICY, *(passage.text for passage in default_setup().knowledge.loaded.passages)]
    assert [s for s in statements(default_rates()).values() if not any(s in t for t in texts)] == []


def test_a_copy_of_our_files_with_sorted_keys_is_the_same_bank(tmp_path):
    shutil.copytree(DATA / "kb", tmp_path / "kb")
    rates = json.dumps(json.loads(rates_with({})), sort_keys=True)
    setup = bank_in(tmp_path, {"rates.json": rates, "policy.md": POLICY})
    assert setup.fingerprint() == default_setup().fingerprint()


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize(
    ("change", "query", "said"),
    [
        ({"early_closure_penalty": 0.5}, "premature withdrawal penalty", "0.5 percentage points"),
        ({"deposits.fd.slabs.2.rate": 7.75}, "FD rate card", "7.75% for 7 to 12 months"),
        ({"senior_bonus": 0.75}, "senior citizen rate extra", "extra 0.75 percentage"),
        ({"loans.home_loan.slabs.1.rate": 9}, "home loan rates", "9% from ₹30,00,000"),
        ({"loans.gold_loan.foreclosure_percent": 1}, "foreclosure charges", "gold loan 1%"),
        ({"loans.home_loan.foreclosure_percent": 3}, "foreclosure charges", "charge of 3%"),
        ({"gold_ltv_percent": 60}, "lend against gold", "up to 60%"),
        ({"limits.fd_minimum": 50_000}, "minimum FD", "The minimum FD is ₹50,000."),
    ],
)
def test_the_documents_follow_the_rates(tmp_path, copied, change, query, said):
    if copied:
        shutil.copytree(DATA / "kb", tmp_path / "kb")
    assert said in best(bank_in(tmp_path, {"rates.json": rates_with(change)}), query)["text"]


def test_a_limit_reaches_the_policy_the_tool_and_a_banks_own_document(tmp_path):
    limits = {"fd_minimum": 10_000, "fd_maximum": 20_000, "debit_card_daily": 75_000}
    own = "## Size\nAn FD starts at {{ limits.fd_minimum }}."
    setup = bank_in(tmp_path, {"rates.json": rates_with({"limits": limits}), "kb/fd.md": own})
    assert "The minimum FD is ₹10,000. The maximum FD is ₹20,000." in setup.policy
    assert "at most ₹75,000" in setup.policy and "2,00,000" not in setup.policy
    assert setup.origin.reworded == ()
    assert best(setup, "FD size")["text"] == "An FD starts at ₹10,000."
    booked = [book(setup, principal_amount=n).ok for n in (9_999, 10_000, 20_000, 20_001)]
    assert booked == [False, True, True, False]
    assert Rates.model_validate_json(setup.rates.model_dump_json()) == setup.rates


def test_slabs_as_banks_print_them(tmp_path):
    with pytest.raises(InputError, match=r"deposits\.fd: no slab covers 12 months.*from_months"):
        bank_in(tmp_path, {"rates.json": fd_slabs("min_months")})
    setup = bank_in(tmp_path, {"rates.json": fd_slabs("from_months")})
    rates = [book(setup, tenure_months=months).data["rate"] for months in (1, 11, 12, 24)]
    assert rates == [5.5, 5.5, 7.5, 7.2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"gold_per_gram.18": "4.600"}, r"gold_per_gram\.18: '4\.600' is not a plain number"),
        ({"gold_per_gram.18": 4.6}, r"gold_per_gram\.18"),
        ({"gold_per_gram.22": True}, r"gold_per_gram\.22"),
        ({"deposits.fd.slabs.0.min_months": False}, "min_months"),
        ({"loans.home_loan.slabs.1.min_amount": 3_000_001}, "no slab covers ₹30,00,000 to"),
        ({"limits.fd_minimun": 5}, "did you mean 'fd_minimum'"),
        ({"limits.fd_minimum": "50.000"}, "limits.fd_minimum"),
        ({"limits": {"rd_minimum": 9, "rd_maximum": 8}}, "rd_minimum is above"),
    ],
)
def test_a_figure_that_could_be_misread_is_refused(tmp_path, change, cause):
    with pytest.raises(InputError, match=rf"rates\.json: .*{cause}"):
        bank_in(tmp_path, {"rates.json": rates_with(change)})


@pytest.mark.parametrize(
    ("account", "cause"),
    [
        ({"available_balance": None}, "available_balance"),
        ({"balance": 2_500}, "available_balance"),
        ({"available_balance": 2_500, "Hold Amount": 2_000}, "must be written 'hold_amount'"),
    ],
)
def test_money_that_cannot_be_found_is_an_error_and_not_zero(account, cause):
    with pytest.raises(InputError, match=rf"customers\.C1\.accounts\.SB1.*{cause}"):
        Database.from_dict({"customers": {"C1": {"accounts": {"SB1": account}}}})


def test_every_passage_that_says_something_else_is_kept(tmp_path):
    terms = "For a deposit of {} 2 crore, held for a year or more, we pay the card rate {} 0.5%."
    small, large = terms.format("<", "+"), terms.format(">", "-")
    text = f"# Bulk\nAsk first.\n## Rate\n{small}\n## Rate\n{large}\n## Staff\n{small}\n## No fee"
    passages = bank_in(tmp_path, {"kb/bulk.md": text}).knowledge.passages
    assert [p.text for p in passages] == ["Ask first.", small, large, small, "No fee"]


@pytest.mark.parametrize("key", ["Superseded_On", "supersededOn", "superseded on"])
def test_a_provenance_key_is_read_in_any_case(tmp_path, key):
    entries = [{"Topic": "a", "sections": {"Rent": {key: "2026-01-01"}}}]
    files = {"kb/a.md": "## Rent\nOld.\n## Keys\nTwo.", "kb/provenance.json": json.dumps(entries)}
    assert [passage.label for passage in bank_in(tmp_path, files).knowledge.passages] == ["Keys"]


def test_text_files_subfolders_and_front_matter_are_read(tmp_path):
    files = {
        "kb/a.txt": "Lockers cost 900.",
        "kb/cards/b.MARKDOWN": "---\ntitle: 'Fees: cards'\n---\n## Yearly\nCards cost 200.",
        "kb/c.md": "---\nsuperseded_on: 2026-01-01\n---\nCards cost 100.",
    }
    setup = bank_in(tmp_path, files)
    assert best(setup, "lockers")["source_url"] == "kb/a.txt"
    assert [(r["category"], r["text"]) for r in setup.knowledge.search("cards")] == [
        ("Fees: cards", "Cards cost 200.")
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("rates.json.txt", "{}", "rename it rates.json"),
        ("Policy.docx", "", "rename it policy.md"),
        ("rules.json", "{}", "cannot be replaced"),
        ("kb/provenance.json.txt", "[]", "is not read"),
        ("kb/provenance.json", '[{"topic": "a", "superceded_on": 1}]', "mean 'superseded_on'"),
        ("kb/b.md", "---\ntitle: [\n---\nText.", "front matter"),
        ("kb/b.md", "It is {{ gst }}.", "no figure of rates.json"),
        ("bank.json", '{"familes": {"hold": []}}', "did you mean 'families'"),
    ],
)
def test_a_file_that_would_be_missed_is_an_error(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        bank_in(tmp_path, {"kb/a.md": "Text.", name: text})


def test_whatever_else_is_not_read_is_named(tmp_path, caplog):
    files = {"kb/a.md": "---\nowner: me\n---\nText.", "kb/b.pdf": "", "notes.csv": ""}
    bank_in(tmp_path, files | {"tools.py": "raise SystemExit", ".DS_Store": "", "README.md": ""})
    assert len(caplog.messages) == 4
    assert all(word in caplog.text for word in ("b.pdf", "notes.csv", "--plugin", "owner"))


def test_how_a_policy_is_laid_out_is_no_change_of_words(tmp_path):
    (tmp_path / "Policy.MD").write_text(POLICY.replace("\n- ", "\n\n* "), "utf-8-sig", None, "\r\n")
    assert BankSetup.from_folder(tmp_path).origin.reworded == ()
