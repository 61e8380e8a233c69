"""A shop's support agent: it looks up orders, and refunds them after approval.

With a scripted model:  trioflux serve trioflux.examples.support:agent
With a real model:      trioflux serve --model NAME --tools trioflux.examples.support
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any

import attrs
import msgspec
from pydantic import Field

import trioflux
from trioflux.models import Prompt
from trioflux.models.scripted import Call, ScriptedModel, Step, generate_word_steps


@attrs.define
class Order:
    item: str
    status: str
    paid: float
    refunded: float = 0


ORDERS = {
    "A1001": Order("a teapot", "delivered", 30),
    "A1002": Order("a desk lamp", "on its way", 45.5),
}


def _get_order(order: str) -> Order:
    if order not in ORDERS:
        raise trioflux.ToolError(f"there is no order {order}")
    return ORDERS[order]


@trioflux.tool
async def look_up_order(order: str) -> dict[str, Any]:
    """Find what an order holds, where it is, and what was paid for it.

    Args:
        order: The order's number, such as A1001.
    """
    return {"order": order, **attrs.asdict(_get_order(order))}


@trioflux.tool(needs_approval=True)
async def refund(order: str, amount: Annotated[float, Field(gt=0)]) -> str:
    """Give a customer money back.

    Args:
        order: The order's number.
        amount: In dollars, up to what was paid and has not been refunded.
    """
    record = _get_order(order)
    if amount > (refundable := round(record.paid - record.refunded, 2)):
        raise trioflux.ToolError(f"only ${refundable:.2f} of order {order} is left to refund")
    record.refunded += amount
    return f"Refunded ${amount:.2f} on order {order}."


def _generate_steps(prompt: Prompt) -> Iterator[Step]:
    """Simulate a model's replies, so that the example needs no API key."""
    last_message = prompt.messages[-1]
    question = next(
        (message.content for message in reversed(prompt.messages) if message.role == "user"), ""
    ).upper()
    if last_message.role == "user":
        if number := re.search(r"\b[A-Z]\d{4}\b", question):
            yield Call("look_up_order", {"order": number[0]})
        else:
            yield from generate_word_steps(
                "I run on a script. Try “Where is A1002?” or “Please refund A1001”."
            )
    elif last_message.status == "rejected":
        yield from generate_word_steps("The refund was not approved, so nothing has changed.")
    elif last_message.is_error:
        yield from generate_word_steps(f"Sorry, {last_message.content.splitlines()[-1]}.")
    elif last_message.name == "refund":
        yield from generate_word_steps(last_message.content.splitlines()[-1])
    else:
        order = msgspec.json.decode(last_message.content)
        yield from generate_word_steps(
            f"Order {order['order']} is {order['item']}, and is {order['status']}."
        )
        if "REFUND" in question:
            if (refundable := round(order["paid"] - order["refunded"], 2)) > 0:
                yield Call("refund", {"order": order["order"], "amount": refundable})
            else:
                yield from generate_word_steps(" It has already been refunded.")


agent = trioflux.ModelAgent(
    ScriptedModel(_generate_steps, record=False),  # or trioflux.OpenAIModel("NAME", base_url="URL")
    system="You help a shop's customers. Look an order up before you refund it.",
    tools=[look_up_order, refund],
)
