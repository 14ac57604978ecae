"""The part of scale.py that offers a fleet ten times the load that it can take."""

from fleet import Fleet
from harness import Report

# Longer than heartbeats.not_ready_after, so that heartbeats that the load crowds out would show.
SECONDS = 20
# HTTP has one claim under way on a connection, and a server accepts 16,384. On NATS the load is open-loop.
CLIENTS = {"http": 16_000, "nats": 1_000_000}
# Sandboxes that are placed stay, and each may take its share of the 3 GiB that a million may.
BASE_MIB, MIB_PER_SANDBOX = 512, 3072 / 1_000_000


def overload(ours: Fleet, over: str, size: float, report: Report, claim: dict[str, int]) -> None:
    index, pid, one_round = ours.index(), ours.dev["server_pid"], ["--over", over, "--rounds", 1]
    capacity = ours.bench(*one_round, "--sandboxes", round(100_000 * size), **claim)["placed_per_s"]
    rate = 10 * capacity
    load = ["--keep", "--clients", CLIENTS[over], "--rate", rate, "--sandboxes", round(rate * SECONDS * size)]
    figures = ours.bench(*one_round, *load, **claim)
    offered, placed, peak = figures["offered"], figures["placed"], ours.memory("VmHWM")
    not_ready = len(ours.events(index, "WorkerNotReady"))
    name = over.upper()
    report.figures[f"overload_{over}"] = figures | {"capacity_per_s": capacity, "peak_mib": peak}

    # The clients share the cores, and wait for answers, so they may fall short of the rate that they aim at.
    report.add(
        f"Overload over {name}, which takes {capacity:,} a second from 256 clients",
        f"{CLIENTS[over]:,} clients aimed at {rate:,} a second for {SECONDS * size:g} s,"
        f" and sent {offered['sent_per_s']:,} ({offered['sent_per_s'] / capacity:.1f} times)",
    )
    report.add(
        f"{name}: placed meanwhile",
        f"{figures['placed_per_s']:,} a second, p99 {figures['loaded_p99_ms']:,g} ms",
    )
    report.add(
        f"{name}: refused as overloaded",
        "{refused:,}, p50 {refused_p50_ms:,g} ms, p99 {refused_p99_ms:,g} ms".format(**offered),
        "some, with p99 under 1 s",
        offered["refused"] > 0 and offered["refused_p99_ms"] < 1000,
    )
    report.add(
        f"{name}: other errors, and no answer",
        f"{offered['failed']:,} and {offered['unanswered']:,}, of {offered['sent']:,}",
        "none, and under 1%",
        offered["failed"] == 0 and offered["unanswered"] < offered["sent"] / 100,
    )
    most = round(BASE_MIB + placed * MIB_PER_SANDBOX)
    report.add(
        f"{name}: peak memory, with {placed:,} placed",
        f"server {peak['server']:,} MiB, NATS {peak['nats']:,} MiB",
        f"server under {most:,} MiB, and never restarted",
        peak["server"] < most and ours.dev["server_pid"] == pid,
    )
    report.add(f"{name}: workers marked not ready", f"{not_ready:,}", "none", not_ready == 0)
