#!/usr/bin/env python3
"""Measure a notebook's first result from its template, beside the runtime's own restore of the same kernels.

Prints a Markdown table, and exits 1 if a goal is missed. Needs root, openssl, the template's folder,
and on PATH runc and a CRIU that works.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from checkpoints import MIB, Bare, timed
from fleet import Fleet, one_worker, warnings
from harness import Report, program, run, say, wait_until

TEMPLATE = "code-interpreter-v1"
GOAL = 2


class BareNotebook(Bare):
    """A checkpoint of the template's server and kernels, under the runtime alone."""

    def __init__(self, driver: str, root: Path, folder: Path) -> None:
        super().__init__(driver, 0, folder)
        service = json.loads((root / "etc/sandfleet/template.json").read_text())
        script = f"{service['start']} & until {service['ready']}; do sleep 0.2; done; : >/mnt/told; wait"
        config = json.loads((folder / "config.json").read_text())
        config["root"] = {"path": str(root), "readonly": True}
        config["process"]["args"] = ["sh", "-c", script]
        config["process"]["env"].append("HOME=/tmp")
        config["mounts"] = [mount for mount in config["mounts"] if mount["type"] != "bind"] + [
            {"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"},
            {"destination": "/mnt", "type": "bind", "source": str(folder / "out"), "options": ["bind"]},
        ]
        (folder / "config.json").write_text(json.dumps(config))

    def save(self) -> int:
        """Gives the checkpoint's bytes."""
        self.call("run", "--detach", "--bundle", self.folder)
        wait_until("the bare kernels to start", (self.folder / "out/told").exists)
        self.images.mkdir()
        flags = ["--compression=none"] if self.driver == "runsc" else []
        self.call("checkpoint", "--image-path", self.images, *flags)
        self.remove()
        return sum(file.stat().st_size for file in self.images.iterdir())

    def restore(self) -> None:
        self.call("restore", "--detach", "--image-path", self.images, "--bundle", self.folder)


class Notebooks:
    """Makes the calls that E2B's client makes."""

    def __init__(self, region: Fleet) -> None:
        self.region = region
        self.key = {"X-API-Key": region.dev["token"]}

    def post(self, path: str, body: object, headers: dict[str, str]) -> list[Any]:
        with contextlib.closing(self.region.connect()) as connection:
            connection.request("POST", path, json.dumps(body).encode(), headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        if reply.status not in (200, 201):
            raise RuntimeError(f"POST {path}: {reply.status} {text}")
        return [json.loads(line) for line in text.splitlines()]

    def create(self) -> dict[str, str]:
        """Gives the headers that reach its server."""
        [made] = self.post("/sandboxes", {"templateID": TEMPLATE, "allow_internet_access": False}, self.key)
        return {
            "E2b-Sandbox-Id": made["sandboxID"],
            "E2b-Sandbox-Port": "49999",
            "E2B-Traffic-Access-Token": made["trafficAccessToken"],
        }

    def first_result(self, language: str) -> None:
        outputs = self.post("/execute", {"code": "6 * 7", "language": language}, self.create())
        if outputs[-1].get("text") != "42":
            raise RuntimeError(f"the result is wrong: {outputs}")

    def release(self) -> None:
        self.region.call("DELETE", "sandboxes?pool=default")


def compare(report: Report, ours: Notebooks, bare: BareNotebook, rounds: int) -> None:
    seconds = defaultdict[str, list[float]](list)
    steps = {
        "create": ours.create,
        "python": lambda: ours.first_result("python"),
        "javascript": lambda: ours.first_result("javascript"),
    }
    try:
        size = bare.save()
        # They take turns, to share any noise.
        for _ in range(rounds):
            seconds["bare"].append(timed(bare.restore))
            bare.remove()
            for name, step in steps.items():
                seconds[name].append(timed(step))
                ours.release()
    finally:
        bare.remove()
        ours.release()
    report.figures[bare.driver] = seconds
    median = {step: statistics.median(samples) for step, samples in seconds.items()}
    restore = median["bare"]
    report.add(f"A bare restore of {size // MIB} MiB", f"{restore:.3f} s")
    report.add("A create, with no cell", f"{median['create']:.3f} s")
    for measure, times in [
        ("a bare restore", median["python"] / restore),
        ("a create with no cell", median["python"] / median["create"]),
    ]:
        result = f"{median['python']:.3f} s, {times:.2f} times"
        report.add(
            f"A create and a first result, against {measure}", result, f"at most {GOAL} times", times <= GOAL
        )
    report.add(
        "The same in JavaScript", f"{median['javascript']:.3f} s, {median['javascript'] / restore:.2f} times"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("template", type=Path, help="the folder that `make interpreter-template` has built")
    parser.add_argument("--driver", choices=["runc", "runsc"], default="runc")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--three-nodes", action="store_true", help="on a NATS cluster")
    args = parser.parse_args()
    if os.geteuid() != 0 or not all(map(shutil.which, ["openssl", "runc", args.driver])):
        parser.error("it needs root, and openssl and the runtimes on PATH")

    def measure(scratch: Path) -> bool:
        report = Report()
        with one_worker(args.sandfleet, scratch / "fleet", args.driver, args.three_nodes) as region:
            region.cli("template", "add", TEMPLATE, "--image", args.template)
            bare = BareNotebook(args.driver, args.template.resolve(), scratch / "bare")
            compare(report, Notebooks(region), bare, args.rounds)
            for line in warnings(region):
                say(line)
        return report.show()

    return run(args.sandfleet, measure)


if __name__ == "__main__":
    sys.exit(main())
