"""Keeps a broadcaster up to date with a turn that this node is not running."""

from collections.abc import Awaitable, Callable

import attrs
import trio

from trioflux.core.errors import StoreError
from trioflux.core.frames import STOPPED, STORE_FAILED
from trioflux.core.records import SessionRecord
from trioflux.runtime.node import Node
from trioflux.session.broadcaster import WINDOW_FRAMES, FrameBroadcaster
from trioflux.stores.coordinator import Notification

Recover = Callable[[Node, SessionRecord | None], Awaitable[SessionRecord | None]]

# Also on a store that is not shared, since an orphaned turn may be waiting for admission.
_MAX_POLL_SECONDS = 300


def follow_turn(node: Node, broadcaster: FrameBroadcaster, recover: Recover) -> None:
    """Follow the broadcaster's turn whenever it has subscribers, until it ends or runs here."""

    def start_if_needed() -> None:
        if _needs_follower(broadcaster) and not broadcaster.has_follower:
            broadcaster.has_follower = True
            node.nursery.start_soon(_follow, node, broadcaster, recover, name="follower")

    if not broadcaster.has_ended:
        broadcaster.on_subscriber_change = start_if_needed
        start_if_needed()


def _needs_follower(broadcaster: FrameBroadcaster) -> bool:
    return bool(broadcaster.subscribers) and not (broadcaster.has_ended or broadcaster.has_writer)


async def _follow(node: Node, broadcaster: FrameBroadcaster, recover: Recover) -> None:
    coordinator, owner_node = node.store.coordinator, None
    subscription = Notification(
        "subscribe", broadcaster.session_id, broadcaster.turn_id, node.id, id(broadcaster)
    )
    try:
        with node.registry.watch(broadcaster.session_id) as wakeup:
            while _needs_follower(broadcaster):
                wakeup.schedule(trio.current_time() + min(node.poll_seconds, _MAX_POLL_SECONDS))
                owner_node = await _refresh(node, broadcaster, recover) or owner_node
                with wakeup.cancel_on_wakeup():
                    while _needs_follower(broadcaster):
                        positions = (subscriber.position for subscriber in broadcaster.subscribers)
                        position = max(broadcaster.first_id - 1, *positions)
                        if owner_node:
                            renewal = attrs.evolve(subscription, position=position)
                            coordinator.notify(owner_node, renewal)
                        await trio.lowlevel.checkpoint()
                        await broadcaster.wait_for_subscribers(position + WINDOW_FRAMES // 4)
    except StoreError:
        if not broadcaster.has_writer:
            broadcaster.fail(STORE_FAILED)
    finally:
        broadcaster.has_follower = False
    if owner_node:
        coordinator.notify(owner_node, attrs.evolve(subscription, kind="unsubscribe"))


async def _refresh(node: Node, broadcaster: FrameBroadcaster, recover: Recover) -> str | None:
    """Read how far the turn has come, and return the node that has it."""
    record = await recover(node, await node.store.get_session(broadcaster.session_id))
    turn = record and await node.repository.get_turn(record, broadcaster.turn_id)
    queued = record and record.control.find_queued_turn(broadcaster.turn_id)
    if broadcaster.has_writer:
        return None
    if record and turn:
        broadcaster.update_from_record(turn, record.last_id)
        return turn.node
    if queued:
        return queued.node
    broadcaster.fail(STOPPED)  # the session was deleted, or the turn was withdrawn
    return None
