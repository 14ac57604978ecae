"""`executor --provider kubernetes` against a real API server, with a proxy between them that adds faults."""

import http.client
import json
import os
import signal
import ssl
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import stand_in
from control_plane import create, write_kubeconfig
from helm import WORKERS, Object, files_of, get, kubectl, pods_of, sandfleet, show
from lab import OWN_ADDRESS, REPOSITORY, TIMEOUT_SECONDS, Lab, child_of, succeeds, until

EXAMPLE = (REPOSITORY / "examples/worker-pod.yaml").read_text()
# Kubernetes allows no capital in a name, and would fill in the variable.
GROUP = """groups.Small.cpu_millis=1000 groups.Small.memory_mib=1024
    groups.Small.labels.note=$(SANDFLEET_JOIN_TOKEN)"""


def foreign_pod(name: str, **metadata: object) -> Object:
    spec = {"containers": [{"name": "main", "image": "other"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, **metadata}, "spec": spec}


class Faults(BaseHTTPRequestHandler):
    """Pages have two Pods. The first calls of each kind fail, each in its own way."""

    calls: Counter[str] = Counter()
    lock = threading.Lock()
    token = ""
    # The Pod that a foreign one replaced, just before its deletion.
    replaced = ""

    def forward(self, path: str, body: bytes) -> tuple[int, bytes]:
        context = ssl.create_default_context(cafile="cluster-ca.crt")
        connection = http.client.HTTPSConnection(OWN_ADDRESS, 6443, context=context)
        headers = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": self.headers.get("Content-Type", ""),
        }
        connection.request(self.command, path, body, headers)
        answer = connection.getresponse()
        return answer.status, answer.read()

    def answer(self, status: int, body: bytes = b"") -> None:
        body = (
            body
            or json.dumps(
                {"kind": "Status", "status": "Failure", "code": status, "message": "a fault"}
            ).encode()
        )
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Retry-After", "0")
        # The executor may have been stopped.
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)

    def handle_any(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = "trial" if "dryRun" in self.path else "page" if "continue=" in self.path else self.command
        with self.lock:
            self.calls[kind] += 1
            number = self.calls[kind]
        if kind in ("GET", "PATCH", "POST") and number <= 5:
            return self.answer(429)
        if kind == "page" and number <= 3:
            return self.answer(410)
        name = self.path.split("?")[0].split("/")[-1]
        if is_replaced := kind == "DELETE" and number == 1:
            kubectl(f"delete pod {name} --namespace=faults")
            create(foreign_pod(name, namespace="faults"))
        status, answer = self.forward(self.path.replace("limit=250", "limit=2"), body)
        if is_replaced:
            Faults.replaced = name
        # The Pod is made, and the answer says to try again.
        self.answer(*((504, b"") if kind == "POST" and number == 6 else (status, answer)))

    do_GET = do_POST = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_: object) -> None:
        pass


def executor_words(pool: str, manifest: str) -> list[str]:
    Path(f"{pool}.yaml").write_text(manifest, newline="")
    options = f"--provider=kubernetes --pool={pool} --config={pool}.yaml --interval=200ms --http"
    return ["sandfleet", "executor", *options.split()]


def prepare(namespace: str) -> str:
    """A namespace, and the token of an account with only the rights that the docs name."""
    rights = {"pods": ["create", "get", "list", "delete"], "secrets": ["create", "patch"]}
    rules = [{"apiGroups": [""], "resources": [kind], "verbs": verbs} for kind, verbs in rights.items()]
    account = {"kind": "ServiceAccount", "name": "executor", "namespace": namespace}
    metadata = {"name": "executor", "namespace": namespace}
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": metadata}
    create(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
        rbac | {"kind": "Role", "rules": rules},
        rbac
        | {
            "kind": "RoleBinding",
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "executor"},
            "subjects": [account],
        },
    )
    token = kubectl(f"create token executor --namespace={namespace}").strip()
    write_kubeconfig(f"executor-{namespace}", token)
    return token


