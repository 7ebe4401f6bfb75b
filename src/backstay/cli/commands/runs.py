"""The commands that only read the store."""

import json
import textwrap
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import Annotated

import msgspec

from backstay import Document, InvalidInput, Prompt, Run, Usage, events
from backstay.cli import apps, follower, lookup
from backstay.cli.console import (
    format_cost,
    format_time,
    format_usage,
    note,
    one_line,
    sanitize,
    say,
    say_json,
    say_table,
    to_json_data,
)
from backstay.cli.options import Common, LatestRun, Limit, argument, flag, option
from backstay.cli.times import parse_time
from backstay.models import Call, Reasoning, Text, ToolResult
from backstay.types import Content, Part

_BREAKDOWNS = ("model", "tool", "agent", "caller", "group", "day")
AgentName = Annotated[str | None, option("NAME", "Only this agent's.")]
CallerId = Annotated[str | None, option("ID", "Only this caller's.")]
Group = Annotated[str | None, option("NAME", "Only this group's.")]


def runs(
    common: Common,
    status: Annotated[str | None, option("STATUS", "Only those that are, say, waiting or failed.")] = None,
    reason: Annotated[str | None, option("REASON", "Only those with this reason, such as steps.")] = None,
    since: Annotated[str | None, option("TIME", "Only those started since, as in 2h or 2026-01-31.")] = None,
    until: Annotated[str | None, option("TIME", "Only those started before.")] = None,
    thread: Annotated[str | None, option("ID", "Only this thread's.")] = None,
    agent: AgentName = None,
    caller: CallerId = None,
    group: Group = None,
    limit: Limit = 20,
) -> None:
    """List runs, newest first."""
    with apps.open_idle(apps.load(common)) as rt:
        if thread:
            thread = rt.complete_id("thread", thread)
        found = rt.runs(
            status=status,
            reason=reason,
            since=parse_time("--since", since),
            until=parse_time("--until", until),
            thread=thread,
            agent=agent,
            caller=caller,
            group=group,
            limit=limit,
        )
    rows = (
        (r.id, _status(r), _agents(r), format_time(r.created_at), format_cost(r.usage), one_line(r.title, 50))
        for r in found
    )
    head = ("RUN", "STATUS", "AGENT", "STARTED", "COST", "PROMPT")
    common.print_list([follower.run_to_json(each) for each in found], head, rows, "No runs.")


def show(
    common: Common,
    run: LatestRun = None,
    prompt: Annotated[bool, flag("--prompt", "Show what the model saw, and what fills its window.")] = False,
    step: Annotated[int | None, option("N", "The prompt of this step. By default the last.")] = None,
) -> None:
    """Show what a run has done so far, and how it stands."""
    with apps.open_idle(apps.load(common)) as rt:
        found = lookup.find_run(rt, run)
        if prompt or step is not None:
            return _show_prompt(common, rt.prompt(found, step))
        history = list(rt.events(found, follow=False))
        grants = rt.grants(rt.get(found.root).thread)
    if common.json:
        listed = [{"type": each.type, **to_json_data(each)} for each in history]
        return say_json({**follower.run_to_json(found), "events": listed, "grants": grants})
    say(f"{found.id}  {_status(found)}\nagent {_agents(found)}, thread {found.thread}\n{format_usage(found.usage)}\n")
    for event in history:
        for label, text in _event_lines(event):
            say(f"{event.at.astimezone():%H:%M:%S}  {label:<11} " + text.strip().replace("\n", "\n" + " " * 22))
    for grant in grants:
        say(f"Granted by {grant.by.id}: {grant.tool} {grant.prefix or '(every call)'}, with {grant.id}")
    if _status(found) == "cut off":
        note(f"Nothing is driving it. To go on: {common.command('resume', found.id)}", "yellow")
    elif found.status != "completed" or found.interrupted:
        follower.report(common, found)
    return None


def export(
    common: Common,
    thread: Annotated[str | None, argument("A thread's or a run's id. By default the latest run's.")] = None,
    output: Annotated[str | None, option("PATH", "Write to this file.", "--output", "-o")] = None,
    exact: Annotated[bool, flag("--exact", "Leave secrets in.")] = False,
) -> None:
    """Print a thread's journal as JSON Lines."""
    with apps.open_idle(apps.load(common)) as rt:
        lines = rt.export(lookup.find_thread(rt, thread), output, exact=exact)
    if output is None:
        for line in lines.split("\n")[:-1]:  # In ASCII, no control character reaches a terminal.
            say(json.dumps(json.loads(line), separators=(",", ":")), exact=True)


