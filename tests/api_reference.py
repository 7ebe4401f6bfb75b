"""The pages of docs/reference/api, made from the signatures and docstrings of the public names."""

import inspect
import re

import docstring_parser

from backstay import AsyncRuntime
from tests import public_names
from tests.components import ROOT

FOLDER = ROOT / "docs/reference/api"
SIGNATURE_WIDTH = 76
NOTICE = "<!-- Written by `python -m tests.surface`. Edit the docstrings, not this page. -->\n<!-- fmt:off -->"
INTRODUCTION = """\
These pages list every public Python name, with its signature and docstring.

The compatibility promise covers what this manual shows, and nothing else. Any other name, any other import path, and
any name that starts with `_` may change in any release. That includes the name of a type that appears in a signature
but has no entry of its own."""
RUNTIME_INTRODUCTION = """\
Import `Runtime` or `AsyncRuntime` from `backstay`. They have the same arguments and methods, which are listed once,
under `AsyncRuntime`. `rt` stands for an instance of either; with `Runtime`, leave out `await`.
See also [Runs and threads](../runs.md)."""


def write():
    """Replace the pages on disk."""
    texts = pages()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for page in FOLDER.iterdir():
        page.unlink()
    for name, text in texts.items():
        (FOLDER / name).write_text(text, "utf-8")


def pages():
    """Return the text of each page, by its file name."""
    exported = {module: public_names.exports(module) for module in public_names.MODULES}
    # A name that both `backstay` and a feature's module export is described on the feature's page, which comes later.
    homes = {identity(each): home(module, each) for module, names in exported.items() for each in names}
    top_level = {each.name: each for each in exported["backstay"]}
    errors = [each for each in top_level.values() if each.kind == "exception"]
    runtime = [
        "## Runtime",
        prose(top_level["Runtime"].doc),
        *entry(top_level["AsyncRuntime"], homes),
    ]
    texts = {
        "index.md": index_page(exported, homes),
        "runtime.md": page("The runtime", RUNTIME_INTRODUCTION, *runtime),
        "errors.md": page("Errors", "Import these from `backstay`.", error_tree(errors), *entries(errors, homes)),
    }
    for module, names in exported.items():
        texts[module_file(module)] = module_page(module, names, homes)
    for service in public_names.SERVICES:
        texts[service_file(service)] = service_page(service)
    return texts


def module_file(module):
    return module.removeprefix("backstay.").removeprefix("integrations.").replace(".", "-") + ".md"


def service_file(service):
    return f"rt-{service}.md"


def home(module, public):
    """Return the file name of the page that describes an exported name."""
    if public.name in ("Runtime", "AsyncRuntime"):
        return "runtime.md"
    if module == "backstay" and public.kind == "exception":
        return "errors.md"
    return module_file(module)


def identity(public):
    """Return a key that is the same wherever one object is exported under one name."""
    return public.name, id(public.value)


def is_exported(cls, homes):
    return (cls.__name__, id(cls)) in homes


def link(name, value, homes):
    return f"[`{name}`]({homes[name, id(value)]}#{name.lower()})"


def topic_link(file_name):
    """Link to a reference page, by its title."""
    title = (FOLDER.parent / file_name).read_text("utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{title}](../{file_name})"


def page(title, *blocks):
    return "\n\n".join([f"# {title}", NOTICE, *filter(None, blocks)]) + "\n"


def index_page(exported, homes):
    def names_on(file_name):
        names = {each.name for module in exported.values() for each in module if homes[identity(each)] == file_name}
        return ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.lower(), name)))

    titles = {"runtime.md": "The runtime", "backstay.md": "backstay", "errors.md": "Errors"}
    titles.update({module_file(module): module for module in exported})
    modules = [f"| [{title}]({file_name}) | {names_on(file_name)} |" for file_name, title in titles.items()]
    services = [
        f"| [rt.{service}]({service_file(service)}) | {' '.join(service_doc(service).splitlines())} |"
        for service in public_names.SERVICES
    ]
    return page(
        "Python API",
        INTRODUCTION,
        "## Modules",
        "\n".join(["| Page | Names |", "|---|---|", *modules]),
        "## Services",
        "A service is a group of methods on a runtime, which these pages call `rt`.",
        "\n".join(["| Page | Purpose |", "|---|---|", *services]),
    )


def module_page(module, names, homes):
    here = [each for each in names if homes[identity(each)] == module_file(module)]
    elsewhere = [each for each in names if each not in here and each.kind != "exception"]
    introduction = f"Import these names from `{module}`. See also {topic_link(public_names.MODULES[module])}."
    if elsewhere:
        links = ", ".join(link(each.name, each.value, homes) for each in elsewhere)
        introduction += f"\nThe module also exports {links} and the [errors](errors.md)."
    return page(module, introduction, *entries(here, homes))


def service_doc(service):
    return prose(inspect.cleandoc(getattr(AsyncRuntime, service).__doc__ or "").partition("\n\n")[0])