def start_pool(lab: Lab, pool: str, machines: int, manifest: str = EXAMPLE) -> subprocess.Popen[bytes]:
    """In the namespace of the same name, with the kubeconfig of `prepare`."""
    times = "plan_interval=200ms empty_grace=200ms drain_grace=200ms budget_percent=100"
    sandfleet(f"pool set {pool} min_machines={machines} max_machines={machines} {times} {GROUP}")
    join = sandfleet(f"token create --role=join --pool={pool}").strip()
    variables = os.environ | {"KUBECONFIG": f"executor-{pool}.kubeconfig", "SANDFLEET_JOIN_TOKEN": join}
    return lab.start(f"executor-{pool}", executor_words(pool, manifest.replace(WORKERS, pool)), env=variables)


def pods_in(namespace: str) -> dict[str, Object]:
    return {pod["metadata"]["name"]: pod for pod in get(f"pods --namespace={namespace}")["items"]}


def until_plan_says(pool: str, words: str) -> None:
    until(f"the plan of {pool} says: {words}", lambda: words in sandfleet(f"pool plan {pool} --json"))


def until_it_reports_again(pool: str) -> None:
    before = show(f"pool plan {pool}")["inventory_at"]
    until("the executor reports again", lambda: show(f"pool plan {pool}")["inventory_at"] != before)


def check_bad_templates() -> None:
    prepare("bad")
    literal = EXAMPLE.replace("SANDFLEET_REGION", "SANDFLEET_JOIN_TOKEN")
    for manifest, words in [
        (EXAMPLE.replace("nodeSelector", "nodeSelecter"), 'unknown field "spec.nodeSelecter"'),
        (EXAMPLE.replace("kind: Pod", "kind: Deployment"), "kind: Pod"),
        (EXAMPLE.replace("[agent, ", "[agent, --id=mine, "), "its --id"),
        (literal, "--join-token-file"),
        ("kind: Pod\napiVersion: v1\nspec: {containers: [{name: a, args: 7}]}", "spec.containers[0].args"),
        ("kind: Pod\napiVersion: v1\nspec: {containers: []}", "name the one"),
        ("[" * 100_000, "cannot use bad.yaml"),
    ]:
        command = executor_words("bad", manifest.replace(WORKERS, "bad"))
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        assert done.returncode == 1 and words in done.stderr, (words, done.returncode, done.stderr[:2000])


def check_faults(lab: Lab) -> None:
    Faults.token = prepare("faults")
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), Faults)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    kubeconfig = json.loads(Path("executor-faults.kubeconfig").read_text())
    kubeconfig["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{proxy.server_port}"}
    Path("executor-faults.kubeconfig").write_text(json.dumps(kubeconfig))
    executor = start_pool(lab, "faults", 5, "\ufeff" + EXAMPLE.replace("\n", "\r\n"))
    until("five Pods are listed", lambda: len(pods_in("faults")) == 5 and Faults.calls["page"] > 8)
    planned = {machine["id"] for machine in show("pool plan faults")["machines"]}
    own = pods_in("faults")
    assert {pod["metadata"]["annotations"]["sandfleet/machine"] for pod in own.values()} == planned
    assert not Faults.calls["DELETE"]

    pod = next(iter(own.values()))
    (container,) = pod["spec"]["containers"]
    size = {"cpu": "1", "memory": "1280Mi"}
    assert container["resources"] == {"requests": size, "limits": size} and "sf_" not in json.dumps(pod), pod
    assert {"--drain-on-stop=900s", "--label=note=$$(SANDFLEET_JOIN_TOKEN)"} <= set(container["args"]), pod
    assert (
        pod["spec"]["volumes"][0]["configMap"]["defaultMode"] == 0o444 and len(pod["spec"]["volumes"]) == 2
    ), pod
    assert files_of("secret", "sandfleet-join.local.faults", "faults")["token"].startswith("sf_")

    labels = pod["metadata"]["labels"]
    foreign = {"copy": labels, "other-pool": labels | {"sandfleet/pool": "other"}, "plain": {}}
    for name, labels in foreign.items():
        ids = pod["metadata"]["annotations"] | ({} if name == "copy" else {"sandfleet/machine": name})
        create(foreign_pod(name, namespace="faults", labels=labels, annotations=ids))
    sandfleet("pool set faults min_machines=0 max_machines=0 boot_timeout=1s")
    until("the pool has no machine", lambda: Faults.replaced and not show("pool plan faults")["machines"])
    assert set(pods_in("faults")) == {*foreign, Faults.replaced}, pods_in("faults").keys()
    executor.terminate()


