"""Three regions take claims while one is cut off for a minute. Then each copy has its source's head."""

import json
import threading
import time
from collections import Counter
from functools import partial

from lab import Lab, run, until
from regions import HUB, Region, partition, start_hosts

CUT_SECONDS = 60
# NATS waits 30 s for each try of a mirror, and up to 2 minutes between two.
RETRY_SECONDS = 200
CLIENTS = 2
# A call that is under way when the link goes waits until the region counts as silent.
MOST_SECONDS_TO_FAIL = 3


def keep_claiming(region: Region, placed: Counter[int], refusals: list[str], stop: threading.Event) -> None:
    connection = region.connect()
    while not stop.wait(0.01):
        answer = json.load(region.open(connection, "sandboxes", {"ttl_seconds": 2}))
        if answer.get("status", {}).get("state") == "running":
            placed[int(time.monotonic())] += 1
        else:
            refusals.append(f"{region.name}: {answer}")


def seconds_to_fail(caller: Region, region: Region) -> float:
    began = time.monotonic()
    answer = caller.get(f"workers?region={region.name}")
    assert answer.get("error", {}).get("code") == "region_unreachable", answer
    return time.monotonic() - began


def heads(name: str, regions: list[Region]) -> set[str]:
    """Of one region's log, as each region and the hub have it."""
    verify = f"audit verify --json --region {name}"
    commands = [region.cli(verify) for region in regions] + [
        ["sh", "-c", f". hub/hub.env && sandfleet {verify}"]
    ]
    return {json.loads(run(*command))["head"] for command in commands}


def check(lab: Lab) -> None:
    start_hosts(lab, "hub", HUB, "--as-hub")
    hosts = {"eu": ["10.0.0.11"], "us": ["10.0.0.21", "10.0.0.22", "10.0.0.23"], "ap": ["10.0.0.31"]}
    eu, us, ap = regions = [Region(lab, name, own, workers=20) for name, own in hosts.items()]
    until("the regions see each other", lambda: all(region.sees_all_up_to_date(3) for region in regions))

    placed: dict[str, Counter[int]] = {region.name: Counter() for region in regions}
    refusals: list[str] = []
    stop = threading.Event()
    clients = [
        threading.Thread(
            target=keep_claiming, args=(region, placed[region.name], refusals, stop), daemon=True
        )
        for region in regions * CLIENTS
    ]
    for client in clients:
        client.start()
    until("all three place", lambda: all(counts.total() > 100 for counts in placed.values()))

    with partition(us.hosts, [*HUB, *eu.hosts, *ap.hosts]):
        began, failures = time.monotonic(), []
        while time.monotonic() < began + CUT_SECONDS:
            failures += [seconds_to_fail(eu, us), seconds_to_fail(us, ap)]
            assert "items" in eu.get("workers?region=ap")
            time.sleep(0.5)
        merged = ap.get("workers?region=*")
        assert (merged["stale"], len(merged["items"])) == (["us"], 60), merged["warnings"]
    healed = time.monotonic()
    until("calls get through", lambda: "items" in eu.get("workers?region=us"))
    reached = time.monotonic() - healed
    until(
        "the copies have caught up", lambda: all(one.sees_all_up_to_date(3) for one in regions), RETRY_SECONDS
    )
    caught_up = time.monotonic() - healed
    stop.set()
    for client in clients:
        client.join()

    assert not refusals, refusals[:3]
    assert max(failures) < MOST_SECONDS_TO_FAIL, max(failures)
    for region in regions:
        counts = [placed[region.name][second] for second in range(int(began), int(healed))]
        assert min(counts) > 0, f"{region.name} placed nothing for a second: {counts}"
        until(
            f"every copy of {region.name} has its head",
            partial(lambda name: len(heads(name, regions)) == 1, region.name),
        )
        print(f"{region.name} placed {sum(counts)} during the cut, and at least {min(counts)} in each second")
    median = sorted(failures)[len(failures) // 2]
    print(
        f"calls across the cut failed in {median * 1e3:.0f} ms (median), and {max(failures):.1f} s at worst"
    )
    print(f"after it, calls got through in {reached:.1f} s, and all copies caught up in {caught_up:.1f} s")
