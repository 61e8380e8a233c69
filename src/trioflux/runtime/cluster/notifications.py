"""Acting on notifications from other nodes."""

from trioflux.core.frames import SERVER_LOST, STOPPED, Chunk
from trioflux.runtime.cluster.remote_subscribers import RemoteSubscribers
from trioflux.runtime.node import Node
from trioflux.stores.coordinator import Notification


class NotificationHandler:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._registry = node.registry
        self._remote_subscribers = RemoteSubscribers(node)

    def handle(self, notification: Notification) -> None:
        registry, session_id = self._registry, notification.session_id
        match notification.kind:
            case "stop":
                if execution := registry.find_execution(session_id, notification.turn_id):
                    execution.end(STOPPED)
            case "steer":
                if execution := registry.find_execution(session_id, notification.turn_id):
                    execution.has_steering = True
            case "orphaned":
                self._node.recovery_wakeup.trigger()
                registry.wake_waiters(session_id)
            case "subscribe":
                self._remote_subscribers.subscribe(notification)
            case "unsubscribe":
                self._remote_subscribers.unsubscribe(notification)
            case "frames":
                self._publish_frames(notification)
            case "changed":
                registry.wake_waiters(session_id)
            case "deleted":
                registry.close_deleted_session(session_id)
            case "lease_lost":
                for execution in registry.list_all_executions():
                    is_shared = execution.broadcaster.store.coordinator.is_shared
                    if execution.has_started and execution.is_resumable:
                        execution.hand_over()  # another node may have taken it over
                    elif execution.has_started and is_shared:
                        execution.end(SERVER_LOST)

    def _publish_frames(self, notification: Notification) -> None:
        broadcaster = self._registry.find_broadcaster(notification.session_id, notification.turn_id)
        if broadcaster and not broadcaster.has_writer and notification.chunk:
            chunk = Chunk(*notification.chunk)
            if broadcaster.first_id and chunk.first_id == broadcaster.last_id + 1:
                broadcaster.publish(chunk, is_last=notification.is_last)
            elif chunk.last_id > broadcaster.last_id:
                self._registry.wake_waiters(notification.session_id)
