"""The types of the parameters by which a route gets the app's state, its caller's view, and ids from its path."""

from typing import Annotated

from fastapi import Depends, Request
from pydantic import AfterValidator

from backstay import AsyncRuntime
from backstay.server.state import AppState

# It stands for a slash within an id while the path is matched. No id contains it, as it is not printable.
SLASH = "\x1f"


async def _app_state(request: Request) -> AppState:
    state: AppState = request.app.state.backstay
    return state


async def _view(request: Request) -> AsyncRuntime:
    state = await _app_state(request)
    return state.runtime.as_caller(request.state.caller)


State = Annotated[AppState, Depends(_app_state)]
View = Annotated[AsyncRuntime, Depends(_view)]
Id = Annotated[str, AfterValidator(lambda given: given.replace(SLASH, "/"))]
