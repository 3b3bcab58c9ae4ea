"""Write this run. Run with release 98e8e77 and its tests folder on `PYTHONPATH`."""

from pathlib import Path

from fimi_banking.bank.setup import BankSetup
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import step_message
from fimi_banking.runs.evaluate import evaluate

HERE = Path(__file__).parent
setup = BankSetup.from_folder(HERE / "folder")
[task] = load_split("heldout", families="open_fd", limit=1, setup=setup)


def follow(request):
    turn = sum(message.role == "assistant" for message in request.messages)
    return step_message(task.reference[turn], turn)


run = evaluate([task], FunctionModel(follow, "probe"), HERE / "run", setup=setup)
assert run.results(setup).frame["passed"].all()
