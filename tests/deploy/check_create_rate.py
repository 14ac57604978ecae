"""Creates of Sandboxes through a real kube-apiserver, against its own rate of scheduled Pods in the same run.

Both are sent by h2load, ask for the same size on as many simulated machines, are stored with fsync, and
count once they are placed. THREE_NODES=1 puts the fleet on a NATS cluster, and SCALE=0.1 shortens the run.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from control_plane import GROUPS, URL, fleet_in, sandbox, start_adapter, start_control_plane
from lab import OUTER_ENVIRONMENT, Lab, run, until

GOAL = 5
MACHINES, CONNECTIONS, STREAMS = 1000, 8, 32
SCALE = float(OUTER_ENVIRONMENT.get("SCALE") or 1)
WARM_UP, PODS, SANDBOXES = 256, int(5000 * SCALE), int(20_000 * SCALE)
SIZE = {"cpu": "500m", "memory": "512Mi"}


def send(token: str, path: str, body: Any, count: int) -> None:
    Path("body.json").write_text(json.dumps(body))
    headers = ["-H", f"Authorization: Bearer {token}", "-H", "Content-Type: application/json"]
    load = f"-n {count} -c {CONNECTIONS} -m {STREAMS} -d body.json".split()
    report = run("h2load", *load, *headers, URL + path, timeout=600)
    assert f"status codes: {count} 2xx," in report, report


def cpu_ticks() -> Counter[str]:
    """Of the lab's programs so far, by name."""
    ticks = Counter[str]()
    for process in Path("/proc").glob("[0-9]*"):
        words = (process / "cmdline").read_text().split("\0")
        name = Path(words[0]).name
        fields = (process / "stat").read_text().rpartition(")")[2].split()
        ticks[f"{name} {words[1]}" if name == "sandfleet" else name] += int(fields[11]) + int(fields[12])
    return ticks


def rate(token: str, path: str, body: Any, count: int, are_placed: Callable[[int], bool]) -> float:
    send(token, path, body, WARM_UP)
    until("the first are placed", lambda: are_placed(WARM_UP))
    began, before = time.monotonic(), cpu_ticks()
    send(token, path, body, count)
    until("all are placed", lambda: are_placed(WARM_UP + count), 600)
    seconds, used = time.monotonic() - began, cpu_ticks() - before
    micros = 1e6 / os.sysconf("SC_CLK_TCK") / count
    shares = ", ".join(f"{name} {ticks * micros:,.0f}" for name, ticks in used.most_common(5))
    print(f"CPU for each of {count:,} {path.split('/')[-1]}, in µs: {shares}")
    return count / seconds


def pod_rate(lab: Lab, token: str) -> float:
    size = {"cpu": "32", "memory": "64Gi", "pods": "110"}
    node = {"metadata": {"generateName": "machine-"}, "status": {"capacity": size, "allocatable": size}}
    send(token, "/api/v1/nodes", node, MACHINES)
    # Its default of 50 requests a second would hide its real speed.
    options = "--leader-elect=false --secure-port=0 --kube-api-qps=10000 --kube-api-burst=10000".split()
    scheduler = lab.start(
        "kube-scheduler", ["kube-scheduler", f"--kubeconfig={os.environ['KUBECONFIG']}", *options]
    )
    path = "/api/v1/namespaces/default/pods"

    def are_placed(_: int) -> bool:
        waiting = f"{URL}{path}?fieldSelector=spec.nodeName%3D&limit=1"
        curl = ["curl", "--fail", "--cacert", "cluster-ca.crt", "--header", f"Authorization: Bearer {token}"]
        return not json.loads(run(*curl, waiting))["items"]

    container = {"name": "main", "image": "base", "resources": {"requests": SIZE}}
    pod = {"metadata": {"generateName": "load-"}, "spec": {"containers": [container]}}
    measured = rate(token, path, pod, PODS, are_placed)
    scheduler.kill()
    return measured


def sandbox_rate(lab: Lab, token: str) -> float:
    body = sandbox("", {"sandbox.cocoonstack.io/ttl-seconds": "3000"})
    body["metadata"]["generateName"] = "load-"
    body["spec"]["podTemplate"]["spec"]["containers"][0]["resources"] = {"requests": SIZE}
    with fleet_in(lab, "simulated", MACHINES) as fleet:
        start_adapter(lab, fleet.url, fleet.dev["token"])
        path = f"/apis/{GROUPS[0]}/v1beta1/namespaces/default/sandboxes"
        return rate(token, path, body, SANDBOXES, lambda count: sum(fleet.held().values()) == count)


def check(lab: Lab) -> None:
    token = start_control_plane(
        lab, "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition", fsync=True
    )
    # The Pods go first, so that they have the machine to themselves.
    pods = pod_rate(lab, token)
    sandboxes = sandbox_rate(lab, token)
    times = sandboxes / pods
    print(f"Placed a second: {pods:,.0f} Pods, and {sandboxes:,.0f} Sandboxes, or {times:.1f} times as many")
    assert times >= GOAL, f"the goal is {GOAL} times"
