"""The HTTP routes. They trust their caller, whose token sandfleet has checked."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import orjson
from aiohttp import web

from .cell import Cell
from .contexts import Contexts

MAX_REQUEST_BYTES = 64 << 20
CONTEXTS = web.AppKey("contexts", Contexts)
routes = web.RouteTableDef()


async def read_object(request: web.Request) -> dict[str, Any]:
    try:
        body = orjson.loads(await request.read() or b"{}")
    except orjson.JSONDecodeError as error:
        raise web.HTTPBadRequest(text=f"the body is not JSON: {error}") from error
    if not isinstance(body, dict):
        raise web.HTTPBadRequest(text="the body must be a JSON object")
    return body


def text_in(body: dict[str, Any], name: str) -> str | None:
    value = body.get(name)
    if not isinstance(value, str | None):
        raise web.HTTPBadRequest(text=f"{name}: must be a string")
    return value


def variables_in(body: dict[str, Any]) -> dict[str, str]:
    variables = body.get("env_vars") or {}
    if not isinstance(variables, dict) or not all(isinstance(value, str) for value in variables.values()):
        raise web.HTTPBadRequest(text="env_vars: must be an object whose values are strings")
    if any(not name or "=" in name or "\0" in name + value for name, value in variables.items()):
        raise web.HTTPBadRequest(
            text="env_vars: a name cannot be empty or hold '=', and nothing can hold NUL"
        )
    return variables


@routes.get("/health")
async def health(request: web.Request) -> web.Response:
    return web.json_response("OK")


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    """Answers with a line of JSON for each output, as it comes."""
    body = await read_object(request)
    code = text_in(body, "code")
    context_id = text_in(body, "context_id")
    language = text_in(body, "language")
    if code is None:
        raise web.HTTPBadRequest(text="code: is missing")
    if context_id and language:
        raise web.HTTPBadRequest(text="a context has its own language: send context_id or language")
    cell = Cell(code, variables_in(body))
    contexts = request.app[CONTEXTS]
    context = contexts.find(context_id) if context_id else contexts.default_for(language)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with contextlib.closing(cell), contextlib.suppress(ConnectionError):
        context.submit(cell)
        await response.prepare(request)
        while lines := await cell.read():
            await response.write(lines)
    return response


@routes.get("/contexts")
async def list_contexts(request: web.Request) -> web.Response:
    return web.json_response([context.show() for context in request.app[CONTEXTS].by_id.values()])


@routes.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    body = await read_object(request)
    context = await request.app[CONTEXTS].create(text_in(body, "language"), text_in(body, "cwd"))
    return web.json_response(context.show())


@routes.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    await request.app[CONTEXTS].find(request.match_info["id"]).restart()
    return web.json_response(None)


@routes.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    contexts = request.app[CONTEXTS]
    contexts.remove(contexts.find(request.match_info["id"]))
    return web.json_response(None)


async def keep_kernels(app: web.Application) -> AsyncIterator[None]:
    contexts = app[CONTEXTS]
    for context in [contexts.default_for(language) for language in ("python", "javascript")]:
        await context.until_started()
    yield
    await contexts.close()


def application(contexts: Contexts) -> web.Application:
    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    app[CONTEXTS] = contexts
    app.add_routes(routes)
    app.cleanup_ctx.append(keep_kernels)
    return app
