"""The HTTP server through which agents reach the policy. It listens on loopback, in a thread of its own."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from rollgrad.environments.agents.chat_completions import ChatCompletions
from rollgrad.environments.agents.exchange import Answer, ChatRequest, Events, RequestError, validated, wrong_key
from rollgrad.environments.agents.responses import Responses

MAX_REQUEST_BYTES = 8 * 2**20  # about two million tokens
_APIS: dict[str, Any] = {"/v1/chat/completions": ChatCompletions, "/v1/responses": Responses}

# Takes a request, in the server's thread. Its future is cancelled if the episode ends first.
Handler = Callable[[ChatRequest], Future[Answer | RequestError]]


class Endpoint:
    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}  # by API key
        routes = [Route(path, partial(self._complete, api), methods=["POST"]) for path, api in _APIS.items()]
        errors: Any = {RequestError: _refuse, HTTPException: _no_such_route, ClientDisconnect: lambda *_: Response()}
        app = Starlette(routes=[*routes, Route("/v1/models", self._models)], exception_handlers=errors)
        # With the protocol named, asyncio turns off Nagle's algorithm, which would hold each response for 40 ms.
        listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen(socket.SOMAXCONN)
        self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        # Clients give up an idle connection after 5 s. If the server did so too, it would race their next request.
        settings = uvicorn.Config(
            app, ws="none", lifespan="off", log_config=None, access_log=False, timeout_keep_alive=30
        )
        self._server = uvicorn.Server(settings)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], name="rollgrad-agents", daemon=True)
        self._thread.start()

    @contextmanager
    def key_for(self, handler: Handler) -> Iterator[str]:
        """A new API key, whose requests go to the handler for as long as this lasts."""
        self._handlers[key := f"sk-{secrets.token_hex(24)}"] = handler
        try:
            yield key
        finally:
            del self._handlers[key]

    def close(self) -> None:
        self._server.should_exit = self._server.force_exit = True
        self._thread.join()

    def _handler(self, request: Request) -> Handler:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (handler := self._handlers.get(key)) is None:
            raise wrong_key()
        return handler

    async def _complete(self, api: type[ChatCompletions | Responses], request: Request) -> Response:
        handler, content = self._handler(request), bytearray()
        async for chunk in request.stream():
            if len(content) + len(chunk) > MAX_REQUEST_BYTES:
                message = f"The request is larger than {MAX_REQUEST_BYTES:,} bytes. Shorten it."
                raise RequestError(message, "request_too_large", status=413)
            content += chunk
        body: Any = validated(api, bytes(content))
        await asyncio.wait([answered := asyncio.wrap_future(handler(body.parse()))])
        if isinstance(answer := wrong_key() if answered.cancelled() else answered.result(), RequestError):
            raise answer
        if not await request.is_disconnected():
            answer.on_delivery()
        if isinstance(response := body.respond(answer), Events):
            return Response("".join(_event(*item) for item in response.items), media_type="text/event-stream")
        return _json(response)

    async def _models(self, request: Request) -> Response:
        self._handler(request)
        return _json(
            {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "user"}]}
        )


async def _refuse(_: Request, error: RequestError) -> Response:
    return _json(error.body, error.status)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"There is no {request.method} {request.url.path}. Use POST {' or '.join(_APIS)}."
    return _json(RequestError(message, "unknown_url").body, error.status_code)


def _json(body: Any, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def _event(name: str | None, data: Any) -> str:
    return f"event: {name}\n" * bool(name) + f"data: {'[DONE]' if data is None else json.dumps(data)}\n\n"
