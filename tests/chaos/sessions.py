"""Clients of real sandboxes whose memory is saved and moved, and a listener for what those sandboxes say."""

import contextlib
import random
import socket
import threading
import time
from pathlib import Path

from lab import OWN_ADDRESS, until

from .clients import IDS, PAUSE_WAITS, Client
from .history import SESSIONS, Answer, Beat, History

BEACON = Path(__file__).with_name("beacon.py").read_text()
BEACON_PORT = 7000
TTL_SECONDS = 3600
MEAN_DELAY = 0.7


class Session:
    """One sandbox at a time. If a fault crashes it, the session goes on with a new one."""

    def __init__(self, client: Client) -> None:
        self.client, self.sandbox = client, str(next(IDS))

    def claim(self) -> Answer:
        body = {
            "id": self.sandbox,
            "pool": SESSIONS,
            "ttl_seconds": TTL_SECONDS,
            "cpu_millis": 500,
            "memory_mib": 256,
            "network": "outbound",
            "command": ["python3", "-IS", "-c", BEACON, self.sandbox, OWN_ADDRESS, str(BEACON_PORT)],
        }
        return self.client.ask("claim", self.sandbox, "sandboxes?timeout=1s", body)

    def write(self) -> Answer:
        """Adds a line to a file, and reads all of it back."""
        command = ["sh", "-c", 'echo "$0" >>notes && cat notes', str(next(IDS))]
        return self.client.ask("write", self.sandbox, f"sandboxes/{self.sandbox}/exec", {"command": command})

    def state(self) -> str | None:
        """None if there is no answer. A claim that is repeated only shows its sandbox."""
        status = self.claim().body.get("status", {})
        if status.get("state") in ("crashed", "ended"):
            self.sandbox = str(next(IDS))
        return str(status["state"]) if status else None

    def keep_working(self, dice: random.Random, stop: threading.Event) -> None:
        while not stop.wait(dice.uniform(0, 2 * MEAN_DELAY)):
            state, roll = self.state(), dice.random()
            if state == "paused" and roll < 0.6:
                self.client.resume(self.sandbox, TTL_SECONDS)
            elif state == "paused" or (state == "running" and roll < 0.35):
                self.client.pause(self.sandbox, dice.choice(PAUSE_WAITS))
            elif state == "running" and roll < 0.65:
                self.client.move(self.sandbox)
            elif state == "running":
                self.write()

    def until_it_runs(self) -> None:
        def runs() -> bool:
            if (state := self.state()) == "paused":
                self.client.resume(self.sandbox, TTL_SECONDS)
            return state == "running" and self.write().status == 200

        until(f"session {self.sandbox} runs a command", runs)
        since, beats = time.time(), self.client.history.beats
        until(
            f"session {self.sandbox} is heard",
            lambda: any(beat.sandbox == self.sandbox and beat.received > since for beat in beats),
        )

    def move(self) -> None:
        def worker() -> str | None:
            status = self.claim().body.get("status", {})
            return str(status["worker"]) if status.get("worker") else None

        origin = until(f"session {self.sandbox} has a worker", worker)

        def has_moved() -> bool:
            if (present := worker()) == origin:
                self.client.move(self.sandbox)
            return present not in (None, origin)

        until(f"session {self.sandbox} leaves {origin}", has_moved)

    def hibernate(self) -> None:
        until(
            f"session {self.sandbox} hibernates",
            lambda: self.client.pause(self.sandbox, "hibernated").status == 200,
        )


def keep_listening(history: History, stop: threading.Event) -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as channel:
        channel.bind((OWN_ADDRESS, BEACON_PORT))
        channel.settimeout(0.2)
        while not stop.is_set():
            with contextlib.suppress(TimeoutError):
                message, (host, _) = channel.recvfrom(256)
                sandbox, secret, tick, nonce = message.decode().split()
                history.beats.append(Beat(sandbox, secret, int(tick), nonce, host, time.time()))
