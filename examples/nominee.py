"""Add a tool and a family from outside the package, play a task and score it."""

from dataclasses import replace

from fimi_banking.bank.arguments import Id, Words
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.state import Record, State
from fimi_banking.bank.toolbox import tool
from fimi_banking.corpus.gates import require, task_problems
from fimi_banking.env.reference import play_steps
from fimi_banking.reward.score import score
from fimi_banking.tasks.family import family
from fimi_banking.tasks.script import Script


@tool(writes=True)
def set_nominee(state: State, account_id: Id, name: Words) -> Record:
    """Register the nominee of an account."""
    state.active_account(account_id)["nominee"] = {"name": name}
    return {"status": "UPDATED", "reference": state.new_id("NOM", account_id)}


POLICY = "Look up the account before setting its nominee."
built_in = default_setup()
setup = replace(
    built_in,
    toolbox=built_in.toolbox.with_tools(set_nominee),
    policy=f"{built_in.policy}\n\n{POLICY}",
)


@family("seq", "accounts_kyc", variants=["SB", "CA"])
def add_nominee(s: Script) -> None:
    """Look up an account and register its nominee."""
    account, name = s.has.account(prefix=s.variant), s.pick("Asha Rao", "Ravi Das", "Zoya Khan")
    s.request(
        ["I want to add a nominee.", "Make {nominee} my nominee.", "Put a nominee on {account}."],
        ["add nominee {nominee}", "nominee for {account}"],
        ["nominee jodna hai", "{nominee} ko nominee bana do"],
        account=account,
        nominee=name,
    )
    s.ask("account", "nominee")
    s.call("get_account_details", account_ids=[account])
    s.confirm("I will make {name} the nominee of {}.", account, name=name)
    done = s.call("set_nominee", account_id=account, name=name)
    s.tell("It is registered. Your reference is {}.", done["reference"])


tasks = [add_nominee.task(index, setup=setup) for index in range(20)]

if __name__ == "__main__":
    require(task_problems(tasks, setup))
    trajectory = play_steps(tasks[0], setup=setup)
    print(trajectory, "\nreward:", score(tasks[0], trajectory, setup=setup).guarded_reward)
