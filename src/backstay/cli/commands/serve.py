"""`backstay serve`: the API and the web app in one process, which also drives the runs."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import signal
import socket
import webbrowser
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any

from backstay import AsyncRuntime, Caller
from backstay.cli import agents, apps
from backstay.cli.config import models
from backstay.cli.console import note, say
from backstay.cli.options import Common, Decider, ModelOptions, option
from backstay.core.errors import DefinitionError, InvalidInput
from backstay.runtime.options import RuntimeOptions

if TYPE_CHECKING:
    from fastapi import FastAPI

GRACE = 10


def serve(
    common: Common,
    model: ModelOptions,
    address: Annotated[str, option("ADDRESS", "Where to listen; 127.0.0.1 unless set.", "--host")] = "127.0.0.1",
    port: Annotated[int, option("N", "8000 unless set. 0 takes a free one.")] = 8000,
    allow_host: Annotated[list[str] | None, option("NAME", "A name that clients reach it by. Repeatable.")] = None,
    rate: Annotated[int | None, option("N", "Requests a minute for each user; 3000 unless set.")] = None,
    context: Annotated[str | None, option("JSON", "The context of every run, for the agents of the app.")] = None,
) -> None:
    """Serve the web app and the HTTP API, and print a link that signs you in.

    Without --app, the built-in agent works on the files of this folder, in a sandbox.
    """
    settings, fixed = apps.load(common), agents.context_of(common, context)
    if common.app is None:
        settings, fixed = _built_in(settings, model)
    elif model != ModelOptions():
        raise InvalidInput("The model options are for the built-in agent. With --app, give the models in its code.")
    you = Caller(Decider().caller().id, ["admin"])
    host(settings, common, address=address, port=port, caller=you, context=fixed, hosts=allow_host or (), rate=rate)


def host(
    settings: RuntimeOptions,
    common: Common,
    *,
    address: str,
    port: int,
    caller: Caller,
    context: Any = None,
    browser: bool = False,
    hosts: Sequence[str] = (),
    rate: int | None = None,
) -> None:
    """Serve until a signal comes. The link is for `caller`, who is added to the store's users if they are new."""
    try:
        import uvicorn  # noqa: F401

        from backstay.server import Limits, create_app
    except ImportError:
        raise DefinitionError("The server needs more packages: pip install 'backstay[server]'.") from None
    runtime = apps.made(AsyncRuntime, settings, "none" if settings.drive == "none" else "all")
    limits = Limits() if rate is None else Limits(rate=rate)

    async def context_for(_: Caller, agent: str, given: Any) -> Any:
        if given is not None:
            raise InvalidInput("This server takes no context from clients. Leave it out; `serve --context` sets one.")
        return context

    app = create_app(runtime, context=context_for, hosts=[address, *hosts], limits=limits)

    async def live(listener: socket.socket) -> None:
        async with runtime:
            await runtime.users._ensure(caller)
            name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            url = f"http://{f'[{name}]' if ':' in name else name}:{listener.getsockname()[1]}"
            link = f"{url}/v1/sign-in?code={await runtime.users.link(caller.id, tenant=caller.tenant)}"

            def announce() -> None:
                note(f"Serving at {url}. This link signs you in as {caller.id}, once. Ctrl-C stops the server.")
                say(json.dumps({"url": url, "link": link}) if common.json else link, exact=True)
                if browser:
                    asyncio.get_running_loop().run_in_executor(None, webbrowser.open, link)

            await _run(app, runtime, listener, announce)

    _allow_many_sockets()
    with _listening(address, port) as listener:
        asyncio.run(live(listener))


async def _run(app: "FastAPI", runtime: AsyncRuntime, listener: socket.socket, announce: Callable[[], None]) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        def capture_signals(self) -> Any:
            """Uvicorn's own raises the signal again at the end, which would cut off the runtime's orderly close."""
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, self.handle_exit)
            announce()
            return contextlib.nullcontext()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for each in list(self.server_state.connections):
                if each.transport.get_write_buffer_size():  # a client that does not read would hold up the end
                    each.transport.abort()
            app.state.site.stop()
            await super().shutdown(sockets)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C does not wait for tools
            await runtime.close(GRACE)

    # No access log: it would hold the codes of sign-in links.
    quiet: dict[str, Any] = {"access_log": False, "log_level": "warning", "server_header": False}
    await Server(uvicorn.Config(app, ws="none", timeout_graceful_shutdown=GRACE, **quiet)).serve([listener])


def _built_in(base: RuntimeOptions, model: ModelOptions) -> tuple[RuntimeOptions, Any]:
    """The settings, and the context of the runs."""
    from backstay.cli.config import settings
    from backstay.cli.terminal_agent import builtin, workspace
    from backstay.sandbox import Sandbox

    @functools.cache
    def sandbox_in(folder: str) -> Sandbox:
        """A run that a command began in another folder must go on there."""
        return workspace.sandbox_for(Path(folder), settings.load(Path(folder), quiet=True).sandbox)[0]

    try:
        app = builtin.app(base, Path.cwd(), None, model.model)
    except DefinitionError as error:
        if model != ModelOptions():
            raise
        note(f"There is no agent to chat with, but the store can be browsed. {error}", "yellow")
        return base, None
    catalog = app.settings.catalog
    if catalog and (chosen := models.chosen(model, app.profiles, app.agent.model)):
        app.agent.model, catalog.models = chosen, MappingProxyType({**catalog.models, "default": chosen})
    resources = {**app.settings.resources, Sandbox: lambda run: sandbox_in((run.context or app.context)["folder"])}
    return dataclasses.replace(app.settings, resources=resources), app.context


def _listening(address: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidInput(f"Cannot listen on {address} port {port}: {error}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_sockets() -> None:
    """The usual limit of 1,024 open files is too few for a thousand streams and their requests to a model."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 10_000:
            resource.setrlimit(resource.RLIMIT_NOFILE, (10_000 if hard < 0 else min(hard, 10_000), hard))
