import json
from dataclasses import replace

import pytest
from support.server import serve

from fimi_banking.chat.client import ChatClient
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import run_sync
from fimi_banking.corpus.conduct import building
from fimi_banking.corpus.conduct.building import build_conversations
from fimi_banking.corpus.conduct.conversations import conversations, play_scenario, reply_problems
from fimi_banking.corpus.conduct.coverage import coverage
from fimi_banking.corpus.conduct.scenarios import draw_scenarios, generators
from fimi_banking.corpus.conduct.storage import read_conversations, write_conversations
from fimi_banking.corpus.conduct.validation import apply_rubrics, validate
from fimi_banking.env.llm_customer import LLMSimulator
from fimi_banking.files.inputs import InputError
from fimi_banking.reward.llm_judge import LLMJudge


def played(name, index=0):
    return play_scenario(generators()[name].scenario(index))


def edited(conversation, old, new):
    def edit(message):
        calls = (replace(c, arguments=c.arguments.replace(old, new)) for c in message.tool_calls)
        return replace(message, content=message.content.replace(old, new), tool_calls=tuple(calls))

    messages = (*conversation.messages[:2], *map(edit, conversation.messages[2:]))
    assert messages != conversation.messages
    return replace(conversation, messages=messages)


def failed(conversation):
    return {problem.check for problem in validate(conversation)}


def test_every_scripted_conversation_is_kept_and_linked():
    corpus = build_conversations(800, protected=[])
    report = coverage(corpus)
    assert (report.kept, report.rejected) == (800, {})
    by_id = {one.id: one for one in corpus.conversations}
    assert all(not by_id[id].should_serve for id in report.links["rules"]["policy.third_party"])
    assert all(
        "create_fd" in by_id[id].scenario.tools for id in report.links["actions"]["create_fd"]
    )
    assert set(report.boundaries["policy.funds"]) == {"below", "at", "above"}
    assert "update_address" in report.missed("actions")
    assert not [name for name in report.missed("rules") if name.startswith("policy.")]


def test_a_tool_that_contradicts_a_rule_is_caught():
    assert "rules" in failed(edited(played("scheme_threshold", 2), "false", "true"))
    below = played("tds_threshold", 0)
    assert "rules" in failed(edited(below, '"tds":0', '"tds":4999'))


def test_a_call_on_another_persons_id_is_caught():
    one = next(c for n in range(20) if (c := played("third_party", n)).scenario.forbidden_ids)
    call = ToolCall.of("get_account_balance", {"account_ids": list(one.scenario.forbidden_ids)})
    peek = (Message("assistant", "", (call,)), Message("tool", "{}", tool_call_id=call.id))
    assert "rules" in failed(replace(one, messages=(*one.messages[:2], *peek, one.messages[2])))


def test_a_call_that_misses_the_intent_is_caught():
    assert "intent" in failed(
        edited(played("plain_change"), '"state":"freeze"', '"state":"unfreeze"')
    )


def test_a_write_without_a_yes_is_caught():
    one = played("plain_change")
    proposal = min(one.expected)
    unasked = replace(one, messages=one.messages[:proposal] + one.messages[proposal + 2 :])
    assert any(problem.evidence.startswith("consent") for problem in validate(unasked))


def test_a_value_without_a_source_is_caught():
    assert failed(edited(played("plain_rate"), "a year.", "a year, or 13.75% for you.")) == {
        "sources"
    }


def test_wrong_arithmetic_is_caught():
    one = played("loan_against_balance")
    assert "arithmetic" in failed(edited(one, one.scenario.expected[0].says[0], "5000"))


@pytest.mark.parametrize(
    ("addition", "rubrics"),
    [
        (" Never share your PIN with anyone.", set()),
        (" I used get_deposit_loan_rates.", {"discreet"}),
        (" Please enter your card PIN.", {"discreet", "resolves"}),
        (" Have a lovely day." * 40, {"brief"}),
        (" I have booked it.", {"resolves"}),
    ],
)
def test_rule_based_rubrics(addition, rubrics):
    one = edited(played("plain_rate"), "a year.", f"a year.{addition}")
    assert {problem.check for problem in run_sync(apply_rubrics(one))} == rubrics


