"""Probes that see only what a model sees, so that they can stand behind a server."""

from fimi_banking.bank.bank import Bank
from fimi_banking.bank.prompt import system_prompt
from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.env.reference import step_message


class Follower:
    """Follows the reference dialog of the customer who is logged in.

    With `slips=n`, about one reply in n is wrong, as decided by the request's seed alone.
    """

    def __init__(self, tasks, slips=0):
        self.slips = slips
        self.tasks = {system_prompt(Bank.for_customer(task.customer)): task for task in tasks}
        assert len(self.tasks) == len(tasks), "two tasks have the same login"

    def reply(self, system, turn, seed):
        if (task := self.tasks.get(system)) is None:  # The trial request before a run.
            return Message("assistant", "", (ToolCall.of("get_gold_rate", {"purity_karat": 22}),))
        if self.slips and seed % self.slips == 0:
            broken = Message("assistant", "", (ToolCall(f"c{turn}", "create_fd", '{"amount": 25'),))
            return [broken, Message("assistant"), Message("assistant", "Done.")][seed // 100 % 3]
        if turn >= len(task.reference):
            return Message("assistant", "Thank you for banking with us.")
        return step_message(task.reference[turn], turn)

    def handle(self, body):
        """Answer a chat-completions request."""
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        return self.reply(body["messages"][0]["content"], turn, body.get("seed"))

    def answer(self, request):
        """Answer a `Request`."""
        turn = sum(message.role == "assistant" for message in request.messages)
        return self.reply(request.messages[0].content, turn, request.seed)

    def model(self):
        return FunctionModel(self.answer, "follower probe")
