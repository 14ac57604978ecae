"""A benchmark: how soon an event shows in another region, and what the copies cost a leader's claim rate."""

import json
import subprocess
import threading
import time
from datetime import datetime
from pathlib import Path
from statistics import median

from lab import Lab, run, until
from regions import HUB, Region, start_hosts

WORKERS = 1000
PAIRS = 9
PROBES = 500
MOST_MILLIS = 100
MOST_COST = 0.15


def delays(source: Region, reader: Region) -> list[float]:
    """In milliseconds, from before one region writes an event until the feed of another has given it."""
    feed = reader.open(reader.connect(), "events?region=*&tenant=probe&type=SandboxClaimed")
    connection, found = source.connect(), []

    def probe() -> None:
        for _ in range(PROBES + 1):
            source.open(connection, "sandboxes?tenant=probe&wait=none", {"ttl_seconds": 1}).read()
            time.sleep(0.02)

    # The first shows that the reader has folded its copy of the log.
    source.open(connection, "sandboxes?tenant=probe&wait=none", {"ttl_seconds": 1}).read()
    probing = threading.Thread(target=probe, daemon=True)
    for line in feed:
        event = json.loads(line[6:]) if line.startswith(b"data: ") else {}
        if event.get("type") == "SandboxClaimed":
            found.append((time.time() - datetime.fromisoformat(event["at"]).timestamp()) * 1e3)
            if len(found) == 1:
                probing.start()
            elif len(found) > PROBES:
                break
    feed.close()
    probing.join()
    return sorted(found[1:])


def cpu_seconds(host: str) -> float:
    """Of the server and the NATS node on that host."""
    ticks = 0
    for pid in run("ip", "netns", "pids", host).split():
        if b"\0agent\0" not in Path(f"/proc/{pid}/cmdline").read_bytes():
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[11:13]))
    return ticks / 100


def rate_and_cpu(region: Region) -> tuple[float, float]:
    before = cpu_seconds(region.hosts[0])
    figures = json.loads(run(*region.cli("bench --json --rounds 1"), timeout=300))
    return figures["placed_per_s"], cpu_seconds(region.hosts[0]) - before


def check(lab: Lab) -> None:
    start_hosts(lab, "hub", HUB[:1], "--as-hub")
    eu, us, ap = regions = [
        Region(lab, "eu", ["10.0.0.11"], WORKERS),
        Region(lab, "us", ["10.0.0.21"], 1),
        Region(lab, "ap", ["10.0.0.31"], 1),
    ]
    alone = Region(lab, "alone", ["10.0.0.41"], WORKERS, is_joined=False)
    until("the regions see each other", lambda: all(region.sees_all_up_to_date(3) for region in regions))

    pairs = []
    for _ in range(PAIRS):
        pairs.append((rate_and_cpu(alone), rate_and_cpu(eu)))
        until("the copies have caught up", lambda: us.sees_all_up_to_date(3) and ap.sees_all_up_to_date(3))
    cost = 1 - median(joined[0] / lone[0] for lone, joined in pairs)
    more_cpu = median(joined[1] / lone[1] for lone, joined in pairs) - 1
    lone_rate, joined_rate = (median(pair[side][0] for pair in pairs) for side in (0, 1))
    print(f"placed a second: {lone_rate:.0f} alone, {joined_rate:.0f} with a hub and two more regions")
    print(f"that costs {cost:.1%} of the rate, and the leader and its NATS take {more_cpu:.1%} more CPU")

    quiet = delays(eu, us)
    flood = subprocess.Popen(
        eu.cli("bench --json --rounds 1000"), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    flooded = delays(eu, us)
    flood.terminate()
    p99 = PROBES * 99 // 100
    for load, found in ("50 claims a second", quiet), ("full load", flooded):
        print(f"an event's delay under {load}: p50 {median(found):.1f} ms, p99 {found[p99]:.1f} ms")
    assert max(quiet[p99], flooded[p99]) < MOST_MILLIS, "events come too late"
    assert cost < MOST_COST, "the copies cost too much"
