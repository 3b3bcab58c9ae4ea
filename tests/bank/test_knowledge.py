import json
import re
import subprocess
import sys
from datetime import date

import pytest

from fimi_banking.bank import knowledge
from fimi_banking.bank.knowledge import KnowledgeBase, default_knowledge
from fimi_banking.bank.rates import default_rates
from fimi_banking.files.inputs import InputError

TODAY = date(2026, 7, 16)
LOCKERS = (
    "# Lockers\n\n## Rent\nA small locker costs Rs 1,500.\nPay yearly.\n\n## Keys\nTwo keys.\n"
)
LONG_RULE = "A locker that has not been opened for seven years may be broken open by the bank."


def load(folder, documents, provenance=None, today=TODAY):
    folder.mkdir(exist_ok=True)
    for name, text in documents.items():
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    if provenance is not None:
        (folder / "provenance.json").write_text(json.dumps(provenance))
    return KnowledgeBase.from_folder(folder, today)


def labels(results):
    return [result["label"] for result in results]


def test_every_packaged_passage_has_a_source_and_a_date():
    passages = default_knowledge().passages
    assert len({passage.topic for passage in passages}) >= 32
    for passage in passages:
        assert passage.source_url.startswith(("http", f"kb/{passage.topic}.md"))
        assert date.fromisoformat(passage.source_date) <= TODAY


@pytest.mark.parametrize(
    ("query", "label"),
    [
        ("how often do I need re-KYC", "How often re-KYC is due"),
        ("is a PAN card a valid KYC document?", "Officially valid documents"),
        ("penalty for breaking an FD before maturity", "Premature withdrawal penalty"),
        ("personal loan foreclosure charges", "Foreclosure charges"),
        ("cheque ki validity kitni hai", "Cheque validity"),
        ("UPI daily limit", "Daily UPI limit"),
        ("form 15H", "Form 121 replaces Form 15G and 15H"),
        ("TDS threshold for senior citizens", "TDS threshold"),
        ("PMSBY premium", "PMSBY premium"),
        ("are my deposits insured by DICGC", "DICGC cover"),
        ("free look", "Free look period"),
        ("shishu kishor tarun", "Mudra categories and limits"),
    ],
)
def test_the_passage_that_answers_comes_first(query, label):
    assert labels(default_knowledge().search(query))[0] == label


@pytest.mark.parametrize(
    ("product", "label"),
    [
        ("fd", "FD rate card"),
        ("rd", "RD rate card"),
        ("home_loan", "Home loan rates"),
        ("personal_loan", "Personal loan rates"),
        ("gold_loan", "Gold loan rates"),
    ],
)
def test_the_documents_quote_the_rate_cards(product, label):
    [text] = [passage.text for passage in default_knowledge().passages if passage.label == label]
    card = (default_rates().deposits | default_rates().loans)[product]
    quoted = [float(rate) for rate in re.findall(r"([\d.]+)%", text)]
    assert quoted == [slab.rate for slab in card.slabs]


@pytest.mark.parametrize("query", ["", "   ", "what is the", "cricket", "?!", "🙂"])
def test_a_query_that_matches_nothing_finds_nothing(query):
    assert default_knowledge().search(query) == []


def test_category_narrows_unless_no_title_contains_it():
    search = default_knowledge().search
    assert {result["category"] for result in search("limit", "upi", 9)} == {"UPI limits"}
    assert search("limit", "astrology") == search("limit")
    assert len(search("limit", top_k=5)) == 5


def test_a_caller_cannot_change_a_cached_result():
    default_knowledge().search("cheque")[0]["text"] = "changed"
    assert default_knowledge().search("cheque")[0]["text"] != "changed"


@pytest.mark.parametrize(
    ("dates", "reason"),
    [
        ({"effective_from": "2026-07-15"}, None),
        ({"effective_from": "2026-07-16"}, None),
        ({"effective_from": "2026-07-17"}, "not yet in force"),
        ({"superseded_on": "2026-07-15"}, "superseded"),
        ({"superseded_on": "2026-07-16"}, "superseded"),
        ({"superseded_on": "2026-07-17"}, None),
    ],
)
def test_a_section_is_searchable_only_while_in_force(tmp_path, dates, reason):
    entry = {"topic": "Lockers", "sections": {"rent": dates}}
    base = load(tmp_path, {"lockers.md": LOCKERS}, [entry])
    assert [why for _, why in base.dropped] == ([reason] if reason else [])
    assert labels(base.search("rent")) == ([] if reason else ["Rent"])
    assert labels(base.search("keys")) == ["Keys"]


