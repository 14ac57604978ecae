"""A whole sandfleet agent. Its sandboxes are simulated: each is only an entry in a dict.

Usage: SANDFLEET_NATS=nats://USER:PASSWORD@HOST:PORT python agent.py WORKER

On SIGHUP it acts as if its machine had restarted. It keeps nothing on disk, so each run is a new instance.
"""

import asyncio
import json
import os
import secrets
import signal
import sys
import time
from datetime import datetime
from typing import Any

import nats
from nats.aio.client import Client
from nats.aio.msg import Msg

OFFER = {"pool": "default", "capacity": {"cpu_millis": 4000, "memory_mib": 8192, "slots": 16}}


class Agent:
    def __init__(self, bus: Client, worker: str) -> None:
        self.bus, self.worker = bus, worker
        self.instance, self.epoch = secrets.token_hex(8), 1
        self.running: dict[str, float] = {}  # When each sandbox is given up, on the monotonic clock, by uid.
        self.latest: dict[str, dict[str, Any]] = {}  # Its newest order, kept so that it never starts twice.

    async def publish(self, topic: str, **fields: object) -> None:
        message = {"instance": self.instance, "epoch": self.epoch, **fields}
        await self.bus.publish(f"sandfleet.local.{topic}.{self.worker}", json.dumps(message).encode())

    async def heartbeat(self) -> None:
        await self.publish("heartbeats", worker=self.worker, sandboxes=len(self.running), **OFFER)

    async def report(self, uid: str, **details: str) -> None:
        report = {key: self.latest[uid][key] for key in ("id", "uid", "version")}
        state = "paused" if self.latest[uid]["kind"] == "pause" else "running"
        report["state"] = state if uid in self.running else "exited"
        await self.publish("reports", reports=[report | details])

    async def restart(self) -> None:
        self.epoch, self.running, self.latest = self.epoch + 1, {}, {}
        await self.publish("epochs", worker=self.worker)

    async def receive(self, message: Msg) -> None:
        body = json.loads(message.data)
        if body["instance"] == self.instance:
            for order in body["orders"]:
                await self.follow(order, datetime.fromisoformat(body["sent_at"]), body["max_outage_seconds"])

    async def follow(self, order: dict[str, Any], sent_at: datetime, max_outage: float) -> None:
        kind = order["kind"]
        if order.get("epoch", 0) > self.epoch:
            self.epoch, self.running, self.latest = order["epoch"], {}, {}
            await self.heartbeat()
        if kind == "notice":
            print(order["message"], file=sys.stderr)
        elif kind in ("start", "renew", "pause", "resume", "stop") and order["epoch"] == self.epoch:
            uid = order["uid"]
            known = self.latest.get(uid)
            if not known or order["version"] >= known["version"]:
                self.latest[uid] = order
                if kind == "stop":
                    self.running.pop(uid, None)
                elif uid in self.running or (kind == "start" and not known):
                    # A real sandbox would be frozen once its lease is over, and only kept from then on.
                    lease = (datetime.fromisoformat(order["deadline"]) - sent_at).total_seconds()
                    self.running[uid] = time.monotonic() + lease + max_outage
            await self.report(uid)

    async def expire(self) -> None:
        while uid := next((uid for uid, end in self.running.items() if end + 1 < time.monotonic()), None):
            del self.running[uid]
            await self.report(uid, cause="expired")


async def main(worker: str) -> None:
    bus = await nats.connect(os.environ["SANDFLEET_NATS"].split(","), max_reconnect_attempts=-1)
    agent = Agent(bus, worker)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, lambda: asyncio.create_task(agent.restart()))
    await bus.subscribe(f"sandfleet.local.orders.{worker}", cb=agent.receive)
    while True:
        await agent.heartbeat()
        for _ in range(20):
            await asyncio.sleep(0.25)
            await agent.expire()


if __name__ == "__main__":
    if len(sys.argv) != 2 or "SANDFLEET_NATS" not in os.environ:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
