"""Run in a sandbox: makes each attempt, such as `https a.test`, and prints what came of it.

An attempt is the name of a function here, and its arguments.
"""

import http.client
import os
import socket
import ssl
import sys
import threading
from pathlib import Path

ECHO_PORT = 7007
RESOLVER = ("198.19.0.3", 53)


def connect(target: str, port: int, name: str | None = None) -> http.client.HTTPConnection:
    """With a name it speaks TLS, and takes any certificate."""
    connection = http.client.HTTPConnection(target, port)
    connection.connect()
    connection.auto_open = 0
    if name is not None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection.sock = context.wrap_socket(connection.sock, server_hostname=name)
    return connection


def get(connection: http.client.HTTPConnection, host: str, path: str = "/", key: str = "") -> str:
    connection.request("GET", path, headers={"Host": host} | ({"Authorization": key} if key else {}))
    response = connection.getresponse()
    body = response.read().decode()
    if response.status != 200:
        return str(response.status)
    assert response.getheader("X-Echo", body) == body and response.reason in ("OK", body)
    return body or "ok"


def name(host: str) -> str:
    return socket.gethostbyname(host)


def ask(host: str, kind: str, over: str) -> str:
    """The query has padding, which could carry data too. Gives the reply's code and its count of answers."""
    labels = b"".join(bytes([len(label)]) + label.encode() for label in host.split("."))
    padding = b"\0\0\x29\x10\0\0\0\0\0\0\x08\0\x0c\0\x04data"
    query = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\x01" + labels + bytes([0, 0, int(kind), 0, 1]) + padding
    prefix = len(query).to_bytes(2, "big") if over == "tcp" else b""
    with socket.socket(type=socket.SOCK_STREAM if prefix else socket.SOCK_DGRAM) as server:
        server.connect(RESOLVER)
        server.send(prefix + query)
        reply = server.recv(512)[len(prefix) :]
    return f"{reply[3] & 15}/{reply[7]}"


def flood(domain: str) -> str:
    """How many long new names resolve in a row."""
    names = (f"{number:060}.{'x' * 60}.{domain}" for number in range(1000))
    count = next(number for number, host in enumerate(names) if ask(host, "1", "udp") != "0/1")
    return "bounded" if 50 < count < 100 else str(count)


def plain(target: str, *hosts: str) -> str:
    """One request for each host, on one connection."""
    connection = connect(target, 80)
    return ",".join(get(connection, host) for host in hosts or [target])


def https(target: str, handshake: str = "", *hosts: str) -> str:
    connection = connect(target, 443, handshake or target)
    return ",".join(get(connection, host) for host in hosts or [handshake or target])


def path(host: str, which: str, key: str = "") -> str:
    return get(connect(host, 443, host), host, which, key)


def trust(host: str) -> str:
    context = ssl.create_default_context()
    # From version 3.13 on, this is the default.
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.wrap_socket(socket.create_connection((host, 443)), server_hostname=host)
    return "trusted"


def raw(target: str, port: str, request: str) -> str:
    """An underscore is a space, and a bar ends a line."""
    with socket.create_connection((target, int(port))) as server:
        server.sendall(request.replace("_", " ").replace("|", "\r\n").encode())
        return server.recv(12).decode() or "closed"


def datagram(target: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.connect((target, ECHO_PORT))
        server.send(b"hello")
        return server.recv(16).decode()


def bulk(target: str) -> str:
    return echoed(target, b"\0" + os.urandom(4 << 20))


def letters(target: str) -> str:
    return echoed(target, b"A" * (1 << 20) + b"==\nand more")


def method(target: str, site: str) -> str:
    """Asks a server that echoes, so the end of a request with a very long method shows if it gets through."""
    request = b"A" * 200_000 + f" / HTTP/1.1\r\nHost: {site}\r\n\r\n".encode()
    with socket.create_connection((target, ECHO_PORT)) as server:
        server.sendall(request)
        return "whole" if server.makefile("rb").read(len(request)) == request else "cut"


def echoed(target: str, sent: bytes) -> str:
    with socket.create_connection((target, ECHO_PORT)) as server:

        def send() -> None:
            server.sendall(sent)
            server.shutdown(socket.SHUT_WR)

        threading.Thread(target=send).start()
        return "whole" if server.makefile("rb").read() == sent else "garbled"


def upload(host: str) -> str:
    sent, connection = os.urandom(2 << 20), connect(host, 443, host)
    connection.request("POST", "/body", sent, {"Host": host})
    return "whole" if connection.getresponse().read() == sent else "garbled"


def stream(host: str) -> str:
    """Neither body can go on before a piece of the other has arrived."""
    connection = connect(host, 443, host)
    connection.putrequest("POST", "/stream", skip_host=True)
    connection.putheader("Host", host)
    connection.putheader("Transfer-Encoding", "chunked")
    connection.endheaders(b"1\r\na\r\n")
    response = connection.getresponse()
    first = response.readline()
    connection.send(b"1\r\nb\r\n0\r\n\r\n")
    return (first + response.read()).decode().strip().replace("\n", ",")


def upgrade(host: str) -> str:
    server = connect(host, 443, host).sock
    server.sendall(
        f"GET /socket HTTP/1.1\r\nHost: {host}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode()
    )
    reader = server.makefile("rb")
    while reader.readline().strip():
        pass
    for _ in range(2):
        server.sendall(b"next\n")
        message: bytes = reader.read(reader.read(2)[1])
    return message.decode()


def hold(target: str) -> str:
    """Leaves a silent connection to a child. The file `TARGET.open` is there until the connection ends."""
    server, mark = socket.create_connection((target, ECHO_PORT)), Path(f"{target}.open")
    server.sendall(b"\0")
    server.recv(1)
    mark.touch()
    if os.fork() == 0:
        os.closerange(0, 3)
        try:
            server.settimeout(None)
            server.recv(1)
        finally:
            mark.unlink()
            os._exit(0)
    return "held"


def attempt(how: str, *arguments: str) -> str:
    try:
        return str(globals()[how](*arguments))
    except socket.gaierror:
        return "unresolved"
    except ConnectionRefusedError:
        return "refused"
    except ssl.SSLCertVerificationError:
        return "untrusted"
    except (ConnectionError, ssl.SSLEOFError):
        return "reset"
    except (OSError, http.client.HTTPException) as error:
        return repr(error)


socket.setdefaulttimeout(20)
for argument in sys.argv[1:]:
    print(argument, "=>", attempt(*argument.split()), flush=True)