def usage(
    common: Common,
    by: Annotated[str | None, option("WHAT", f"Only one table: {', '.join(_BREAKDOWNS)}.")] = None,
    since: Annotated[str | None, option("DATE", "From this day on, as in 2026-01-31.")] = None,
    until: Annotated[str | None, option("DATE", "Up to and with this day.")] = None,
    tz: Annotated[str, option("ZONE", "The time zone of the days; UTC unless set.")] = "UTC",
    agent: AgentName = None,
    caller: CallerId = None,
    group: Group = None,
) -> None:
    """Report tokens and cost."""
    if by not in (None, *_BREAKDOWNS):
        raise InvalidInput(f"--by must be one of {', '.join(_BREAKDOWNS)}, not {by!r:.40}.")
    first = _parse_day("--since", since)
    end = _parse_day("--until", until, days_later=1)
    with apps.open_idle(apps.load(common)) as rt:
        total = rt.usage(since=first, until=end, tz=tz, agent=agent, caller=caller, group=group)
    if common.json:
        return say_json(total)
    kinds = [by] if by else _BREAKDOWNS
    parts = [(f"{kind} {key}", part) for kind in kinds for key, part in _breakdown(total, kind)]
    rows = (
        (name, f"{u.steps:,}", f"{u.tool_calls:,}", f"{u.input_tokens:,}", f"{u.output_tokens:,}", format_cost(u))
        for name, u in [*parts, ("total", total)]
    )
    return say_table(("", "STEPS", "CALLS", "TOKENS IN", "TOKENS OUT", "COST"), rows)


def _show_prompt(common: Common, prompt: Prompt) -> None:
    if common.json:
        return say_json({**to_json_data(prompt), "messages": msgspec.to_builtins(prompt.messages)})
    say(f"{prompt.run}, step {prompt.step} of {prompt.steps}, to {prompt.model}")
    sections = [("instructions", prompt.instructions)]
    sections += [(f"tool {each.name}", f"{each.description}\n{json.dumps(each.schema)}") for each in prompt.tools]
    if prompt.output_schema:
        sections.append(("output schema", json.dumps(prompt.output_schema)))
    for message in prompt.messages:
        heading = f"result of {message.tool}" if isinstance(message, ToolResult) else message.role
        sections.append((heading, "\n".join(map(_part_text, message.parts))))
    for heading, text in sections:  # The text is indented, so that none of it can pass for a heading.
        say(f"\n[{heading}]\n" + textwrap.indent(sanitize(text), "  "))
    rows = [*prompt.estimate.items(), ("total, estimated", sum(prompt.estimate.values()))]
    if prompt.input_tokens is not None:
        rows.append(("total, by the provider", prompt.input_tokens))
    say("")
    return say_table(("IN THE WINDOW", "TOKENS"), ((kind, f"{size:,}") for kind, size in rows))


def _part_text(part: Part | Content) -> str:
    match part:
        case Text(text=text):
            return text
        case Reasoning(text=text):
            return f"(reasoning) {text}"
        case Call():
            return f"→ {part.name} {part.arguments}"
        case Document():
            return part.quoted()
    return f"({part!r:.200})"


def _breakdown(total: Usage, kind: str) -> list[tuple[str, Usage]]:
    breakdowns = {
        "model": total.by_model,
        "tool": total.by_tool,
        "agent": total.by_agent,
        "caller": total.by_caller,
        "group": total.by_group,
        "day": total.by_day,
    }
    return list(breakdowns[kind].items())


def _status(run: Run) -> str:
    if run.status == "running" and run.reason == "agent_missing":  # An idle runtime has no agents at all.
        return "cut off"
    return f"{run.status} ({run.reason})" if run.status in ("stopped", "failed") or run.is_held else run.status


def _agents(run: Run) -> str:
    return run.agent if run.last_agent == run.agent else f"{run.agent} → {run.last_agent}"


def _event_lines(event: events.Event) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each line that `show` prints for an event."""
    match event:
        case events.MessageSent():
            yield "user", event.text
        case events.Replied() if event.text.strip():
            yield "model", event.text
        case events.AttemptFailed():
            if event.kept:
                yield "model", event.kept
            yield "no reply", event.message
        case events.CallStarted():
            yield "call", f"{event.tool} {event.arguments}" + (f"\nas run {event.child}" if event.child else "")
        case events.CallWaiting():
            yield "waits", f"{event.tool}, for a {event.kind}, under the key {event.key}\n{event.note}"
        case events.CallFinished():
            yield "result", event.result
        case events.CallFailed():
            yield event.outcome.replace("_", " "), f"{event.tool}: {event.result}"
        case events.HandedOff():
            yield "handoff", f"{event.by} to {event.agent}"
        case events.ApprovalAsked():
            yield "asked", f"{event.tool} {event.arguments} ({event.approval})"
        case events.ApprovalDecided():
            yield event.verdict, f"by {event.by or 'its deadline'}" + (f": {event.reason}" if event.reason else "")
        case events.Note(kind="attempted" | "compaction_failed"):
            yield "compaction", f"Asked for a {event.text}." if event.kind == "attempted" else event.text
        case events.Note() if event.text or event.kind in ("crashed", "resumed"):
            yield event.kind, event.text


def _parse_day(name: str, text: str | None, days_later: int = 0) -> date | None:
    try:
        return None if text is None else datetime.strptime(text.strip(), "%Y-%m-%d").date() + timedelta(days=days_later)
    except (ValueError, OverflowError):
        raise InvalidInput(f"{name} takes a day as year-month-day, as in 2026-01-31, not {text!r:.40}.") from None