def check_quota(lab: Lab) -> None:
    prepare("quota")
    kubectl("create quota small --namespace=quota --hard=requests.cpu=1500m")
    until("the quota counts", lambda: get("quota small --namespace=quota")["status"])
    executor = start_pool(lab, "quota", 2)
    until_plan_says("quota", "sold out")
    until_plan_says("quota", "exceeded quota: small")
    until("the other machine has its Pod", lambda: len(pods_in("quota")) == 1)
    executor.terminate()


def check_status(lab: Lab, pool: str, status: Object, words: str) -> None:
    """A Pod that has this status fails its machine, and one that may still start is first given time."""
    prepare(pool)
    manifest = EXAMPLE.replace(
        "metadata:\n", "metadata:\n  annotations: {sandfleet/unschedulable-timeout: 1h}\n"
    )
    executor = start_pool(lab, pool, 1, manifest)
    (name,) = until("it has a Pod", lambda: pods_in(pool))
    kubectl(
        f"patch pod {name} --namespace={pool} --subresource=status --patch", json.dumps({"status": status})
    )
    if "phase" not in status:
        until_it_reports_again(pool)
        until_it_reports_again(pool)
        assert [machine["standing"] for machine in show(f"pool plan {pool}")["machines"]] == ["booting"]
        executor.terminate()
        executor = start_pool(lab, pool, 1, manifest.replace(": 1h", ": 500ms"))
    until_plan_says(pool, words)
    until("its Pod is deleted", lambda: name not in pods_in(pool))
    executor.terminate()


def check_provider(lab: Lab) -> None:
    unschedulable = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "no room",
    }
    agent = {"name": "agent", "image": "sandfleet", "imageID": "", "ready": False, "restartCount": 0}
    exited = agent | {"state": {"terminated": {"exitCode": 1, "reason": "Error", "message": "first\nlast\n"}}}
    no_image = agent | {"state": {"waiting": {"reason": "ImagePullBackOff"}}}
    statuses: list[tuple[str, Object, str]] = [
        ("unschedulable", {"conditions": [unschedulable]}, "Unschedulable: no room"),
        ("no-image", {"containerStatuses": [no_image]}, "ImagePullBackOff"),
        ("evicted", {"phase": "Failed", "reason": "Evicted", "message": "no disk"}, "Evicted: no disk"),
        ("exited", {"phase": "Running", "containerStatuses": [exited]}, "exited with 1: Error: last"),
    ]
    with ThreadPoolExecutor(8) as threads:
        jobs = [
            threads.submit(check_bad_templates),
            threads.submit(check_faults, lab),
            threads.submit(check_quota, lab),
        ]
        jobs += [threads.submit(check_status, lab, *status) for status in statuses]
        for job in jobs:
            job.result()


def check_eviction(lab: Lab, executor: Object) -> None:
    """The chart's executor makes a Pod that joins, and that drains and is replaced when it is stopped."""
    stand_in.start(lab, executor, "--interval=200ms")
    (pod,) = until("the pool has a Pod", lambda: pods_of("machine", WORKERS))
    name = pod["metadata"]["name"]
    agent = stand_in.start(lab, pod, "--driver=simulated")
    until("it joins", lambda: succeeds("sandfleet", "worker", "get", name))
    assert show("sandbox create --id=on-a-pod --pool=ci --movable=false")["status"]["worker"] == name
    os.kill(child_of(agent.pid) or agent.pid, signal.SIGTERM)
    until("it has a successor", lambda: len(pods_of("machine", WORKERS)) == 2)
    assert show("sandbox get on-a-pod")["status"]["state"] == "running"
    sandfleet("sandbox release on-a-pod")
    assert agent.wait(TIMEOUT_SECONDS) == 0
    until("its Pod is deleted", lambda: name not in pods_in(WORKERS))
