"""The commands of docs/deployment.md, as they stand, give a cluster with TLS that runs sandboxes."""

import json

from guide import commands
from host import USER, Host
from lab import Lab, until

HOSTS = {"node-1": "10.0.0.1", "node-2": "10.0.0.2", "node-3": "10.0.0.3", "worker-1": "10.0.0.11"}
SET_UP = ["From the .deb", "Hosts", "NATS and servers", "Workers"]
# Where the page says that the package is served.
PACKAGES = "10.0.0.100"


def boot_hosts(lab: Lab) -> tuple[Host, list[Host]]:
    """The operator's machine, and those that it can log in to."""
    own = Host(lab, "operator", PACKAGES)
    own.give(lab.package("*.deb"))
    own.boot()
    key = own.run("ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519 && cat ~/.ssh/id_ed25519.pub")
    own.write(f"/home/{USER}/.ssh/config", "StrictHostKeyChecking accept-new\n")
    hosts = [Host(lab, name, address) for name, address in HOSTS.items()]
    for host in hosts:
        host.write("/root/.ssh/authorized_keys", key)
        host.boot()
    return own, hosts


def boot_from_user_data(lab: Lab, own: Host) -> None:
    serve = ["nsenter", f"--net={own.network}", "/usr/bin/python3", "-m", "http.server", "80"]
    lab.start("packages", serve, cwd=lab.dist)
    worker = Host(lab, "worker-2", "10.0.0.12")
    worker.path("/etc/cloud/cloud-init.disabled").unlink()
    worker.write("/var/lib/cloud/seed/nocloud/meta-data", "instance-id: worker-2\n")
    worker.write("/var/lib/cloud/seed/nocloud/user-data", own.run("cat user-data.yaml"))
    worker.boot()


def check(lab: Lab) -> None:
    own, hosts = boot_hosts(lab)

    def sandfleet(words: str) -> str:
        return own.run(f". cluster/admin.env; sandfleet {words}")

    said = own.run("".join(map(commands, [*SET_UP, "Workers from cloud-init"])))
    assert "hello from a sandbox\n" in said, said
    assert json.loads(sandfleet("operator autopilot health --json"))["failure_tolerance"] == 1
    assert own.run("curl --silent --cacert cluster/ca.pem https://10.0.0.2:7420/readyz") == "ok\n"

    sandfleet("sandbox create --id kept --ttl 1h")
    sandfleet("sandbox exec kept -- sh -c 'echo a note >note'")
    agent = "systemctl show --property=MainPID sandfleet-agent"
    before = hosts[-1].run(agent)
    variables = commands("Hosts").split("for host")[0] + ". cluster/admin.env\n"
    own.run(variables + commands("Upgrade"))
    assert hosts[-1].run(agent) != before
    until("the agent is back", lambda: "a note" in sandfleet("sandbox exec kept -- cat note || true"))

    boot_from_user_data(lab, own)
    sandfleet("worker cordon worker-1")
    assert sandfleet("run -- echo from cloud-init") == "from cloud-init\n"
