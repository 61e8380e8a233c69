"""Helpers for reading rows."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeVar

from trioflux.stores.base import READ_BYTES

T = TypeVar("T")
logger = logging.getLogger("trioflux")


def decode_or_skip(decode: Callable[..., T], description: str, *encoded: bytes) -> T | None:
    """Return `decode(*encoded)`. If the record is damaged, log `description` and return None.

    For queries over many sessions, which one damaged session must not fail.
    """
    try:
        return decode(*encoded)
    except ValueError as error:
        logger.error("skipped the damaged record of %s: %s", description, error)
        return None


def fetch_page(cursor: sqlite3.Cursor) -> list[Any]:
    """Return the first rows, until their last columns total `READ_BYTES`, and close `cursor`."""
    rows, byte_count = [], 0
    with closing(cursor):
        for row in cursor:
            rows.append(row)
            if (byte_count := byte_count + len(row[-1])) >= READ_BYTES:
                break
    return rows
