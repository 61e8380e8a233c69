"""A node's lease, and its record of the server's state, from which lost writes are detected."""

import math

import trio
from coredis.connection import TCPConnection

from trioflux.stores.base import StoreConfig
from trioflux.stores.lease import LeaseState
from trioflux.stores.redis.server import FORMAT_VERSION, Durability, run_command


class Lease(LeaseState):
    """The client side of `lease.lua`."""

    def __init__(self, config: StoreConfig) -> None:
        super().__init__(config)
        self.script_arguments = (config.node, math.ceil(self.seconds * 1000))
        # The server's state as this node last saw it.
        self.epoch, self.write_count, self._instance = b"", 0, b""

    async def renew(self, connection: TCPConnection, script: bytes, durability: Durability) -> None:
        """Renew the lease. Reports `lease_lost` if it had expired, or if Redis lost writes."""
        was_running = int(self.detect_process_pause() > self.seconds / 2)
        options = (was_running, FORMAT_VERSION, int(durability is Durability.ALWAYS))
        arguments = (*self.script_arguments, *options, self._instance, self.epoch, self.write_count)
        requested_at = trio.current_time()
        reply = await run_command(connection, b"EVALSHA", script, 0, *arguments)
        leases, is_intact, self._instance, self.epoch, self.write_count = reply
        expiries = {
            node.decode(): requested_at + remaining_ms / 1000 for node, remaining_ms in leases
        }
        self.record_renewal(expiries, None if is_intact else "Redis lost acknowledged writes")
