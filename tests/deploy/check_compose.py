"""deploy/compose.yaml, as `docker-compose config` reads it, gives a cluster that runs a sandbox."""

import json
import os
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from container import Container, assert_drains, from_image
from lab import DEPLOY, Lab, once_healthy, run, succeeds, until


def mount(lab: Lab, volume: dict[str, Any]) -> tuple[Path, str, bool]:
    source = lab.folder / "volumes" / volume["source"]
    if not source.exists():
        source.mkdir(parents=True)
        os.chown(source, *map(int, from_image("USER").split(":")))
    return source / volume.get("volume", {}).get("subpath", ""), volume["target"], "read_only" in volume


def prepare(lab: Lab, name: str, service: dict[str, Any], address: str) -> Container:
    command = (service["entrypoint"] or json.loads(from_image("ENTRYPOINT"))) + (service["command"] or [])
    container = Container(lab, name, lab.add_host(address), service.get("user", from_image("USER")))
    container.command = [word.replace("$$", "$") for word in command]
    container.environment = service.get("environment", {})
    container.mounts = [mount(lab, volume) for volume in service["volumes"]]
    return container


def check(lab: Lab) -> None:
    config = run(
        "docker-compose", "--file", DEPLOY / "compose.yaml", "--profile=cli", "config", "--format=json"
    )
    services = json.loads(config)["services"]
    addresses = {name: f"10.0.0.{number}" for number, name in enumerate(services, 1)}
    names = addresses | {"localhost": "127.0.0.1"}
    Path("hosts").write_text("".join(f"{address} {name}\n" for name, address in names.items()))
    containers = {name: prepare(lab, name, service, addresses[name]) for name, service in services.items()}

    def is_healthy(name: str) -> bool:
        return succeeds(*containers[name].words(services[name]["healthcheck"]["test"][1:]))

    needs = {name: each.get("depends_on", {}) for name, each in services.items() if "profiles" not in each}
    for name in TopologicalSorter(needs).static_order():
        for other, need in needs[name].items():
            if need["condition"] == "service_completed_successfully":
                assert containers[other].wait() == 0, f"{other} failed"
            elif need["condition"] == "service_healthy":
                until(f"{other} is healthy", partial(is_healthy, other))
        containers[name].start()

    def sandfleet(*words: str) -> list[str]:
        return containers["cli"].words([*containers["cli"].command, *words])

    assert run(*sandfleet("run", "--", "echo", "hello")) == "hello\n"
    assert once_healthy(sandfleet)["failure_tolerance"] == 1
    assert_drains(containers["agent"], sandfleet)
