"""deploy/nats-cluster.conf gives three nodes that outlive the loss of one. `sandfleet dev` runs nats.conf."""

import json
from pathlib import Path

from lab import DEPLOY, NATS_SERVER, OWN_ADDRESS, Lab, once_healthy, run, succeeds, until

NODES = ["10.0.0.1", "10.0.0.2", "10.0.0.3"]


def sandfleet(*words: str) -> list[str]:
    return ["sh", "-c", f". cluster/admin.env && exec sandfleet {' '.join(words)}"]


def check(lab: Lab) -> None:
    # Of what it writes for the nodes, only the certificates are used.
    init = run("sandfleet", "init", "cluster", "--json", "--node", ",".join(NODES), "--server", OWN_ADDRESS)
    *folders, server = json.loads(init)["folders"]
    secrets = json.loads(Path("cluster/authority.json").read_text())
    nodes = []
    for number, (address, folder) in enumerate(zip(NODES, folders, strict=True)):
        values = {
            "NAME": f"nats-{number}",
            "ADDRESS": f"{address}:4222",
            "ROUTE_ADDRESS": f"{address}:6222",
            "ROUTE_PASSWORD": secrets["route_password"],
            "ROUTES": [f"nats://route:{secrets['route_password']}@{other}:6222" for other in NODES],
            "PASSWORD": secrets["nats_password"],
            "SYSTEM_PASSWORD": secrets["nats_system_password"],
            "ISSUER_KEY": secrets["issuer_key"],
        }
        variables = [f"SANDFLEET_NATS_{name}={json.dumps(value)}" for name, value in values.items()]
        words = ["nsenter", f"--net={lab.add_host(address)}", "env", *variables, str(NATS_SERVER)]
        words += [f"--config={DEPLOY}/nats-cluster.conf", "--store_dir=data"]
        nodes.append(lab.start(address, words, cwd=folder))
    lab.start("server", [f"{server}/start"])

    assert once_healthy(sandfleet)["failure_tolerance"] == 1
    run(*sandfleet("tenant set before max_sandboxes=1"))
    nodes[0].kill()
    until("two nodes take a write", lambda: succeeds(*sandfleet("tenant set after max_sandboxes=1")))
    run(*sandfleet("tenant get before"))
