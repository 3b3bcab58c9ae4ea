import pytest

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.model import OutageError, Reply
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.env.driver import play_all
from fimi_banking.env.episode import CustomerTurn, Episode
from fimi_banking.env.reference import finished_episode
from fimi_banking.env.replay import replay, target
from fimi_banking.tasks.catalog import families
from fimi_banking.tasks.families.cards import freeze_card
from fimi_banking.tasks.families.deposits import open_fd

TASK = freeze_card.task(0)
FREEZE = ToolCall("call_1", TASK.gold[1].name, TASK.gold[1].arguments)


def opened(**options):
    episode = Episode(TASK, **options)
    episode.add_customer(CustomerTurn("Freeze my card."))
    return episode


def test_episodes_of_one_task_share_no_state():
    first, second = opened(), opened()
    first.add_assistant(Reply(Message("assistant", tool_calls=(FREEZE,))))
    assert first.bank.snapshot() == target(TASK).snapshot() != second.bank.snapshot()


def test_one_budget_counts_tool_rounds_and_dialog_turns():
    episode = opened(turn_budget=3)
    episode.add_assistant(Reply(Message("assistant", "Which card?")))
    episode.add_customer(CustomerTurn("That one."))
    for _ in range(2):
        episode.add_assistant(Reply(Message("assistant", tool_calls=(FREEZE,))))
    assert episode.trajectory().stop_reason == "turn_budget"
    assert replay(TASK, episode.trajectory()).bank.snapshot() == episode.bank.snapshot()


def test_broken_arguments_get_an_error_and_another_turn():
    episode = opened()
    broken = ToolCall("call_1", "block_card", '{"card_id": "CARD')
    episode.add_assistant(Reply(Message("assistant", tool_calls=(broken,))))
    assert episode.turn == "assistant"
    assert "error" in episode.messages[-1].content.lower()


def test_a_call_in_a_reply_that_was_cut_off_runs_neither_live_nor_in_replay():
    episode = opened()
    untouched = episode.bank.snapshot()
    episode.add_assistant(Reply(Message("assistant", tool_calls=(FREEZE,)), fault="truncated"))
    trajectory = episode.trajectory()
    assert (trajectory.stop_reason, trajectory.faults[0].kind) == ("agent_fault", "truncated")
    assert episode.bank.snapshot() == replay(TASK, trajectory).bank.snapshot() == untouched


def test_replay_rebuilds_the_state_of_every_family():
    for task in (family.task(index) for family in families() for index in range(3)):
        episode = finished_episode(task)
        assert replay(task, episode.trajectory()).bank.snapshot() == episode.bank.snapshot()


def test_the_model_sees_nothing_of_the_brief_or_the_gold_chain():
    task = next(t for t in map(open_fd.task, range(99)) if len(t.reference) == 9)
    requests = []
    play_all([task], FunctionModel(lambda r: requests.append(r) or "Goodbye.", "probe"))
    seen = " ".join(message.content for message in requests[0].messages)
    hidden = [fact.reply for fact in task.brief.stages[0].facts if fact.field == "amount"]
    assert not [secret for secret in [task.id, task.family, *hidden] if secret in seen]


def test_an_outage_is_raised_and_never_becomes_a_trajectory():
    def down(request):
        raise OutageError("503")

    with pytest.raises(OutageError):
        play_all([TASK, open_fd.task(0)], FunctionModel(down, "probe"))
