"""How tenants.py misuses a fleet. Each way says what it did, and raises if the fleet's answer is wrong."""

import collections
import contextlib
import json
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from wire import Nats, Tenant, keep_sending

# The pool of the simulated workers that misuses may fill.
POOL = "crowd"
SMALL = {"pool": POOL, "cpu_millis": 1, "memory_mib": 1, "ttl_seconds": 3600}
# A stalled client is given 30 s.
STALL_S = 40


@dataclass(frozen=True)
class Dose:
    size: float
    seconds: float

    def of(self, count: int) -> int:
        return max(1, round(count * self.size))

    def timer(self) -> Callable[[], bool]:
        """Says whether there is time left."""
        end = time.monotonic() + self.seconds
        return lambda: time.monotonic() < end


def tally(statuses: collections.Counter[str]) -> str:
    return ", ".join(f"{count:,} got {status}" for status, count in sorted(statuses.items()))


@contextlib.contextmanager
def real_sandbox(tenant: Tenant) -> Iterator[str]:
    path = (
        "sandboxes/" + tenant.expect(201, "POST", "sandboxes", {"cpu_millis": 250, "memory_mib": 2048})["id"]
    )
    try:
        yield path
    finally:
        tenant.expect(200, "DELETE", path)


def fill_log(tenant: Tenant, dose: Dose) -> None:
    claim = tenant.request("POST", "sandboxes?wait=placed", json.dumps(SMALL).encode())
    statuses = keep_sending(tenant, claim, 64, lambda sent: sent < dose.of(30_000))
    if set(statuses) != {"201"}:
        raise RuntimeError(f"of the claims that fill the log, {tally(statuses)}")


def feeds(tenant: Tenant, dose: Dose) -> str:
    """Half of them are read as fast as they come, and half not at all."""
    count, has_time, received = dose.of(200), dose.timer(), 0
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        opened = [
            stack.enter_context(tenant.send(tenant.request("GET", "events?from=0"))) for _ in range(count)
        ]
        for feed in opened[::2]:
            selector.register(feed, selectors.EVENT_READ)
        while has_time():
            for key, _ in selector.select(0.1):
                if not (data := os.read(key.fd, 1 << 20)):
                    raise RuntimeError("a feed broke")
                received += len(data)
    return f"{count} feeds from 0, on a log of {dose.of(30_000):,} claims, gave {received >> 20:,} MiB"


def flood(tenant: Tenant, dose: Dose) -> str:
    claim, has_time = SMALL | {"ttl_seconds": 10}, dose.timer()

    def over_nats() -> int:
        sent = 0
        with contextlib.closing(Nats(tenant)) as nats:
            burst = nats.message("claim", claim | {"wait": "placed"}) * 1000
            while has_time():
                nats.socket.sendall(burst)
                nats.flush()
                sent += 1000
        return sent

    request, clients = (
        tenant.request("POST", "sandboxes?wait=placed&timeout=1s", json.dumps(claim).encode()),
        dose.of(9000),
    )
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(over_nats)
        statuses = keep_sending(tenant, request, clients, lambda _: has_time())
    return f"{sent.result():,} claims over NATS. From {clients:,} connections, {tally(statuses)}"


def unread_execs(tenant: Tenant, dose: Dose) -> str:
    command = {"command": ["sh", "-c", "head -c 4000000 /dev/zero; head -c 4000000 /dev/zero >&2"]}
    with real_sandbox(tenant) as sandbox, contextlib.ExitStack() as stack:
        for _ in range(dose.of(200)):
            stack.enter_context(
                tenant.send(tenant.request("POST", f"{sandbox}/exec", json.dumps(command).encode()))
            )
        time.sleep(dose.seconds)
    return f"{dose.of(200)} calls that print 8 MB each"


def idle_connections(tenant: Tenant, dose: Dose) -> str:
    """Every other one sends half a request."""
    with contextlib.ExitStack() as stack:
        for number in range(dose.of(16_500)):
            with contextlib.suppress(ConnectionError):
                stack.enter_context(tenant.send(b"GET /v1/sandboxes HTTP/1.1\r\n" * (number % 2)))
        time.sleep(dose.seconds)
    return f"{dose.of(16_500):,} connections with no token"


