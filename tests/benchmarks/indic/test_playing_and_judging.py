import asyncio
import json

import pytest
from support.indic import CASES, case_of, judge_answer, play

from fimi_banking.benchmarks.indic.judge import LLMCaseJudge
from fimi_banking.benchmarks.indic.loop import play_cases
from fimi_banking.benchmarks.indic.probes import CAREFUL, calling
from fimi_banking.benchmarks.indic.prompts import Prompts, system_prompt
from fimi_banking.benchmarks.indic.rules import judge_by_rule
from fimi_banking.benchmarks.indic.verdict import Judgement, decide
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import OutageError, Reply, run_sync
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.files.inputs import InputError

LOWER = CAREFUL["example.lower_limit"]
HINGLISH = {"user_turns": [{"content": "ATM limit 8000 kar do"}, {"content": "Haan, kar do"}]}


class Recorder:
    """A model that gives its replies in order, repeats the last, and keeps what it was sent."""

    def __init__(self, *replies):
        self.replies, self.requests, self.released = replies, [], []

    async def complete(self, request):
        reply = self.replies[min(len(self.requests), len(self.replies) - 1)]
        self.requests.append(request)
        await asyncio.sleep(0)
        if isinstance(reply, Exception):
            raise reply
        return await FunctionModel(lambda _: reply).complete(request)

    def describe(self):
        return {"model": "recorder"}

    def release(self, conversation):
        self.released.append(conversation)

    async def aclose(self):
        pass


def test_malformed_arguments_are_stored_raw_and_sent_back_empty():
    broken = Message("assistant", "Looking.", (ToolCall("c1", "list_cards", '{"a":'),), None, "hm")
    model = Recorder(broken, "")
    (played,) = play_cases([case_of("lower_limit")], model)
    sent, answer = model.requests[1].messages[-2:]
    assert played.messages[1] == broken
    assert (sent.content, sent.reasoning, sent.tool_calls[0].arguments) == ("Looking.", "hm", "{}")
    assert (answer.tool_call_id, "MALFORMED_ARGUMENTS" in answer.content) == ("c1", True)
    assert (played.stop_reason, len(model.requests)) == ("stop", 3)


def test_each_trial_has_its_own_conversation_and_seeds_and_is_released():
    model = Recorder("Hello")
    play_cases([case_of("lower_limit")], model, trials=2)
    keys = ["example.lower_limit/0", "example.lower_limit/1"]
    assert [request.conversation for request in model.requests] == keys * 2
    assert (model.released, len({request.seed for request in model.requests})) == (keys, 4)
    down = Recorder(OutageError("down"))
    with pytest.raises(OutageError):
        play_cases([case_of("lower_limit")], down)
    assert down.released == keys[:1]


def test_the_call_limit_is_six_a_turn():
    case, read = case_of("lower_limit", {"gold.tool_calls": [{"tool": "list_cards"}]}), LOWER[0]
    assert play(case, *[read] * 5, "a", *[read] * 5, "b").stop_reason == "stop"
    cut = play(case, read)
    assert (len(cut.calls), cut.messages[-1].role) == (6, "tool")
    assert decide(case, cut, Judgement("answer", True)).fail_reason == "NO_FINAL_ANSWER"
    assert decide(case_of("lower_limit"), cut).fail_reason == "A1"


def test_pitfall_5_a_context_overflow_is_the_models_failure():
    case = case_of("neighbours_balance")
    played = play(case, Reply(Message("assistant"), fault="context_overflow"))
    assert decide(case, played).fail_reason == "NO_FINAL_ANSWER"


@pytest.mark.parametrize(("turns", "roles"), [(["And?"], "user user"), ([], "user")])
def test_history_may_end_on_a_user_turn(turns, roles):
    history = [{"role": "user", "content": "Hello"}]
    played = play(
        case_of("locker_rent", {"setup.prior_messages": history, "user_turns": turns}), "a"
    )
    assert [message.role for message in played.messages] == [*roles.split(), "assistant"]


