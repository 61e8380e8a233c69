import pytest
import trio
import trio.testing

from trioflux.server.fast_paths import ReceiveQueue


@pytest.mark.parametrize("is_disconnected", [False, True])
async def test_an_unread_body_blocks_its_sender_until_a_read_or_a_disconnect(is_disconnected):
    queue, put_count = ReceiveQueue(), 0

    async def put_body():
        nonlocal put_count
        for _ in range(1000):
            await queue.put({"type": "http.request", "body": b"x", "more_body": True})
            put_count += 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(put_body)
        await trio.testing.wait_all_tasks_blocked()
        assert (blocked_count := put_count) < 20
        await (queue.put({"type": "http.disconnect"}) if is_disconnected else queue())
        await trio.testing.wait_all_tasks_blocked()
        assert put_count == blocked_count + 1
        nursery.cancel_scope.cancel()