def large_claims(tenant: Tenant, dose: Dose) -> str:
    """A pool with no workers takes them, so that a flood beside it cannot keep them waiting."""
    body, name = {"pool": "nowhere", "command": [os.urandom(32_750).hex()]}, os.urandom(4).hex()

    def claim_and_release(number: int) -> None:
        tenant.expect(201, "POST", "sandboxes?wait=none", body | {"id": f"{name}-{number}"})
        tenant.expect(200, "DELETE", f"sandboxes/{name}-{number}")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(claim_and_release, range(dose.of(4200))))
    tenant.expect(200, "POST", "sandboxes?wait=none", body | {"id": f"{name}-0"})
    return f"{dose.of(4200):,} claims of 64 KiB, each released. A retry of the first did not run again"


def slow_clients(tenant: Tenant, dose: Dose) -> str:
    start = json.dumps({"process": {"cmd": "yes"}}).encode()
    with real_sandbox(tenant) as sandbox, contextlib.ExitStack() as stack:
        tenant.expect(
            200, "POST", f"{sandbox}/exec", {"command": ["sh", "-c", "head -c 100M /dev/zero >/tmp/big"]}
        )
        began = time.monotonic()
        upload = stack.enter_context(
            tenant.send(tenant.request("PUT", f"{sandbox}/files?path=/tmp/a", b"a", 1000))
        )
        reads = [
            tenant.request("GET", f"{sandbox}/files?path=/tmp/big"),
            tenant.request("POST", f"{sandbox}/process/Start", struct.pack(">BI", 0, len(start)) + start),
        ]
        readers = [stack.enter_context(tenant.send(read)) for read in reads * dose.of(100)]
        for path in "sandboxes", f"{sandbox}/files?path=/tmp/b":
            with tenant.send(tenant.request("PUT" if "?" in path else "POST", path, b"{", 10**10)) as huge:
                huge.settimeout(10)
                if (answer := huge.recv(12)) != b"HTTP/1.1 413":
                    raise RuntimeError(f"a declared body of 10 GB got {answer!r}")
        ended_after, has_time = None, dose.timer()
        while has_time() or ended_after is None:
            time.sleep(0.5)
            for reader in readers:
                trickle(reader)
            if ended_after is None and trickle(upload):
                ended_after = time.monotonic() - began
            elif ended_after is None and time.monotonic() - began > STALL_S:
                raise RuntimeError(f"a stalled upload is still open after {STALL_S} s")
    return f"{len(readers)} slow readers. A stalled upload ended after {ended_after:.0f} s. 10 GB got 413"


def trickle(connection: socket.socket) -> bool:
    """Reads a little, and says whether anything had come, or the connection has ended."""
    connection.setblocking(False)
    try:
        connection.recv(1024)
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def bad_messages(tenant: Tenant, dose: Dose) -> str:
    headers = [b"NATS/1.0\r\nX: \xff\r\n\r\n", b"NATS/1.0\r\nno colon\r\n\r\n", b"NATS/1.0 abc\r\n\r\n"]
    has_time, sent = dose.timer(), 0
    with contextlib.closing(Nats(tenant)) as nats:
        subjects = [f"{nats.prefix}.claim".encode(), f"sandfleet.local.claims.{tenant.name}".encode()]
        messages = [
            b"HPUB %s %s %d %d\r\n%s\r\n" % (subject, nats.inbox.encode(), len(bad), len(bad), bad)
            for subject in subjects
            for bad in headers
        ]
        messages.append(b"PUB %s.caf\xe9 0\r\n\r\n" % nats.prefix.encode())
        while has_time():
            nats.socket.sendall(b"".join(messages))
            nats.flush()
            sent += len(messages)
            time.sleep(0.05)
    return f"{sent:,} messages with bad headers or subjects"


MISUSES: dict[str, Callable[[Tenant, Dose], str]] = {
    "feeds": feeds,
    "flood": flood,
    "exec": unread_execs,
    "idle": idle_connections,
    "ended": large_claims,
    "slow": slow_clients,
    "headers": bad_messages,
}
