"""Checks the store, the settings, the keys, the sandbox and the model, by using each."""

import asyncio
import functools
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from backstay import BackstayError, ModelError, RuntimeOptions
from backstay.cli import apps
from backstay.cli.commands.model_trials import TRIALS, Finding, try_model
from backstay.cli.config import models
from backstay.cli.console import count, say, say_json
from backstay.cli.options import Common, ModelOptions
from backstay.models import Endpoints, Models, Request, Text, UserMessage, provider_keys, setting
from backstay.stores import display_name

_TIMEOUT_SECONDS = 60


def doctor(common: Common, model: ModelOptions) -> int:
    """Check the store, the settings, the keys, the sandbox and the model.

    It sends the model one short request. With --model it also tries tools, structured output, an image and reasoning.
    """
    app = apps.load(common)
    answering: list[Models] = []
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "store": functools.partial(_check_store, app),
        "settings": _check_settings,
        "keys": _check_keys,
        "sandbox": _check_sandbox,
        "model": functools.partial(_check_models, app, model, answering),
    }
    if model.model is not None:
        checks |= {name: functools.partial(map, functools.partial(try_model, name), answering) for name in TRIALS}
    found = []
    for name, check in checks.items():
        for status, detail in _findings(check):
            found.append({"check": name, "status": status, "detail": detail})
            if not common.json:
                say(f"{status:<8} {name:<9} {detail}")
    if common.json:
        say_json(found)
    return int(any(each["status"] == "failed" for each in found))


def _findings(check: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """Yield a check's findings. An error that it raises becomes a last, failed one."""
    try:
        yield from check()
    except (BackstayError, OSError) as error:
        yield "failed", str(error)


def _check_store(app: RuntimeOptions) -> Iterator[Finding]:
    path = app.location
    if isinstance(path, Path):
        path = path.absolute()
    if isinstance(path, Path) and not path.exists():
        above = next(folder for folder in path.parents if folder.exists())
        if above.is_dir() and os.access(above, os.W_OK):
            yield "ok" if app.store is None else "warning", f"{path} does not exist yet. The first run makes it."
        else:
            yield "failed", f"{path} cannot be made, as {above} is not a writable folder. Choose another with --store."
        return
    with apps.open_idle(app) as rt:
        rt.check_store()
        yield "ok", f"{display_name(path)} is sound, with {count(sum(rt.status().runs.values()), 'run')}."


def _check_settings() -> Iterator[Finding]:
    from backstay.cli.config import settings

    found = settings.load(Path.cwd(), quiet=True)
    yield "ok", f"Read {' and '.join(map(str, found.files))}." if found.files else "There is no backstay.toml."
    if found.warning:
        yield "warning", found.warning


def _check_keys() -> Iterator[Finding]:
    names = list(dict.fromkeys(name for names in provider_keys().values() for name in names if setting(name)))
    yield ("ok", f"{', '.join(names)} found.") if names else ("warning", "No provider's key is set.")


def _check_sandbox() -> Iterator[Finding]:
    from backstay.cli.config import settings
    from backstay.cli.terminal_agent import workspace

    sandbox, warning = workspace.sandbox_for(Path.cwd(), settings.load(Path.cwd(), quiet=True).sandbox)
    result = asyncio.run(sandbox.execute("exit 7"))
    if result.exit_code != 7:
        yield "failed", f"A command did not run: {result.output}"
    else:
        yield ("warning", warning) if warning else ("ok", f"A command ran in {type(sandbox).__name__.lower()}.")
    yield from (("warning", each) for each in sandbox.unenforced)


def _check_models(app: RuntimeOptions, options: ModelOptions, answering: list[Models]) -> Iterator[Finding]:
    """Ask each model once, and add those that answer to `answering`."""
    from backstay.cli.config import settings

    found = settings.load(Path.cwd(), quiet=True)
    members = [member for agent in app.agents.values() for member in agent.with_subagents() if not member.is_workflow]
    own = [model for member in members if (model := models.fixed(member.model))]
    for name in dict.fromkeys(member.name for member in members if models.fixed(member.model) is None):
        yield "ok", f"A function chooses the model of agent {name} for each run, so that model is not checked here."
    own += app.catalog.models.values() if app.catalog else ()
    bases = own if (own or members) and options.model is None else [found.model_for(options.model)]
    chosen = [models.chosen(options, found.profiles, base) or base for base in bases]
    candidates = [model for each in chosen for model in models.fallback_chain(each)]
    for number, model in enumerate(candidates):
        if model not in candidates[:number]:
            finding = asyncio.run(_ask(model))
            if finding[0] == "ok":
                answering.append(model)
            yield finding


async def _ask(model: Models) -> Finding:
    """Send the model one short request, and return how that went."""
    endpoints = Endpoints()
    began = time.monotonic()
    try:
        (endpoint,) = endpoints.resolve(model)
        bounds = endpoint.ceiling(100)
        max_tokens = min(bounds.min_output_tokens, bounds.max_output_tokens)
        request = Request("", [UserMessage((Text("Say OK."),))], max_output_tokens=max_tokens)
        await asyncio.wait_for(endpoint.ask(request, lambda *_: None), _TIMEOUT_SECONDS)
    except TimeoutError:
        return "failed", f"{endpoint.name} gave no answer in {_TIMEOUT_SECONDS} s. Check its address, and any proxy."
    except ModelError as error:
        return "failed", str(error)
    finally:
        await endpoints.close()
    unpriced = " Its price is not known, so a money limit needs --price." if bounds.input_rate is None else ""
    return "ok", f"{endpoint.name} answered in {time.monotonic() - began:.1f} s.{unpriced}"
