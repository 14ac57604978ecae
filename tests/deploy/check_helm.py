"""Under a real kubelet, the chart runs sandboxes, serves kubectl, scales a pool of Pods, and upgrades."""

import json
import subprocess

from helm import HELM, NAMESPACE, WORKERS, get, install, kubectl, log_in, pods_of, sandfleet, secrets, show
from kubelet import NODE, build_images, cluster, url_of_api
from lab import Lab, once_healthy, run, until

POOL = {
    "min_machines": 0,
    "empty_grace": "2s",
    "drain_grace": "1s",
    "plan_interval": "1s",
    "groups": {"small": {"cpu_millis": 500, "memory_mib": 768}},
}


def uids(component: str, namespace: str = NAMESPACE) -> set[str]:
    return {pod["metadata"]["uid"] for pod in pods_of(component, namespace)}


def assert_alive(sandbox: str) -> None:
    assert sandfleet(f"sandbox exec {sandbox} -- cat /tmp/note") == "kept\n"


def start_sandbox(name: str, options: str = "") -> None:
    sandfleet(f"sandbox create --id {name} --ttl 1h {options}")
    sandfleet(f"sandbox exec {name} -- sh -c", "echo kept >/tmp/note")


def check_install() -> None:
    kubectl(f"label node {NODE} sandfleet/worker=true sandfleet/machines=true")
    install("--wait", "--wait-for-jobs")
    log_in(url_of_api())
    health = once_healthy(lambda *words: ["sandfleet", *words])
    assert (health["failure_tolerance"], len(health["servers"])) == (1, 5), health
    assert sandfleet("run -- echo hello") == "hello\n"
    worker = sandfleet(f"worker get {NODE.replace('.', '-')} --json")
    assert '"cgroup-v' in worker and "sandfleet/driver.runc" in worker, worker


def check_sandbox_api() -> None:
    kubectl(
        "wait --for=condition=Available --timeout=120s apiservice --selector=app.kubernetes.io/name=sandfleet"
    )
    run("mkdir", "--parents", "--mode=1777", "root/bin", "root/tmp")
    run("sh", "-ec", "cp /bin/busybox root/bin; root/bin/busybox --install root/bin")
    sandfleet("template add busybox --image root")
    kubectl("create rolebinding ann --clusterrole=edit --user=ann")
    kubectl("create rolebinding bob --clusterrole=view --user=bob")
    container = {"name": "main", "image": "busybox", "command": ["sleep", "3600"]}
    sandbox = {"apiVersion": "agents.x-k8s.io/v1beta1", "kind": "Sandbox", "metadata": {"name": "first"}}
    manifest = json.dumps(sandbox | {"spec": {"podTemplate": {"spec": {"containers": [container]}}}})
    refused = subprocess.run(
        "kubectl create --as=bob --filename=-".split(), input=manifest, capture_output=True, text=True
    )
    assert "Forbidden" in refused.stderr, refused
    kubectl("create --as=ann --filename=-", input=manifest)
    kubectl("wait --as=bob --for=condition=Ready --timeout=120s sandbox/first")
    (made,) = show("sandbox list --state running")["items"]
    assert sandfleet(f"sandbox exec {made['id']} -- echo hello") == "hello\n"
    kubectl("delete --as=ann sandbox first")


def check_upgrade() -> None:
    """With new settings, a pool of Pods, and a new Pod for everything that has one."""
    start_sandbox("lasting")
    before = secrets()
    old = uids("nats") | uids("server") | uids("sandbox-api")
    agents = uids("agent", WORKERS)
    values = {part: {"podAnnotations": {"release": "2"}} for part in ("nats", "sandboxApi", "agent")}
    more = {"server": {"settings": "[leases]\nmax_ttl = '2h'"}, "executors": {"ci": {"settings": POOL}}}
    with open("values.json", "w") as file:
        json.dump(values | more, file)
    install("--wait=legacy", "--wait-for-jobs", "--values=values.json")
    kubectl(f"rollout status --namespace={NAMESPACE} statefulset/nats")
    until("the old Pods are gone", lambda: not old & (uids("nats") | uids("server") | uids("sandbox-api")))
    assert uids("agent", WORKERS) == agents and before.items() <= secrets().items()
    assert_alive("lasting")


def check_agent_drains() -> None:
    (old,) = uids("agent", WORKERS)
    kubectl(f"delete pod --namespace={WORKERS} --selector=app.kubernetes.io/component=agent --wait=false")
    until("the agent drains", lambda: "sandfleet/draining" in sandfleet("worker list --json"))
    assert_alive("lasting")
    sandfleet("sandbox release lasting")
    until("the agent is replaced", lambda: old not in uids("agent", WORKERS))
    assert sandfleet("run -- echo back") == "back\n"


def check_machines() -> None:
    """At an eviction, a sandbox that can be saved moves to the successor, and another is waited for."""
    size = "--pool ci --cpu-millis 200 --memory-mib 256"
    start_sandbox("on-a-pod", size)
    start_sandbox("movable", f"{size} --template busybox --cpu-max-millis 800")
    (pod,) = pods_of("machine", WORKERS)
    name = pod["metadata"]["name"]
    assert (
        show("sandbox get on-a-pod")["status"]["worker"] == name and pod["status"]["qosClass"] == "Guaranteed"
    )
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": name, "namespace": WORKERS},
    }
    kubectl(
        f"create --raw=/api/v1/namespaces/{WORKERS}/pods/{name}/eviction --filename=-",
        input=json.dumps(eviction),
    )
    until("its worker drains", lambda: "sandfleet/draining" in sandfleet(f"worker get {name} --json"))
    assert_alive("on-a-pod")
    until("the other has moved", lambda: show("sandbox get movable")["status"]["moves"] == 1)
    assert_alive("movable")
    assert_alive("on-a-pod")
    sandfleet("sandbox release on-a-pod movable")
    until("the pool has no Pod", lambda: not pods_of("machine", WORKERS))


def check_reinstall() -> None:
    """The log and the secrets outlast the release."""
    before = secrets()
    run(HELM, "uninstall", "sandfleet", f"--namespace={NAMESPACE}", "--wait")
    until("its Pods are gone", lambda: not get("pods --all-namespaces")["items"])
    install("--wait", "--wait-for-jobs")
    url_of_api()
    assert secrets() == before and show("template get busybox")
    assert sandfleet("run --template busybox -- echo again") == "again\n"


def check(lab: Lab) -> None:
    with cluster(lab, build_images(lab)):
        for step in (
            check_install,
            check_sandbox_api,
            check_upgrade,
            check_agent_drains,
            check_machines,
            check_reinstall,
        ):
            step()
            print(f"helm: {step.__name__} has passed", flush=True)
