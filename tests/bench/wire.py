"""Bare HTTP and NATS clients, which can also do what no library would let them."""

import collections
import contextlib
import http.client
import json
import selectors
import socket
import ssl
import urllib.parse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

TIMEOUT_S = 30
Address = tuple[str, int]


def address_of(url: str) -> Address:
    parts = urllib.parse.urlsplit(url.split(",")[0])
    return parts.hostname or "", parts.port or 0


@dataclass(frozen=True)
class Tenant:
    """One tenant's way to the fleet. The operator is a tenant with the admin token."""

    name: str
    token: str
    server: Address
    nats: Address
    # Set if NATS uses TLS.
    ca_file: Path | None

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"}

    def connect(self, timeout: float = TIMEOUT_S) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(*self.server, timeout=timeout)

    def call(self, method: str, path: str, body: object = None) -> tuple[int, Any]:
        with contextlib.closing(self.connect()) as connection:
            text = None if body is None else json.dumps(body).encode()
            connection.request(method, f"/v1/{path}", text, self.headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def expect(self, status: int, method: str, path: str, body: object = None) -> Any:
        found, answer = self.call(method, path, body)
        if found != status:
            raise RuntimeError(f"{method} {path}: {found} {str(answer)[:200]}")
        return answer

    def request(self, method: str, path: str, body: bytes = b"", declared: int | None = None) -> bytes:
        head = f"{method} /v1/{path} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {self.token}\r\n"
        return f"{head}Content-Length: {declared or len(body)}\r\n\r\n".encode() + body

    def send(self, request: bytes) -> socket.socket:
        """On a new connection, whose answer is left unread."""
        connection = socket.create_connection(self.server, TIMEOUT_S)
        connection.sendall(request)
        return connection


def keep_sending(
    tenant: Tenant, request: bytes, connections: int, goes_on: Callable[[int], bool]
) -> collections.Counter[str]:
    """Each connection sends `request` again once it is answered. `goes_on` is told the count so far."""
    statuses, sent = collections.Counter[str](), 0
    with selectors.DefaultSelector() as selector:
        while goes_on(sent) or selector.get_map():
            missing = connections - len(selector.get_map())
            for _ in range(min(missing, 256)):
                if goes_on(sent):
                    selector.register(tenant.send(request), selectors.EVENT_READ)
                    sent += 1
            ready = selector.select(TIMEOUT_S)
            if not ready and selector.get_map():
                raise RuntimeError(f"no answer came for {TIMEOUT_S} s")
            for key, _ in ready:
                connection = key.fileobj
                assert isinstance(connection, socket.socket)
                try:
                    answer = connection.recv(1 << 16)
                    if answer and not answer.startswith(b"HTTP/"):
                        continue
                    statuses[answer[9:12].decode() or "closed"] += 1
                    if answer and b"connection: close" not in answer and goes_on(sent):
                        connection.sendall(request)
                        sent += 1
                        continue
                except ConnectionError:
                    statuses["closed"] += 1
                selector.unregister(connection)
                connection.close()
    return statuses


class Nats:
    def __init__(self, tenant: Tenant) -> None:
        self.socket = socket.create_connection(tenant.nats, TIMEOUT_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self.socket.makefile("rb", buffering=0) as greeting:
            greeting.readline()
        if tenant.ca_file:
            context = ssl.create_default_context(cafile=tenant.ca_file)
            self.socket = context.wrap_socket(self.socket, server_hostname=tenant.nats[0])
        self.reader = self.socket.makefile("rb")
        self.prefix = f"sandfleet.local.api.{tenant.name}"
        self.inbox = f"_INBOX_{tenant.token.split('_')[1]}.bench"
        login = {"auth_token": tenant.token, "verbose": False, "headers": True, "no_responders": True}
        self.socket.sendall(f"CONNECT {json.dumps(login)}\r\nSUB {self.inbox} 1\r\n".encode())
        self.flush()

    def close(self) -> None:
        self.reader.close()
        self.socket.close()

    def next(self) -> bytes | None:
        """The next message's payload, or None for a pong."""
        while line := self.reader.readline():
            if line.startswith((b"MSG", b"HMSG")):
                return self.reader.read(int(line.split()[-1]) + 2)[:-2]
            if line == b"PONG\r\n":
                return None
            if line == b"PING\r\n":
                self.socket.sendall(b"PONG\r\n")
        raise ConnectionError("NATS hung up")

    def flush(self) -> None:
        """Waits until NATS has taken all that was sent, and passes over the answers so far."""
        self.socket.sendall(b"PING\r\n")
        while self.next() is not None:
            pass

    def message(self, verb: str, body: object) -> bytes:
        payload = json.dumps(body)
        return f"PUB {self.prefix}.{verb} {self.inbox} {len(payload)}\r\n{payload}\r\n".encode()

    def expect(self, verb: str, body: object) -> Any:
        self.socket.sendall(self.message(verb, body))
        answer = self.next() or b""
        if not answer.startswith(b'{"id"'):
            raise RuntimeError(f"{verb} over NATS: {answer[:200]!r}")
        return json.loads(answer)
