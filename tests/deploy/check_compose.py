"""docker-compose accepts compose.yaml, where no service gets more than it needs. `containers` runs it."""

import json

from lab import DEPLOY, Lab, run


def check(_: Lab) -> None:
    words = [
        "docker-compose",
        "--file",
        str(DEPLOY / "compose.yaml"),
        "--profile=cli",
        "config",
        "--format=json",
    ]
    services = json.loads(run(*words))["services"]
    assert [name for name, service in services.items() if service.get("privileged")] == ["agent"]
    volumes = {name: {each["source"] for each in service["volumes"]} for name, service in services.items()}
    assert {name for name in services if "cluster" in volumes[name]} == {"cli", "init", "invite"}
    for name, service in services.items():
        assert service["read_only"] and (name == "agent" or service["cap_drop"] == ["ALL"]), name
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", [])), name
