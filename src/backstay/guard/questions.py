"""The tool with which a model asks a person."""

from backstay.core.errors import DefinitionError, InvalidInput
from backstay.core.tool import tool


@tool(effect="read")
def ask_user(question: str, choices: list[str] | None = None) -> str:
    """Ask the user a question, and wait for the answer. Give choices if there are only a few sensible answers."""
    raise DefinitionError("ask_user is answered through Runtime.answer(). Give it to an agent as a tool.")


ask_user.asks_person = True


def chosen(choices: list[str], answer: object) -> str:
    """Return the choice that an answer names, whatever its case and the space around it. Raise if it names none."""
    if isinstance(answer, str) and answer in choices:
        return answer
    alike = {each for each in choices if each.strip().casefold() == str(answer).strip().casefold()}
    if len(alike) != 1:
        raise InvalidInput(f"The answer must be one of {', '.join(map(repr, choices))}. The question is still open.")
    return alike.pop()
