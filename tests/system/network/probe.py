"""Run in a sandbox: tries each argument, such as tcp:203.0.113.10, and prints what came of it."""

import errno
import os
import socket
import sys
import threading

PORT = 7007
# Where there is no route, gVisor says that the host is unreachable, and Linux that the network is.
ERRORS = {errno.ECONNREFUSED: "refused", errno.ENETUNREACH: "unreachable", errno.EHOSTUNREACH: "unreachable"}


def echo(kind: socket.SocketKind, address: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind) as peer:
        peer.connect((address, PORT))
        peer.send(b"hello")
        return "open" if peer.recv(16) == b"hello" else "garbled"


def bulk(address: str) -> str:
    sent = os.urandom(8 << 20)
    with socket.create_connection((address, PORT)) as peer:

        def send() -> None:
            peer.sendall(sent)
            peer.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        return "open" if peer.makefile("rb").read() == sent else "garbled"


def attempt(how: str, where: str) -> str:
    try:
        if how == "name":
            return socket.gethostbyname(where)
        if how == "bulk":
            return bulk(where)
        return echo(socket.SOCK_STREAM if how == "tcp" else socket.SOCK_DGRAM, where)
    except socket.gaierror:
        return "unresolved"
    except OSError as error:
        return ERRORS.get(error.errno or 0, str(error))


socket.setdefaulttimeout(20)
for argument in sys.argv[1:]:
    print(argument, attempt(*argument.split(":", 1)))