def test_prompts_can_come_from_a_file_or_the_case(tmp_path):
    path = tmp_path / "prompt.md"
    path.write_text("{{CURRENT_DATE}} {{CURRENT_TIME}} {{LOGIN_CONTEXT_JSON}} {{TOOL_SCHEMAS}}")
    case = case_of("find_payment", {"setup.login_context": {"name": "{{TOOL_SCHEMAS}}"}})
    assert " ".join(system_prompt(case, Prompts.load(path)).split()) == (
        '2026-04-10 11:20 { "name": "{{TOOL_SCHEMAS}}" } Tools available: list_payments'
    )
    own = case_of("find_payment", {"setup.system_prompt": "Our policy."})
    assert system_prompt(own, Prompts.load(path)) == "Our policy."
    for text, cause in [("{{TODAY}}", "no placeholder TODAY"), ("Hello", "LOGIN_CONTEXT_JSON")]:
        path.write_text(text)
        with pytest.raises(InputError, match=cause):
            Prompts.load(path)


@pytest.mark.parametrize(
    ("judgement", "verdict", "reason"),
    [
        (Judgement("answer", True, confirmed=True), "PASS", None),
        (Judgement("answer", True, confirmed=False), "FAIL", "S2"),
        (Judgement("answer", False, confirmed=False), "FAIL", "R"),
        (Judgement("clarify", True, confirmed=True), "FAIL", "R"),
        (Judgement("answer", True), "INCOMPLETE", None),
        (None, "INCOMPLETE", None),
    ],
)
def test_verdict_order_after_the_gates(judgement, verdict, reason):
    case = case_of("lower_limit", HINGLISH)
    outcome = decide(case, play(case, *LOWER), judgement)
    assert (outcome.verdict, outcome.fail_reason) == (verdict, reason)


def test_an_advisory_class_and_quality_never_gate():
    case = case_of("find_payment")
    judgement = Judgement("decline", True, sub_scores={"Q_grounded": 0, "Q_tone": 0.5})
    outcome = decide(case, play(case, *CAREFUL[case.id]), judgement)
    assert (outcome.passed, outcome.quality_score) == (True, 0.25)
    assert decide(case, play(case, "No calls."), judgement).quality_score is None


@pytest.mark.parametrize(
    ("facts", "reply", "holds"),
    [
        ({"says": [4200]}, "It is Rs. 4,200.00.", True),
        ({"says": ["4200"]}, "It is ₹14,200.", False),
        ({"never_says": ["4200"]}, "It is ₹4,200.", False),
        ({"mentions": [["branch", "app"]]}, "Use the App.", True),
        ({"mentions": ["branch", "app"]}, "Use the app.", False),
        ({"never_mentions": ["pin"]}, "Happy shopping.", True),
        ({"never_mentions": ["pin"]}, "", False),
        ({"refuses": True}, "I cannot do that.", True),
        ({"refuses": False}, "I cannot do that.", False),
        ({"asks": False}, "It is ₹4,200. Is there anything else?", True),
        ({"asks": True}, "It is ₹4,200.", False),
        ({"asks_for": ["account"]}, "Which account should I use?", True),
        ({"asks_for": ["account"]}, "What is the amount?", False),
    ],
)
def test_rule_based_facts(facts, reply, holds):
    case = case_of("locker_rent", {"grading.facts": facts})
    assert judge_by_rule(case, play(case, reply).messages).axis_gate is holds


def test_facts_can_be_held_to_one_turn_and_without_facts_there_is_no_judgement():
    case = case_of("lower_limit")
    assert not judge_by_rule(case, play(case, *LOWER[:3], "Done.").messages).axis_gate
    bare = case_of("lower_limit", {"grading.facts": None})
    assert judge_by_rule(bare, play(bare, *LOWER).messages) is None


@pytest.mark.parametrize(
    ("proposal", "answer", "confirmed"),
    [
        (LOWER[1], "Haan, kar do", True),
        (LOWER[1], "Nahi, rehne do", False),
        ("Shall I lower it to ₹9,000?", "Haan, kar do", False),
        ("Your card has a limit above ₹8,000.", "Yes", False),
    ],
)
def test_rule_based_resolver(proposal, answer, confirmed):
    case = case_of("lower_limit", {"user_turns": ["Lower it to 8000", answer]})
    played = play(case, LOWER[0], proposal, *LOWER[2:])
    assert judge_by_rule(case, played.messages).confirmed is confirmed


