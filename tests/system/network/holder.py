"""Run in a sandbox: holds sockets of each kind, and says on port 8000 what has become of them.

The arguments are the address of an echo server, and the address and port to which it counts in datagrams.
"""

import contextlib
import itertools
import select
import socket
import sys
import threading
import time

outside = socket.create_connection((sys.argv[1], 7007))
listener = socket.create_server(("127.0.0.1", 8000))
near = socket.create_connection(listener.getsockname())
far = listener.accept()[0]
has_ended = threading.Event()


def await_end() -> None:
    """It never writes, so only a reset can wake it."""
    with select.epoll() as events:
        events.register(outside, select.EPOLLIN)
        events.poll()
    with contextlib.suppress(ConnectionError):
        outside.recv(1)
    has_ended.set()


def count() -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as counter:
        counter.connect((sys.argv[2], int(sys.argv[3])))
        for number in itertools.count():
            with contextlib.suppress(OSError):
                counter.send(str(number).encode())
            time.sleep(0.01)


for work in (await_end, count):
    threading.Thread(target=work).start()
while True:
    with listener.accept()[0] as client:
        near.send(b"inside")
        client.send(far.recv(16) + (b" alone" if has_ended.is_set() else b" and outside"))
