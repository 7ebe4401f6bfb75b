"""The command that serves the API and the web app from one process, which also drives the runs."""

import asyncio
import contextlib
import functools
import json
import signal
import socket
import webbrowser
from collections.abc import Callable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Any

from backstay import AsyncRuntime, Caller, DefinitionError, InvalidInput, RuntimeOptions
from backstay.cli import agents, apps
from backstay.cli.config import models
from backstay.cli.console import note, say
from backstay.cli.options import Common, Decider, ModelOptions, option

if TYPE_CHECKING:
    from fastapi import FastAPI

GRACE_SECONDS = 10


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
    settings = apps.load(common)
    run_context = agents.parse_context(common, context)
    if common.app is None:
        settings, run_context = _built_in(settings, model)
    elif model != ModelOptions():
        raise InvalidInput("The model options are for the built-in agent. With --app, give the models in its code.")
    admin = Caller(Decider().caller().id, ["admin"])
    serve_until_signal(
        settings,
        common,
        address=address,
        port=port,
        caller=admin,
        context=run_context,
        hosts=allow_host or (),
        rate=rate,
    )


def serve_until_signal(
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
    runtime = AsyncRuntime.from_options(settings.replace(drive="none" if settings.drive == "none" else "all"))
    limits = Limits() if rate is None else Limits(rate=rate)

    async def context_for(_: Caller, agent: str, given: Any) -> Any:
        if given is not None:
            raise InvalidInput("This server takes no context from clients. Leave it out; `serve --context` sets one.")
        return context

    app = create_app(runtime, context=context_for, hosts=[address, *hosts], limits=limits)

    async def serve_on(listener: socket.socket) -> None:
        async with runtime:
            await runtime.users.ensure(caller)
            name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
            if ":" in name:
                name = f"[{name}]"
            url = f"http://{name}:{listener.getsockname()[1]}"
            link = f"{url}/v1/sign-in?code={await runtime.users.link(caller.id, tenant=caller.tenant)}"

            def announce() -> None:
                note(f"Serving at {url}. This link signs you in as {caller.id}, once. Ctrl-C stops the server.")
                say(json.dumps({"url": url, "link": link}) if common.json else link, exact=True)
                if browser:
                    asyncio.get_running_loop().run_in_executor(None, webbrowser.open, link)

            await _run_server(app, runtime, listener, announce)

    _allow_many_sockets()
    with _listen(address, port) as listener:
        asyncio.run(serve_on(listener))


async def _run_server(
    app: "FastAPI", runtime: AsyncRuntime, listener: socket.socket, announce: Callable[[], None]
) -> None:
    import uvicorn

    from backstay.server import stop_streams

    class GracefulServer(uvicorn.Server):
        def capture_signals(self) -> Any:
            """Handle the signals, and announce the server.

            Uvicorn's own method raises the signal again at the end, which would cut off the runtime's orderly close.
            """
            for each in (signal.SIGINT, signal.SIGTERM):
                signal.signal(each, self.handle_exit)
            announce()
            return contextlib.nullcontext()

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            for each in list(self.server_state.connections):
                if each.transport.get_write_buffer_size():  # A client that does not read would delay the shutdown.
                    each.transport.abort()
            stop_streams(app)
            await super().shutdown(sockets)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A second Ctrl-C does not wait for tools.
            await runtime.close(GRACE_SECONDS)

    config = uvicorn.Config(
        app,
        ws="none",
        timeout_graceful_shutdown=GRACE_SECONDS,
        access_log=False,  # It would hold the codes of sign-in links.
        log_level="warning",
        server_header=False,
    )
    await GracefulServer(config).serve([listener])


def _built_in(base: RuntimeOptions, model: ModelOptions) -> tuple[RuntimeOptions, Any]:
    """Return the options of a runtime for the built-in agent, and the context of its runs."""
    from backstay.cli.config import settings
    from backstay.cli.terminal_agent import builtin, workspace
    from backstay.sandbox import Sandbox

    @functools.cache
    def sandbox_in(folder: str) -> Sandbox:
        """Return the sandbox for a folder. A run that a command began in another folder must continue there."""
        return workspace.sandbox_for(Path(folder), settings.load(Path(folder), quiet=True).sandbox)[0]

    try:
        app = builtin.app(base, Path.cwd(), model=model.model)
    except DefinitionError as error:
        if model != ModelOptions():
            raise
        note(f"There is no agent to chat with, but the store can be browsed. {error}", "yellow")
        return base, None
    catalog = app.settings.catalog
    if catalog and (chosen := models.chosen(model, app.profiles, app.agent.model)):
        app.agent.model = chosen
        catalog.models = MappingProxyType({**catalog.models, "default": chosen})
    resources = {**app.settings.resources, Sandbox: lambda run: sandbox_in((run.context or app.context)["folder"])}
    return app.settings.replace(resources=resources), app.context


def _listen(address: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise InvalidInput(f"Cannot listen on {address} port {port}: {error}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _allow_many_sockets() -> None:
    """Raise the limit on open files. The usual 1,024 is too few for a thousand streams and their model requests."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 10_000:
            resource.setrlimit(resource.RLIMIT_NOFILE, (10_000 if hard < 0 else min(hard, 10_000), hard))
