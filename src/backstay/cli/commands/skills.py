"""The commands under `backstay skills`."""

import contextlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from backstay import Catalog, InvalidInput, NotFound, Runtime, RuntimeOptions
from backstay.cli import approval_prompt, apps
from backstay.cli.console import count, format_time, note, one_line, say, say_json, say_table
from backstay.cli.options import Common, Decider, argument, flag, option
from backstay.text import printable

if TYPE_CHECKING:
    from backstay.learning import SkillInfo, Version

Name = Annotated[str, argument("A skill's name.")]
VersionName = Annotated[str | None, argument("A version's name, such as 1.2, or its number in the log, such as @3.")]
Tenant = Annotated[str | None, option("NAME", "Include this tenant's stored skills, and not the host's.")]


def list_(common: Common, tenant: Tenant = None) -> None:
    """List the skills."""
    with _open_idle(common) as rt:
        found = rt.skills.list(tenant=tenant)
    rows = ((each.name, each.version, each.path or "stored", one_line(each.description, 80)) for each in found)
    if_empty = "There are no skills. Put one in .agents/skills/NAME/SKILL.md, or name your app with --app."
    common.print_list(found, ("SKILL", "VERSION", "PLACE", "DESCRIPTION"), rows, if_empty)


def show(common: Common, name: Name, version: VersionName = None, tenant: Tenant = None) -> None:
    """Print a skill, or an earlier version of it."""
    with _open_idle(common) as rt:
        if version is None:
            found: SkillInfo | Version = rt.skills.get(name, tenant=tenant)
        else:
            found = _find_version(rt.learning.versions(name, tenant=tenant), version)
    common.print_result(found, found.text.removesuffix("\n"))


def check(
    common: Common,
    folders: Annotated[list[Path] | None, argument("By default the agents' own.")] = None,
) -> int:
    """Say which skills cannot be read, and which depart from the specification. Exits 1 if one cannot be read."""
    from backstay.skills import find

    if folders:
        groups = [tuple(each.parent if each.is_file() else each for each in folders)]
    else:
        groups = _settings(common).skill_folders()
    skills = []
    problems = []
    for group in groups:
        found, unreadable = find(group)
        skills += [each for each in found.values() if each not in skills]
        problems += [{"path": str(path), "reason": reason} for path, reason in unreadable]
    warnings = [{"path": str(skill.path), "reason": reason} for skill in skills for reason in skill.warnings]
    if common.json:
        say_json({"skills": [each.name for each in skills], "problems": problems, "warnings": warnings})
    else:
        for kind, listed in (("error", problems), ("warning", warnings)):
            for each in listed:
                say(f"{each['path']}: {kind}: {each['reason']}")
        say(f"{count(len(skills), 'skill')} read, {count(len(problems), 'error')}, {count(len(warnings), 'warning')}.")
    return int(bool(problems))


def log(common: Common, name: Name, tenant: Tenant = None) -> None:
    """List a skill's versions, with why each came and how its runs went."""
    with _open_idle(common) as rt:
        found = rt.learning.versions(name, tenant=tenant)
    if common.json:
        say_json(found)
        return
    rows = (
        (
            f"@{each.number}*" if each.current else f"@{each.number}",
            each.version or "-",
            format_time(each.at),
            each.trigger,
            each.verdict or "-",
            each.by or "-",
            _pass_rate(each),
            f"{one_line(each.reason, 80)} {' '.join(each.runs)}",
        )
        for each in found
    )
    say_table(("#", "VERSION", "DATE", "TRIGGER", "VERDICT", "BY", "PASSED", "REASON"), rows)
    if found[0].dropped:
        back = common.command("skills", "rollback", name, *(["--tenant", tenant] if tenant else []))
        note(f"Runs go significantly worse with this version than with the one before. To go back: {back}", "yellow")


