"""The loopback server: routes, the request queue, and origin checks."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

from nla_jax import NLA, InputError, Transcript
from nla_jax.viewer import schemas
from nla_jax.viewer.handlers import Json, RequestHandlers
from nla_jax.viewer.schemas import LIMITS

HOST = "127.0.0.1"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def listen(port: int) -> socket.socket:
    """Bind `port` on loopback, or any free port for 0."""
    try:
        return socket.create_server((HOST, port))
    except OSError as error:
        raise InputError(f"cannot listen on port {port}: {error.strerror}; try --port 0") from error


def serve(nla: NLA, listener: socket.socket) -> None:
    """Serve the viewer for `nla` on `listener` until interrupted."""
    config = uvicorn.Config(make_app(nla), log_level="warning", timeout_graceful_shutdown=1)
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def make_app(nla: NLA) -> FastAPI:
    handlers = RequestHandlers(nla)
    executor = ThreadPoolExecutor(1)
    empty_transcript = Transcript.from_nla(nla)

    async def run_in_queue(call: Callable[..., Json], *arguments: Any) -> Json:
        """Run model calls one at a time, in arrival order."""
        return await asyncio.wrap_future(executor.submit(call, *arguments))

    async def warm_up() -> None:
        with suppress(InputError):  # the first request raises it again, and reports it
            for call in handlers.make_warmup_calls():
                await run_in_queue(call)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        warmup_task = asyncio.create_task(warm_up())
        yield
        warmup_task.cancel()
        executor.shutdown(wait=False, cancel_futures=True)

    # FastAPI's own documentation pages load scripts from the network.
    app = FastAPI(title="nla view", lifespan=lifespan, docs_url=None, redoc_url=None)
    app.middleware("http")(_check_request)
    app.exception_handler(InputError)(lambda _, error: _make_error_response(400, str(error)))
    app.exception_handler(RequestValidationError)(_handle_validation_error)

    @app.get("/")
    def get_page() -> HTMLResponse:
        return HTMLResponse(empty_transcript.html(LIMITS))

    @app.get("/api/about")
    def get_about() -> Json:
        return empty_transcript.about | {"limits": LIMITS}

    @app.post("/api/tokenize")
    def tokenize(request: schemas.TokenizeRequest) -> Json:
        return handlers.tokenize(request)

    @app.post("/api/chat")
    async def chat(request: schemas.ChatRequest) -> Json:
        await asyncio.to_thread(handlers.check_chat, request)
        return await run_in_queue(handlers.chat, request)

    @app.post("/api/explain")
    async def explain(request: schemas.ExplainRequest) -> Json:
        return await run_in_queue(handlers.explain, request)

    @app.post("/api/score")
    async def score(request: schemas.ScoreRequest) -> Json:
        return await run_in_queue(handlers.score, request)

    @app.post("/api/steer")
    async def steer(request: schemas.SteerRequest) -> Json:
        return await run_in_queue(handlers.steer, request)

    return app


async def _check_request(
    request: Request, call_next: Callable[[Request], Awaitable[Response]]
) -> Response:
    """Reject cross-origin requests, DNS rebinding and oversized bodies."""
    headers = request.headers
    host = headers.get("host", "")
    if host.partition(":")[0] not in (HOST, "localhost"):
        return _make_error_response(403, f"the Host header must be {HOST} or localhost")
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return _make_error_response(403, "the Origin header must be that of this server")
    if request.method == "POST":
        if "transfer-encoding" in headers:
            return _make_error_response(411, "a request must have a Content-Length")
        if int(headers.get("content-length", 0)) > LIMITS["bytes"]:
            return _make_error_response(413, f"a request may have at most {LIMITS['bytes']} bytes")
        if not headers.get("content-type", "").startswith("application/json"):
            return _make_error_response(415, "send JSON, with Content-Type: application/json")
    response = await call_next(request)
    response.headers.update(_SECURITY_HEADERS)
    return response


def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    first_error = error.errors()[0]
    field = ".".join(map(str, first_error["loc"][1:])) or "body"
    return _make_error_response(400, f"{field}: {first_error['msg']}")


def _make_error_response(status: int, message: str) -> Response:
    return JSONResponse({"error": message.encode(errors="replace").decode()}, status)
