"""The support agent's own tool and layer."""

import re

from middleware import Layer
from middleware.agents import ToolError

ORDERS = {
    "A-100": {"item": "kettle", "status": "delivered", "days_since_delivery": 12},
    "A-101": {"item": "teapot", "status": "shipped", "days_since_delivery": None},
}


def find_order(order_id: str) -> dict:
    """Finds an order.

    Args:
        order_id: Such as A-100.
    """
    if order_id not in ORDERS:
        raise ToolError("There is no such order.")
    return ORDERS[order_id]


class HideCardNumbers(Layer):
    """Before the model or the session sees them."""

    def before(self, ctx):
        ctx.input = re.sub(r"\b(?:\d[ -]?){12,18}\d\b", "[a card number]", ctx.input)
