"""An agent that files a claim, and says what came of it."""

from pydantic import BaseModel, field_validator

from backstay import Agent, Deferred, tool
from backstay.testing import ScriptedModel, call

DAY = 24 * 3600


class Verdict(BaseModel):
    paid: bool
    amount: int = 0

    @field_validator("amount")
    @classmethod
    def not_thirteen(cls, amount):
        if amount == 13:
            raise ValueError("never 13")
        return amount


def echo(request):
    return request.messages[-1].parts[-1].text


def claim_tool(filed=None, during=lambda order: None, **settings):
    @tool(**settings)
    def file_claim(order: str) -> Deferred[Verdict]:
        """File a claim with the carrier."""
        if filed is not None:
            filed.append(order)
        during(order)
        return Deferred(key=f"claim-{order}", note="Filed.", timeout=5 * DAY, metadata={"carrier": "post"})

    return file_claim


def clerk(file_claim=None, name="clerk", **settings):
    def reply(request):
        said = echo(request)
        return call("file_claim", order=said.split()[1]) if said.startswith("claim ") else said

    return Agent(name, model=ScriptedModel(reply), tools=[file_claim or claim_tool()], **settings)
