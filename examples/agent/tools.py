"""The tools of a made-up shop. Each result follows from its argument, so every run sees one shop."""

import re
from zlib import crc32

WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")


def track_order(order_id: str) -> dict:
    """Find when an order arrives."""
    return {"arrives": WEEKDAYS[_hash_order(order_id) % len(WEEKDAYS)]}


def cancel_order(order_id: str) -> dict:
    """Cancel an order and refund it."""
    return {"refund": f"${10 + _hash_order(order_id) % 90}"}


def get_price(product: str) -> dict:
    """Find the price of a product."""
    return {"price": f"${10 + crc32(product.lower().encode()) % 90}"}


def _hash_order(order_id: str) -> int:
    if not re.fullmatch(r"[A-Z]\d{3}", order_id):
        raise ValueError(f"{order_id} is not an order id")
    return crc32(order_id.encode())
