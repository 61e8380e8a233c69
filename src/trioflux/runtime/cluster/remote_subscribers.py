"""Represents other nodes' readers on the node that runs their turn."""

import attrs
import trio

from trioflux.runtime.node import Node
from trioflux.session.broadcaster import FrameBroadcaster
from trioflux.stores.coordinator import Notification

# A larger chunk is left for the other node to read from the store.
_MAX_NOTIFICATION_BYTES = 64 * 1024


@attrs.define(eq=False)
class _RemoteSubscriber:
    broadcaster: FrameBroadcaster
    node: str
    follower_id: int
    position: int = 0
    renewed_at: float = 0.0

    def wake(self) -> None:
        broadcaster = self.broadcaster
        notification = Notification("changed", broadcaster.session_id)
        if broadcaster.buffer and not broadcaster.unstored_ending:
            chunk = broadcaster.buffer[-1]
            if len(chunk.data) <= _MAX_NOTIFICATION_BYTES:
                notification = Notification(
                    "frames",
                    broadcaster.session_id,
                    broadcaster.turn_id,
                    follower_id=self.follower_id,
                    chunk=(chunk.first_id, chunk.last_id, chunk.data),
                    is_last=broadcaster.has_ended,
                )
        broadcaster.store.coordinator.notify(self.node, notification)


class RemoteSubscribers:
    """A subscription lasts for one lease unless it is renewed."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._subscribers: dict[tuple[str, int, str], _RemoteSubscriber] = {}

    def subscribe(self, notification: Notification) -> None:
        key = _get_key(notification)
        subscriber, now = self._subscribers.get(key), trio.current_time()
        execution = self._node.registry.find_execution(
            notification.session_id, notification.turn_id
        )
        if execution is None:
            return
        if subscriber is None or subscriber.broadcaster is not execution.broadcaster:
            self._remove(key)
            subscriber = _RemoteSubscriber(execution.broadcaster, *key[:2])
            self._subscribers[key] = subscriber
            execution.broadcaster.subscribe(subscriber)
            subscriber.wake()
            deadline = now + self._node.limits.lease_seconds
            self._node.timers.call_at(deadline, lambda: self._check_expiry(key))
        subscriber.position, subscriber.renewed_at = notification.position, now
        subscriber.broadcaster.wake_writer()

    def unsubscribe(self, notification: Notification) -> None:
        self._remove(_get_key(notification))

    def _check_expiry(self, key: tuple[str, int, str]) -> float | None:
        if subscriber := self._subscribers.get(key):
            expires_at = subscriber.renewed_at + self._node.limits.lease_seconds
            if expires_at > trio.current_time():
                return expires_at
        self._remove(key)
        return None

    def _remove(self, key: tuple[str, int, str]) -> None:
        if subscriber := self._subscribers.pop(key, None):
            subscriber.broadcaster.unsubscribe(subscriber)


def _get_key(notification: Notification) -> tuple[str, int, str]:
    return notification.sender, notification.follower_id, notification.turn_id
