"""All that a release offers: exports with their signatures, commands with their flags, and routes.

`python -m tests.surface` writes it to tests/surface.txt, and the Python part to docs/reference/api.
"""

import inspect
import re
import sys

import typer

from tests import api_reference, public_names
from tests.components import ROOT

SNAPSHOT = ROOT / "tests/surface.txt"


def usage(public):
    """Return a name as it is called, or an exception with its base class."""
    if public.kind == "exception":
        return f"{public.name}: {public.value.__base__.__name__}"
    if public.parameters is None:
        return public.name
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in public.parameters]
    return f"{public.name}{inspect.Signature(untyped)}"


def exports(module):
    """Yield a line for each public name of a module, and for the members of its classes."""
    for export in public_names.exports(module):
        yield usage(export)
        if export.name != "Runtime":  # a test compares it with AsyncRuntime
            yield from map(usage, export.members)
        if export.name == "AsyncRuntime":
            for service in public_names.SERVICES:
                yield from map(usage, public_names.service_members(service, prefix=export.name))


def commands(command=None, words="backstay"):
    """Each command, with its arguments and flags."""
    from backstay.cli.program import program

    command = command or typer.main.get_command(program())
    yield words, [each.opts[0] if each.opts[0][0] == "-" else each.name.upper() for each in command.params]
    for name, below in sorted(getattr(command, "commands", {}).items()):
        yield from commands(below, f"{words} {name}")


def routes():
    from backstay import AsyncRuntime
    from backstay.server import create_app

    described = create_app(AsyncRuntime()).openapi()
    for path, methods in sorted(described["paths"].items()):
        for method, route in sorted(methods.items()):
            given = sorted(each["name"] for each in route.get("parameters", ()) if each["in"] != "path")
            body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            for name in re.findall(r"#/components/schemas/([\w-]+)", str(body)):
                given += [f".{field}" for field in described["components"]["schemas"][name].get("properties", ())]
            yield " ".join([method.upper(), path, *given])


def snapshot():
    lines = [f"{name}.{line}" for name in public_names.MODULES for line in exports(name)]
    return "\n".join([*lines, *(" ".join([words, *flags]) for words, flags in commands()), *routes(), ""])


if __name__ == "__main__":
    SNAPSHOT.write_text(snapshot(), "utf-8")
    api_reference.write()
    print(f"Wrote {SNAPSHOT} and {api_reference.FOLDER}.", file=sys.stderr)
