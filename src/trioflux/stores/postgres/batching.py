"""Runs a batch of writes or reads on a connection. These functions block."""

from collections.abc import Sequence

import attrs
import msgspec
import psycopg

from trioflux.core.errors import StoreError
from trioflux.stores.group_commit import Operation


@attrs.define(eq=False)
class WriteOperation(Operation):
    """One JSON element of the argument of the SQL function `run_batch`."""

    encoded: bytes
    is_exclusive: bool


@attrs.define(eq=False)
class ReadOperation(Operation):
    query: str
    parameters: Sequence[object]


def run_writes(connection: psycopg.Connection, batch: list[WriteOperation]) -> None:
    """Commit `batch` as one statement; if that fails, commit each operation separately."""
    encoded = b"[%b]" % b",".join([operation.encoded for operation in batch])
    parameters = encoded.decode(), any(operation.is_exclusive for operation in batch)
    try:
        ((results,),) = connection.execute("SELECT trioflux.run_batch(%s::jsonb, %s)", parameters)
    except psycopg.Error as error:
        store_error = _convert_error(connection, error)
        if len(batch) == 1:
            batch[0].set_error(store_error)
        else:
            for operation in batch:
                run_writes(connection, [operation])
    else:
        for operation, result in zip(batch, msgspec.json.decode(results), strict=True):
            operation.set_result(result)


def run_reads(connection: psycopg.Connection, batch: list[ReadOperation]) -> None:
    """Set each operation's result to the rows of its query."""
    for operation in batch:
        try:
            cursor = connection.execute(operation.query, operation.parameters, binary=True)
            operation.set_result(cursor.fetchall())
        except psycopg.Error as error:
            operation.set_error(_convert_error(connection, error))


def _convert_error(connection: psycopg.Connection, error: psycopg.Error) -> StoreError:
    """Return the error for one operation, or raise `error` if the connection must be replaced."""
    if connection.closed or isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        raise error
    return StoreError(f"the PostgreSQL store failed: {error.diag.message_primary or error}")