def test_a_wholly_stale_folder_finds_nothing(tmp_path):
    entry = {"topic": "lockers", "superseded_on": "2020-01-01"}
    assert load(tmp_path, {"lockers.md": LOCKERS}, [entry]).search("rent") == []


@pytest.mark.parametrize("newer", ["a", "b"])
def test_of_two_duplicates_the_newer_stays(tmp_path, newer):
    documents = {
        "a.md": f"# T\n## Rule\n{LONG_RULE}",
        "b.md": f"# T\n## RULE\n{LONG_RULE.upper()}!",
    }
    provenance = [
        {"topic": topic, "retrieved": "2026-01-01" if topic == newer else "2025-01-01"}
        for topic in "ab"
    ]
    base = load(tmp_path, documents, provenance)
    assert [passage.topic for passage in base.passages] == [newer]
    assert [why for _, why in base.dropped] == ["duplicate"]


def test_another_figure_or_heading_is_no_duplicate(tmp_path):
    text = (
        f"## A\n{LONG_RULE}\n## B\n{LONG_RULE.replace('seven', 'ten')}\n"
        "## Statement\nNo fee.\n## Cheque book\nNo fee."
    )
    assert len(load(tmp_path, {"a.md": text}).passages) == 4


def test_a_folder_in_the_upstream_shape_gives_the_upstream_fields(tmp_path):
    entry = {"topic": "safe_lockers", "urls": ["u1", "u2"], "retrieved": "2026-05-01", "words": 9}
    documents = {"safe_lockers.md": "Preamble.\n## Empty\n\n## Rent\nRs 1,500.\n### Due\nApril."}
    (result,) = load(tmp_path, documents, [entry]).search("locker")
    assert 0 < result.pop("score") == result.pop("similarity") < 1
    assert result == {
        "text": "Rs 1,500.\n### Due\nApril.",
        "source_url": "u1",
        "source_date": "2026-05-01",
        "bank_id": "",
        "category": "Safe Lockers",
        "label": "Rent",
        "relevance": "YES",
    }


def test_long_sections_plain_files_and_hindi_stay_searchable(tmp_path):
    long = "## Terms\n" + " ".join(f"clause{number}" for number in range(400))
    base = load(tmp_path, {"a.md": long, "b.md": "# Hours\nOpen at ten.", "c.md": "लॉकर किराया"})
    assert max(len(passage.text) for passage in base.passages) <= 1200
    assert labels(base.search("clause399")) == ["Terms"]
    assert labels(base.search("open")) == ["Hours"]
    assert labels(base.search("किराया")) == ["C"]


@pytest.mark.parametrize(
    "saved",
    [
        LOCKERS.encode("utf-8-sig"),
        LOCKERS.replace(" ", "\xa0").encode(),
        LOCKERS.replace("\n", "\r\n").encode(),
        ("\n\n" + LOCKERS.replace("\n", "  \n\n")).encode(),
    ],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, saved):
    clean = load(tmp_path / "clean", {"lockers.md": LOCKERS})
    assert load(tmp_path / "saved", {"lockers.md": saved}).fingerprint() == clean.fingerprint()


@pytest.mark.parametrize(
    ("provenance", "message"),
    [
        ({"topic": "lockers"}, "expected a list"),
        ([{"urls": []}], "entry 1: topic"),
        ([{"topic": "lockers", "superseded_on": "soon"}], "entry 1: superseded_on"),
        ([{"topic": "lockers", "version": 2}], "version 2 needs a newer"),
        ([{"topic": "lockers"}, {"topic": "LOCKERS"}], "appears twice"),
        ([{"topic": "locker", "superseded_on": "2020-01-01"}], "'locker' has no document"),
        ([{"topic": "lockers", "sections": {"Rents": {}}}], "section 'Rents'"),
    ],
)
def test_bad_provenance_is_refused(tmp_path, provenance, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, {"lockers.md": LOCKERS}, provenance)


def test_missing_empty_and_oversized_folders_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="cannot be read as a folder"):
        KnowledgeBase.from_folder(tmp_path / "absent", TODAY)
    with pytest.raises(InputError, match="no Markdown"):
        load(tmp_path, {"notes.pdf": "text"})
    with pytest.raises(InputError, match="larger than the limit"):
        load(tmp_path, {"a.md": "x" * (knowledge.MAX_DOCUMENT_BYTES + 1)})
    monkeypatch.setattr(knowledge, "MAX_DOCUMENTS", 1)
    with pytest.raises(InputError, match="limit of 1 documents"):
        load(tmp_path, {"b.md": LOCKERS})


def test_the_ranker_is_not_imported_until_a_search():
    code = (
        "import sys; from fimi_banking.bank.knowledge import default_knowledge;"
        "default_knowledge(); sys.exit('bm25s' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
