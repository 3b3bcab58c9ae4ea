"""A chat-completions server on loopback, whose replies come from a function.

    with serve(lambda body: "Hello") as server:
        client = ChatClient("test-model", server.url)

The handler takes the request's body and may be a coroutine function. It returns text, a `Message`,
a dict or bytes (the whole response body), an HTTP error status, a `Response`, or `DROP`.
"""

import asyncio
import inspect
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import orjson
from aiohttp import web

from fimi_banking.chat.messages import Message

DROP = object()
"""Close the connection without answering."""


@dataclass
class Response:
    """A response given in full."""

    status: int = 200
    body: dict | str | bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Server:
    """`url` ends in /v1. `requests`, `headers` and `targets` have an entry per chat request."""

    url: str
    requests: list = field(default_factory=list)
    headers: list = field(default_factory=list)
    targets: list = field(default_factory=list)


def completion(message, finish_reason=None, usage=(10, 5)):
    """Return the response body for text, a `Message` or a raw message."""
    if isinstance(message, str):
        message = Message("assistant", message)
    if isinstance(message, Message):
        message = message.to_dict()
    finish_reason = finish_reason or ("tool_calls" if message.get("tool_calls") else "stop")
    return {
        "object": "chat.completion",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]},
    }


def _respond(answer):
    if isinstance(answer, int):
        answer = Response(answer, {"error": {"message": f"status {answer}"}})
    elif isinstance(answer, str | Message):
        answer = Response(body=completion(answer))
    elif not isinstance(answer, Response):
        answer = Response(body=answer)
    body = orjson.dumps(answer.body) if isinstance(answer.body, dict) else answer.body
    headers = {"Content-Type": "application/json"} | answer.headers
    data = body.encode() if isinstance(body, str) else body
    return web.Response(status=answer.status, body=data, headers=headers)


@contextmanager
def serve(handler, *, models=("test-model",), record=True):
    """Serve `handler` from a thread. An exception in it is raised again when the block ends."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    server = Server(f"http://127.0.0.1:{listener.getsockname()[1]}/v1")
    errors = []

    async def chat(request):
        body = orjson.loads(await request.read())
        if record:
            server.requests.append(body)
            server.headers.append(dict(request.headers))
            server.targets.append(request.raw_path)
        try:
            answer = handler(body)
            answer = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            errors.append(error)
            answer = 400
        if answer is DROP:
            request.transport.abort()
            return web.Response()
        return _respond(answer)

    async def listing(request):
        return _respond({"object": "list", "data": [{"id": name} for name in models]})

    async def start():
        app = web.Application(client_max_size=64 << 20)
        app.add_routes([web.post("/v1/chat/completions", chat), web.get("/v1/models", listing)])
        runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True
        )
        await runner.setup()
        await web.SockSite(runner, listener, backlog=1024).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
        if errors:
            raise errors[0]
