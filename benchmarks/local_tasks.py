"""Thirty small tasks for a local model: ten with tools, ten with a structured answer, and ten with both."""

import dataclasses
import datetime
from decimal import Decimal
from typing import Any, Literal

from pydantic import BaseModel, Field

INSTRUCTIONS = "You work for a shop. Be brief."
calls: list[tuple] = []  # What the tools were asked during the current task.


def stock(item: str) -> str:
    """Count an item in stock."""
    calls.append(("stock", item := item.lower().removesuffix("s")))
    return f"{ {'lamp': 17, 'chair': 42, 'desk': 0, 'mug': 230}.get(item, 0) } in stock"


def track(order: int) -> str:
    """Find where an order is."""
    calls.append(("track", order))
    return f"The order is in { {12: 'Oslo', 305: 'Lima', 77: 'Turin', 940: 'Accra'}.get(order, 'no known place') }."


def refund(order: int, amount: Decimal) -> str:
    """Refund an amount on an order."""
    calls.append(("refund", order, amount))
    return "Refunded. The receipt is R58."


def tag(order: int, labels: list[str]) -> str:
    """Add labels to an order."""
    calls.append(("tag", order, sorted(label.lower() for label in labels)))
    return "Labels added."


TOOLS = (stock, track, refund, tag)


class Person(BaseModel):
    name: str
    age: int


class Mood(BaseModel):
    sentiment: Literal["positive", "negative"]


class Line(BaseModel):
    item: str
    quantity: int = Field(ge=1)


class Basket(BaseModel):
    lines: list[Line]


class Delivery(BaseModel):
    city: str = Field(max_length=4000)
    day: datetime.date


class Contact(BaseModel):
    name: str
    email: str | None = None


class Count(BaseModel):
    count: int


class Place(BaseModel):
    city: str


class Receipt(BaseModel):
    receipt: str


@dataclasses.dataclass(frozen=True)
class Task:
    """`answer` is a word that a text answer must hold, or the JSON of a structured one. `call` must be made once."""

    prompt: str
    answer: Any
    call: tuple | None = None
    output: Any = None


_BASKET = {"lines": [{"item": "tea", "quantity": 2}, {"item": "rice", "quantity": 5}]}
GROUPS = {
    "tools": [
        Task("How many lamps are in stock?", "17", ("stock", "lamp")),
        Task("Check the stock of the item chair.", "42", ("stock", "chair")),
        Task("Do we have mugs? How many?", "230", ("stock", "mug")),
        Task("Where is order 12?", "oslo", ("track", 12)),
        Task("Track order 305 for me.", "lima", ("track", 305)),
        Task("A customer asks about order 77. Find it.", "turin", ("track", 77)),
        Task("Refund 19.99 on order 12.", "", ("refund", 12, Decimal("19.99"))),
        Task("Order 940 came broken. Refund 250 and tell me the receipt.", "r58", ("refund", 940, Decimal(250))),
        Task("Add the labels gift and urgent to order 77.", "", ("tag", 77, ["gift", "urgent"])),
        Task("Label order 305 as fragile.", "", ("tag", 305, ["fragile"])),
    ],
    "structured": [
        Task("Extract the person: Mara is 34 years old.", {"name": "mara", "age": 34}, output=Person),
        Task("Extract the person: At 71, Tomas still runs.", {"name": "tomas", "age": 71}, output=Person),
        Task("Classify: I love this lamp!", {"sentiment": "positive"}, output=Mood),
        Task("Classify: The chair broke in a day.", {"sentiment": "negative"}, output=Mood),
        Task("Extract the basket: 2 tea and 5 rice.", _BASKET, output=Basket),
        Task("Extract the delivery: Oslo, on 2025-03-09.", {"city": "oslo", "day": "2025-03-09"}, output=Delivery),
        Task("Extract the contact: Ida, ida@example.com", {"name": "ida", "email": "ida@example.com"}, output=Contact),
        Task("Extract the contact: Omar, who has no email.", {"name": "omar", "email": None}, output=Contact),
        Task("List the colours in: a red hat and a blue coat.", ["red", "blue"], output=list[str]),
        Task("What is 6 times 7?", 42, output=int),
    ],
    "both": [
        Task("How many lamps are in stock?", {"count": 17}, ("stock", "lamp"), Count),
        Task("Check the stock of the item chair.", {"count": 42}, ("stock", "chair"), Count),
        Task("Count the mugs in stock.", {"count": 230}, ("stock", "mug"), Count),
        Task("What is the stock of desks?", {"count": 0}, ("stock", "desk"), Count),
        Task("Where is order 12?", {"city": "oslo"}, ("track", 12), Place),
        Task("Track order 305 for me.", {"city": "lima"}, ("track", 305), Place),
        Task("Find order 77.", {"city": "turin"}, ("track", 77), Place),
        Task("Which city has order 940 reached?", {"city": "accra"}, ("track", 940), Place),
        Task("Refund 19.99 on order 12.", {"receipt": "r58"}, ("refund", 12, Decimal("19.99")), Receipt),
        Task("Refund 5 on order 305.", {"receipt": "r58"}, ("refund", 305, Decimal(5)), Receipt),
    ],
}