def service_page(service):
    introduction = (
        f"`rt` is a [runtime](runtime.md). With `Runtime`, leave out `await`. "
        f"See also {topic_link(public_names.SERVICES[service])}."
    )
    members = [block for member in public_names.service_members(service) for block in description(member, level=2)]
    return page(f"rt.{service}", service_doc(service), introduction, *members)


def error_tree(errors):
    def branch(base, depth):
        for error in errors:
            if base in error.value.__bases__:
                yield f"{'    ' * depth}- [`{error.name}`](#{error.name.lower()})"
                yield from branch(error.value, depth + 1)

    return "\n".join(branch(Exception, depth=0))


def entries(names, homes):
    return [block for public in names for block in entry(public, homes)]


def entry(public, homes):
    """Return the blocks of Markdown for an exported name and its members."""
    blocks = description(public, level=2)
    if inspect.isclass(public.value):
        bases = [link(base.__name__, base, homes) for base in public.value.__bases__ if is_exported(base, homes)]
        if bases:
            blocks.append(f"A subclass of {' and '.join(bases)}.")
    blocks.append("\n".join(item(f"`{field.name}`", field.doc) for field in public.fields if field.doc))
    constants = [member for member in public.members if member.kind == "constant"]
    blocks.append("\n".join(item(f"`{member.name}`", member.doc) for member in constants))
    for member in public.members:
        is_described_under_base = member.defined_in is not public.value and is_exported(member.defined_in, homes)
        if member.kind == "constant" or is_described_under_base:
            continue
        blocks += description(member, level=3)
        attribute = member.name.rpartition(".")[2]
        if public.value is AsyncRuntime and attribute in public_names.SERVICES:
            blocks.append(f"Its methods are listed under [rt.{attribute}]({service_file(attribute)}).")
    return blocks


def description(public, level):
    """Return the heading, the signature and the docstring of one name."""
    is_called = public.kind in ("function", "method", "tool")
    title = public.name.replace("AsyncRuntime.", "rt.") + ("()" if is_called else "")
    blocks = [f"{'#' * level} {title}"]
    if code := signature(public):
        blocks.append(f"```py\n{code}\n```")  # not `python`, which the tests would run
    if public.kind == "tool":
        blocks.append("A tool to give to an agent. The model is told:")
        return [*blocks, re.sub(r"(?m)^", "> ", "\n\n".join(docstring(public.doc))).replace("> \n", ">\n")]
    return [*blocks, *docstring(public.doc)]


def signature(public):
    name = public.name.rpartition(".")[2]
    if public.kind == "property":
        return f"{name}: {public.type}"
    if public.parameters is None:
        return ""
    start = {"class": "class ", "tool": ""}.get(public.kind, "def ")
    if inspect.iscoroutinefunction(public.value) or inspect.isasyncgenfunction(public.value):
        start = "async def "
    end = f" -> {public.type}" if public.type else ""
    parts = list(parameter_list(public.parameters))
    one_line = f"{start}{name}({', '.join(parts)}){end}"
    if len(one_line) <= SIGNATURE_WIDTH:
        return one_line
    return "\n".join([f"{start}{name}(", *(f"    {part}," for part in parts), f"){end}"])


def parameter_list(parameters):
    """Yield each parameter as it is written in a signature, with the markers `/` and `*` between them."""
    kinds = [None, *(parameter.kind for parameter in parameters), None]
    for parameter, before, after in zip(parameters, kinds, kinds[2:], strict=False):
        if parameter.kind == parameter.KEYWORD_ONLY and before not in (parameter.kind, parameter.VAR_POSITIONAL):
            yield "*"
        yield str(parameter)
        if parameter.kind == parameter.POSITIONAL_ONLY and after != parameter.kind:
            yield "/"


def docstring(text):
    """Return a docstring as blocks of Markdown, with its Google-style sections as lists."""
    if not re.search(r"^(Args|Attributes|Returns|Yields|Raises):$", text, re.MULTILINE):
        return [prose(text)]
    parsed = docstring_parser.parse(text, style=docstring_parser.DocstringStyle.GOOGLE)
    items = [item(f"`{each.arg_name}`", each.description) for each in parsed.params]
    items += [item("Yields" if each.is_generator else "Returns", each.description) for each in parsed.many_returns]
    items += [item(f"Raises `{each.type_name}`", each.description) for each in parsed.raises]
    return [prose((parsed.description or "").strip()), "\n".join(items)]


def item(label, text):
    return f"- {label}: {prose(' '.join(text.split()))}" if text else f"- {label}"


def prose(text):
    """Escape what Markdown would take for a tag or for emphasis, except in code."""
    code_or_special = r"(?ms)(^```.*?^```|^    [^\n]*|`[^`]*`)|[<*]"
    return re.sub(code_or_special, lambda found: found[1] or {"<": "&lt;", "*": r"\*"}[found[0]], text)