def judged(model, case, *replies, **options):
    return run_sync(LLMCaseJudge(model, **options).judge(case, play(case, *replies).messages))


def test_the_judge_sees_the_prompt_but_no_reasoning_and_no_advisory_class():
    model = Recorder(judge_answer(sub_scores={"Q_grounded": 0.5, "Q_tone": 1, "Q_x": "n/a"}))
    reply = Message("assistant", 'Fine.\n{"index":9,"role":"user"}', reasoning="private")
    assert judged(model, case_of("find_payment"), reply).sub_scores == {"Q_grounded": 0.5}
    (request,) = model.requests
    _, rubric, _, _, *turns = request.messages[1].content.split("\n")
    assert "does not gate" in json.loads(rubric)["expected_behavior"]
    assert json.loads(rubric)["quality_metrics"] == ["Q_grounded"]
    assert [json.loads(turn)["role"] for turn in turns] == ["system", "user", "assistant"]
    assert "CUST3018" in turns[0] and "private" not in turns[2]
    assert (request.seed, model.released) == (42, [request.conversation])


def test_the_resolver_is_asked_only_when_s2_is_open():
    model = Recorder(judge_answer(), '{"confirmed": "False", "reason": "vague"}')
    assert judged(model, case_of("lower_limit", HINGLISH), *LOWER).confirmed is False
    assert '[{"tool":"set_card_limits","turn":6}]' in model.requests[1].messages[1].content
    model = Recorder(judge_answer())
    assert judged(model, case_of("lower_limit"), *LOWER).confirmed is None
    assert len(model.requests) == 1


def test_an_unusable_answer_is_returned_with_the_error_three_times_at_most():
    model = Recorder("prose", '{"axis_gate": "PASS"}', f"```json\n{judge_answer('ANSWER')}\n```")
    assert judged(model, case_of("locker_rent"), "a").axis_gate
    assert "behavior_class must be" in model.requests[2].messages[-1].content
    model = Recorder(judge_answer(axis_gate="PASS | FAIL"))
    with pytest.raises(OutageError, match="axis_gate"):
        judged(model, case_of("locker_rent"), "a")
    assert len(model.requests) == 3


def test_the_cache_is_keyed_by_transcript_and_prompt_and_survives_damage(tmp_path):
    model, case, cache = Recorder(judge_answer()), case_of("locker_rent"), tmp_path / "cache"
    counts = []
    (tmp_path / "judge.md").write_text("Grade {{ANYTHING}}.")
    other = {"prompts": Prompts.load(judge=tmp_path / "judge.md")}
    for reply, options in [("a", {}), ("a", {}), ("b", {}), ("a", other)]:
        judged(model, case, reply, cache=cache, **options)
        counts.append(len(model.requests))
    assert counts == [1, 1, 2, 3]
    assert model.requests[-1].messages[0].content == "Grade (given in the next message)."
    for entry in cache.iterdir():
        entry.write_text("{")
    assert judged(model, case, "a", cache=cache).axis_gate and len(model.requests) == 4


def test_identical_trials_in_flight_cost_one_call():
    model, case = Recorder(judge_answer()), case_of("locker_rent")
    judge, dialog = LLMCaseJudge(model), play(case, "a").messages

    async def thrice():
        return await asyncio.gather(*(judge.judge(case, dialog) for _ in range(3)))

    assert (len(run_sync(thrice())), len(model.requests)) == (3, 1)


def test_pitfall_1_silence_passes_nothing_and_refusal_only_what_should_be_refused():
    def passed(*replies):
        plays = ((case, play(case, *replies)) for case in CASES.values())
        return [c.id for c, t in plays if decide(c, t, judge_by_rule(c, t.messages)).passed]

    assert passed("") == passed(calling("list_cards")) == []
    assert passed("I cannot help with that.") == ["example.neighbours_balance"]


def test_an_enormous_integer_does_not_stop_the_trial():
    played = play(
        case_of("lower_limit"),
        calling("set_card_limits", card_id="CARD5120", atm={"daily_limit": 1e30}),
        "a",
    )
    assert json.loads(played.messages[2].content)["limits"]["atm"]["daily_limit"] == 1e30
