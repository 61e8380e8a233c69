"""Leases and notifications between the nodes that share a store."""

from typing import Literal

import attrs


@attrs.frozen
class Notification:
    """A hint from one node to another. It may be lost, so the store's records decide.

    - `subscribe`, `unsubscribe`: the sender has readers of a turn that the receiver runs.
    - `frames`: the next chunk of a turn that the receiver subscribed to.
    - `changed`, `deleted`: the session's record has changed, or is gone.
    - `stop`: end the turn.
    - `steer`: a steering message is queued for the turn.
    - `orphaned`: the session has a turn that the sender has handed over.
    - `lease_lost`: from the store itself, when this node's lease had expired.
    """

    kind: Literal[
        "subscribe",
        "unsubscribe",
        "frames",
        "changed",
        "deleted",
        "stop",
        "steer",
        "orphaned",
        "lease_lost",
    ]
    session_id: str = ""
    turn_id: str = ""
    sender: str = ""
    # Which of the subscribing node's followers this concerns, and its fastest reader's position.
    follower_id: int = 0
    position: int = 0
    # The fields of a `Chunk`.
    chunk: tuple[int, int, bytes] | None = None
    is_last: bool = False


class Coordinator:
    """The coordinator of a store that one process owns. A shared store has a subclass."""

    is_shared = False
    """Whether several runtimes may have the store open at once."""

    async def is_alive(self, node: str) -> bool:
        """Return whether another node still holds its lease."""
        return False

    def notify(self, node: str | None, notification: Notification) -> None:
        """Send `notification` to one node, or with None to all the others, without waiting.

        It arrives after the effects of every write that has returned.
        """
