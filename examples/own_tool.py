"""A tool and a family: fimi eval --plugin examples/own_tool.py --families name_account ..."""

import fimi_banking as fimi

POLICY = "Look up an account before giving it a nickname."


@fimi.tool(writes=True)
def set_nickname(state: fimi.State, account_id: fimi.Id, nickname: fimi.Words) -> dict:
    """Give an account a nickname."""
    state.active_account(account_id)["nickname"] = nickname
    return {"status": "UPDATED", "reference": state.new_id("NCK", account_id)}


@fimi.family("seq", "accounts_kyc", variants=["SB", "CA"], group="shallow")
def name_account(s: fimi.Script) -> None:
    """Look up an account and give it a nickname."""
    account, name = s.has.account(prefix=s.variant), s.pick("Holiday", "Rainy Day", "Wedding")
    s.request(
        ["Call {account} {name}.", "Name {account} {name}.", "I want {account} named {name}."],
        ["nickname {name} for {account}", "{account} nickname {name}"],
        ["{account} ka naam {name} rakho", "{account} ko {name} naam do"],
        account=account,
        name=name,
    )
    s.call("get_account_details", account_ids=[account])
    s.confirm("I will give {} the nickname {name}.", account, name=name)
    done = s.call("set_nickname", account_id=account, nickname=name)
    s.tell("It is done. Your reference is {}.", done["reference"])