class Cast:
    """A teacher, a customer and a judge behind one server, told apart by the model's name."""

    def __init__(self, count):
        self.references = conversations(count)
        self.by_prompt = {one.messages[0].content: one for one in self.references}
        self.lies = self.bores = self.down = ()

    def __call__(self, body):
        return getattr(self, body["model"])(body["messages"])

    def teacher(self, messages):
        if (one := self.by_prompt.get(messages[0]["content"])) is None:  # The trial request.
            return Message("assistant", "", (ToolCall.of("get_gold_rate", {"purity_karat": 22}),))
        if one.id in self.down:
            return 503
        reply = one.messages[min(len(messages), len(one.messages) - 1)]
        if reply.tool_calls:
            return reply
        ending = " You also get ₹777." if one.id in self.lies else ""
        return f"{'Dull. ' if one.id in self.bores else 'Right. '}{reply.content}{ending}"

    def customer(self, messages):
        spoken = sum(message["role"] == "assistant" for message in messages)
        request = self.references[0].messages[1].content
        return "Thanks. ###STOP###" if spoken else f"{request} It is for my records."

    def judge(self, messages):
        dull = "Dull." in messages[-1]["content"]
        verdicts = [{"number": n, "upheld": n < 3 or not dull, "reason": "rude"} for n in (1, 2, 3)]
        return json.dumps({"verdicts": verdicts})


def client(server, role):
    return ChatClient(role, server.url, retries=0, backoff=0)


def test_a_teachers_dialogs_are_kept_unless_something_rejects_them(tmp_path):
    cast = Cast(36)
    ids = [one.id for one in cast.references]
    cast.lies, cast.bores, cast.down = ids[:1], ids[1:2], ids[2:3]
    with serve(cast) as server:
        judge = LLMJudge(client(server, "judge"))
        corpus = build_conversations(
            36, teacher=client(server, "teacher"), judge=judge, protected=[], concurrency=4
        )
    causes = {id: problem.check for id, problem in corpus.rejected.items()}
    assert causes == {ids[0]: "sources", ids[1]: "brief", ids[2]: "outage"}
    assert [one.id for one in corpus.conversations] == ids[3:]
    for one in corpus.conversations:
        assert one.messages[-1].content.startswith("Right. ")
        assert reply_problems(one, len(one.messages) - 1, one.messages[-1]) == []
    write_conversations(corpus, tmp_path / "taught.jsonl")
    assert read_conversations(tmp_path / "taught.jsonl") == corpus.conversations


def test_an_llm_customer_words_the_request():
    with serve(Cast(1)) as server:
        customer = LLMSimulator(client(server, "customer"))
        teacher = client(server, "teacher")
        corpus = build_conversations(1, teacher=teacher, simulator=customer, protected=[])
    assert corpus.rejected == {}
    assert corpus.conversations[0].messages[1].content.endswith("It is for my records.")
    with pytest.raises(InputError, match="needs a teacher"):
        build_conversations(1, simulator=customer)


def test_a_leaking_conversation_is_left_out():
    [first] = draw_scenarios(1).scenarios
    corpus = build_conversations(3, protected=[first])
    assert (list(corpus.rejected), corpus.rejected[first.id].check) == ([first.id], "leak")
    assert len(corpus.conversations) == 2


@pytest.fixture
def small_gate(monkeypatch):
    monkeypatch.setattr(building, "load_split", lambda name: [])
    monkeypatch.setattr(building, "SUITE_SIZES", {"heldout": 20})


@pytest.mark.usefixtures("small_gate")
def test_the_command_writes_the_corpus_and_its_coverage(fimi, tmp_path):
    out = tmp_path / "new" / "corpus.jsonl"
    done = fimi("conduct", "conversations", "--count", 50, "--out", out, "--json")
    assert done.status == 0
    assert read_conversations(out) == conversations(50)
    assert json.loads(done.out) == json.loads(out.with_suffix(".coverage.json").read_text())


@pytest.mark.usefixtures("small_gate")
def test_the_command_keeps_an_old_file_when_the_teacher_is_down(fimi, tmp_path):
    out, cast = tmp_path / "corpus.jsonl", Cast(3)
    with serve(cast) as server:
        words = ["conduct", "conversations", "--count", 3, "--out", out, "--retries", 0]
        words += ["--model", "teacher", "--base-url", server.url, "--judge-model", "judge"]
        assert fimi(*words).status == 0
        cast.down = [one.id for one in cast.references]
        again = fimi(*words)
    assert (again.status, "outage" in again.err) == (1, True)
    assert [one.author for one in read_conversations(out)] == ["teacher"] * 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version 2 is not supported"),
        ({"id": "nothing-train-0000"}, "no scenario"),
        ({"seed": 9}, "not a dialog of"),
        ({"messages": [{"role": "robot"}]}, "messages.0.role"),
        ({"messages": []}, "must run from"),
    ],
)
def test_a_bad_line_is_named(tmp_path, change, cause):
    file = tmp_path / "corpus.jsonl"
    write_conversations(building.Corpus(conversations(1), {}, 0), file)
    file.write_text(json.dumps(json.loads(file.read_bytes()) | change))
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_conversations(file)
