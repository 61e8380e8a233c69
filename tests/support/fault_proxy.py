"""A TCP proxy on loopback that closes connections at given response bytes. It uses threads.

with FaultInjectionProxy(server.url) as proxy:
    proxy.disconnect_after("第".encode()[:2])  # closes the connection after these bytes
    ...  # use proxy.url
    assert proxy.cuts == 1
"""

import contextlib
import socket
import threading
from urllib.parse import urlsplit


class FaultInjectionProxy:
    def __init__(self, url):
        self.cuts = 0
        self.refusing = False  # while true, new connections are closed immediately
        self._target_address = urlsplit(url).hostname, urlsplit(url).port
        self._pending_disconnects = []
        self._open_sockets = set()
        self._lock = threading.Lock()
        self._is_closing = False

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._threads = [threading.Thread(target=self._accept_connections)]
        self._threads[0].start()
        return self

    def __exit__(self, *_):
        self._is_closing = True
        socket.create_connection(self._listener.getsockname()).close()  # wakes accept()
        self._threads[0].join()
        self._listener.close()
        self.close_all_connections()
        for thread in self._threads:
            thread.join()

    def disconnect_after(self, marker):
        """Schedule one disconnect after `marker`, which must arrive within a single read.

        Scheduled disconnects are applied in order.
        """
        self._pending_disconnects.append((marker, len(marker)))

    def disconnect_before(self, marker):
        self._pending_disconnects.append((marker, 0))

    def close_all_connections(self):
        with self._lock:
            _shutdown_sockets(*self._open_sockets)

    def _accept_connections(self):
        while True:
            client, _ = self._listener.accept()
            if self._is_closing or self.refusing:
                client.close()
                if self._is_closing:
                    return
            else:
                self._threads.append(threading.Thread(target=self._relay_connection, args=[client]))
                self._threads[-1].start()

    def _relay_connection(self, client):
        with client, socket.socket() as server:
            with self._lock:
                if self._is_closing or server.connect_ex(self._target_address):
                    return
                self._open_sockets |= {client, server}
            for sock in (client, server):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            request_thread = threading.Thread(
                target=_forward_bytes, args=[client, server, lambda _: None]
            )
            request_thread.start()
            _forward_bytes(server, client, self._find_disconnect_offset)
            request_thread.join()
            with self._lock:
                self._open_sockets -= {client, server}

    def _find_disconnect_offset(self, data):
        with self._lock:
            if self._pending_disconnects and self._pending_disconnects[0][0] in data:
                marker, forwarded_length = self._pending_disconnects.pop(0)
                self.cuts += 1
                return data.index(marker) + forwarded_length


def _forward_bytes(source, sink, find_disconnect_offset):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            offset = find_disconnect_offset(data)
            sink.sendall(data[:offset])
            if offset is not None:
                break
    _shutdown_sockets(source, sink)


def _shutdown_sockets(*sockets):
    for sock in sockets:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