def diff(
    common: Common,
    name: Annotated[str, argument("A skill's name, or a proposal's id.")],
    old: VersionName = None,
    new: VersionName = None,
    tenant: Tenant = None,
) -> None:
    """Show a proposal, a skill's last change, or the change from one version to another (by default today's)."""
    with _open_idle(common) as rt:
        if name.startswith("proposal_"):
            text = rt.learning.proposal(name).diff
        elif (found := rt.learning.versions(name, tenant=tenant)) and old is None:
            text = found[0].diff
        else:
            before = _find_version(found, old)
            text = _find_version(found, new).diff_from(before)
    if common.json:
        say_json({"diff": text})
    else:
        say(printable(text.removesuffix("\n")), exact=True)


def review(
    common: Common,
    decider: Decider,
    proposal: Annotated[str | None, argument("A proposal's id, or a skill.")] = None,
    accept: Annotated[bool, flag("--accept", "Adopt that proposal without a question.")] = False,
    reject: Annotated[bool, flag("--reject", "Reject it without a question.")] = False,
    reason: Annotated[str, option("TEXT", "Why it is rejected. The proposer reads this.")] = "",
) -> None:
    """Go through the proposals that wait for a person."""
    from backstay.cli import proposal_prompt

    if (accept and reject) or (reason and not reject):
        raise InvalidInput("Give --accept, or else --reject, which may have a --reason.")
    with _open_idle(common) as rt:
        if proposal and proposal.startswith("proposal_"):
            found = [rt.learning.proposal(proposal)]
        else:
            found = rt.learning.proposals(status="waiting", skill=proposal)[::-1]
        if accept or reject:
            if not proposal or len(found) != 1:
                raise InvalidInput(f"Name one proposal, by its id. `{common.command('skills', 'review')}` lists them.")
            id = found[0].id
            by = decider.caller()
            done = rt.learning.accept(id, by=by) if accept else rt.learning.reject(id, by=by, reason=reason)
            common.print_result(done, f"{done.skill} {done.version}: {done.reason}")
        elif common.json:
            say_json(found)
        elif not found:
            note("No proposal waits for review.")
        elif approval_prompt.can_ask() and found[0].status == "waiting":
            proposal_prompt.review(rt, found, decider.caller())
        else:
            for each in found:
                say("\n".join(proposal_prompt.described(each)), exact=True)
                decide = f"{common.command('skills', 'review', each.id)} --accept (or --reject)"
                say(f"  To decide: {decide}\n" if each.status == "waiting" else f"  It is {each.status}. {each.reason}")


def rollback(common: Common, decider: Decider, name: Name, version: VersionName = None, tenant: Tenant = None) -> None:
    """Restore a version byte for byte; by default the one before today's."""
    with _open_idle(common) as rt:
        done = rt.learning.rollback(name, _name_or_number(version), by=decider.caller(), tenant=tenant)
    common.print_result(done, f"{name} is at {done.version} again." if done.text else f"{name} is removed.")


def _name_or_number(given: str | None) -> int | str | None:
    """Return the number in "@3". Anything else is a name, even "3"."""
    number = re.fullmatch(r"\s*@([0-9]{1,9})\s*", given or "")
    return int(number[1]) if number else given and given.strip()


def _pass_rate(version: "Version") -> str:
    if not version.scored:
        return "-"
    rate = f"{version.passed}/{version.scored}"
    return f"{rate} DROPPED" if version.dropped else rate


def _settings(common: Common) -> RuntimeOptions:
    """Return the app's options. With no app, they hold the built-in agent's skills, which need no model."""
    from backstay.cli.terminal_agent import builtin

    settings = apps.load(common)
    if common.app is None:
        return settings.replace(catalog=Catalog(models={}, skills=builtin.skills(Path.cwd())))
    return settings


def _open_idle(common: Common) -> contextlib.AbstractContextManager[Runtime]:
    return apps.open_idle(_settings(common), with_agents=True)


def _find_version(log: "list[Version]", which: str | None) -> "Version":
    """Return the version with that name or number or, if none is given, the newest."""
    for each in log:
        if _name_or_number(which) in (None, each.number, each.version):
            return each
    raise NotFound(f"The skill {log[0].skill!r} has no version {which!r:.40}. `backstay skills log` lists them.")
