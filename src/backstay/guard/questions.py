"""The tool with which a model asks a person."""

from backstay.core.errors import DefinitionError
from backstay.core.tool import tool


@tool(effect="read")
def ask_user(question: str, choices: list[str] | None = None) -> str:
    """Ask the user a question, and wait for the answer. Give choices if there are only a few sensible answers."""
    raise DefinitionError("ask_user is answered through Runtime.answer(). Give it to an agent as a tool.")


ask_user.asks_person = True
