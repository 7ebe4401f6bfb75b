"""A coding agent that mends a failing test inside a sandbox. Then its changes are taken back.

    python examples/coder.py
    python examples/coder.py --model anthropic:claude-sonnet-5-5 --keep

It needs Linux and bubblewrap: commands can write only the project, and have no network.
With no `--model` a script plays the model, so no key is needed.
"""

import argparse
from pathlib import Path

from backstay import Agent, BackstayError, Budget, Runtime, events
from backstay.sandbox import Sandbox, bubblewrap, execute, file_tools
from backstay.testing import ScriptedModel, call

PROJECT = {
    "total.sh": 'total=0\nfor n in "$@"; do total=$((total - n)); done\necho $total\n',
    "test.sh": 'got=$(sh total.sh 2 3)\n[ "$got" = 5 ] && echo PASS || { echo "FAIL: got $got, not 5"; exit 1; }\n',
}
SCRIPT = [
    call("execute", command="sh test.sh"),
    call("read_file", path="total.sh"),
    call("edit_file", path="total.sh", old="total - n", new="total + n"),
    call("execute", command="sh test.sh"),
    "total.sh subtracted where it should add. The test passes now.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="such as anthropic:claude-sonnet-5-5")
    parser.add_argument("--folder", type=Path, default=Path("example-coder"), help="where the project and store go")
    parser.add_argument("--keep", action="store_true", help="do not undo the changes")
    given = parser.parse_args()
    project = given.folder / "project"
    if not project.exists():
        project.mkdir(parents=True)
        for name, text in PROJECT.items():
            (project / name).write_text(text)

    coder = Agent(
        "coder",
        model=given.model or ScriptedModel(SCRIPT),
        instructions="You mend code. Change as little as you can, never the tests, and run the tests to check.",
        tools=[*file_tools, execute],
        budget=Budget(steps=20, seconds=600),
    )
    sandbox = bubblewrap(project)
    # The store lies outside the project, where no command can reach it.
    with Runtime(given.folder / "agents.db", resources={Sandbox: lambda run: sandbox}) as rt:
        run = rt.start(coder, "`sh test.sh` fails. Find out why, and mend it.")
        for event in rt.events(run.id):
            match event:
                case events.CallStarted():
                    print(f"> {event.tool} {event.arguments}")
                case events.CallFinished() | events.CallFailed():
                    print(event.result)
        print("Agent:", rt.wait(run.id).output)
        if not given.keep:
            for change in rt.undo(run.id, dry_run=True).reverted:
                print(f"To undo it:\n{change.diff}")
            print("Undone:", [each.target for each in rt.undo(run.id).reverted])


if __name__ == "__main__":
    try:
        main()
    except BackstayError as error:
        raise SystemExit(str(error)) from None
