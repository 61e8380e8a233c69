"""An interrupted graph's checkpoints as text, so that any node can resume it from the session."""

import base64
import zlib
from collections import defaultdict
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver


def export_checkpoints(saver: InMemorySaver) -> str:
    """Return all that `saver` holds, including the checkpoints of subgraphs."""
    entries = [
        [
            saved.parent_config or saved.config,
            saved.checkpoint,
            saved.metadata,
            saved.pending_writes,
            bool(saved.parent_config),
        ]
        for saved in saver.list(None)
    ]
    encoding, data = saver.serde.dumps_typed(entries)
    return f"{encoding}:{base64.b64encode(zlib.compress(data)).decode()}"


def import_checkpoints(saver: InMemorySaver, exported: str) -> None:
    """Add to `saver` the checkpoints that `export_checkpoints` returned as `exported`."""
    encoding, _, text = exported.partition(":")
    entries = saver.serde.loads_typed((encoding, zlib.decompress(base64.b64decode(text))))
    for parent_config, checkpoint, metadata, pending_writes, has_parent in entries:
        if not has_parent:
            del parent_config["configurable"]["checkpoint_id"]
        config = saver.put(parent_config, checkpoint, metadata, checkpoint["channel_versions"])
        writes_by_task: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        for task_id, channel, value in pending_writes:
            writes_by_task[task_id].append((channel, value))
        for task_id, writes in writes_by_task.items():
            saver.put_writes(config, writes, task_id)
