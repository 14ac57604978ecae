"""A real API server takes the chart and an upgrade, its Pods' commands make a fleet, and pools scale."""

import json
import subprocess
import tomllib
from pathlib import Path

import pods
import stand_in
from control_plane import start_control_plane, start_controllers
from helm import (
    CHART,
    HELM,
    NAMESPACE,
    WORKERS,
    Object,
    files_of,
    get,
    helm_words,
    install,
    kubectl,
    log_in,
    pods_of,
    sandfleet,
    secrets,
    show,
)
from lab import OWN_ADDRESS, REPOSITORY, TIMEOUT_SECONDS, Lab, run, succeeds, until

CONTROLLERS = """clusterrole-aggregation daemonset deployment job replicaset resourcequota serviceaccount
    statefulset"""
NODE = "node-1.example"
OPTIONS = ["--set=nats.replicas=1", "--set=server.replicas=1", "--set=sandboxApi.replicas=1"]
POOL = {
    "min_machines": 1,
    "plan_interval": "200ms",
    "groups": {"small": {"cpu_millis": 1000, "memory_mib": 1024}},
}


def pod_of(component: str, namespace: str = NAMESPACE) -> Object:
    """The newest."""
    found = until(f"there is a Pod of {component}", lambda: pods_of(component, namespace))
    return max(found, key=lambda pod: pod["metadata"]["creationTimestamp"])


def assert_refused(words: str, *options: str) -> None:
    done = subprocess.run(helm_words(*options), capture_output=True, text=True)
    assert done.returncode != 0 and words in done.stderr, done


def restarted_at(workload: str) -> str | None:
    template = get(f"{workload} --namespace={NAMESPACE}")["spec"]["template"]
    return dict[str, str](template["metadata"].get("annotations", {})).get("sandfleet/changed-at")


def check_defaults() -> None:
    run(HELM, "lint", "--strict", CHART)
    version = tomllib.loads((REPOSITORY / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert f"appVersion: {version}\n" in run(HELM, "show", "chart", CHART)
    assert_refused("replica", "--set=server.replica=3")
    assert_refused("nats/replicas", "--set=nats.replicas=2")
    kubectl("create namespace other")
    kubectl("label namespace other pod-security.kubernetes.io/warn=restricted")
    kubectl("create namespace other-workers")
    manifests = run(
        HELM, "template", "other", CHART, "--namespace=other", "--set=workers.createNamespace=false"
    )
    kubectl("create --dry-run=server --validate=strict --warnings-as-errors --filename=-", input=manifests)


def start_fleet(lab: Lab) -> None:
    kubectl(f"create namespace {NAMESPACE}")
    kubectl(f"label namespace {NAMESPACE} pod-security.kubernetes.io/enforce=restricted")
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": NODE, "labels": {"sandfleet/worker": "true"}},
    }
    kubectl("create --filename=-", input=json.dumps(node))
    kubectl(f"taint node {NODE} node.kubernetes.io/not-ready- sandfleet/worker=true:NoSchedule")
    Path("hosts").write_text(
        f"{OWN_ADDRESS} api.sandfleet.svc nats-0.nats.sandfleet.svc sandbox-api.sandfleet.svc\n"
    )
    run("mount", "--bind", "hosts", "/etc/hosts")
    install(*OPTIONS)
    setup = stand_in.start(lab, pod_of("setup"))
    until("the Job has made the secrets", lambda: "sandfleet-admin" in secrets() or setup.poll() is not None)
    for component in ("nats", "server"):
        stand_in.start(lab, pod_of(component))
    assert setup.wait(TIMEOUT_SECONDS) == 0
    log_in("https://api.sandfleet.svc:7420")
    stand_in.start(lab, pod_of("agent", WORKERS), "--driver=simulated")
    stand_in.start(lab, pod_of("sandbox-api"))
    assert show("sandbox create")["status"]["worker"] == NODE.replace(".", "-")
    ready = ["curl", "--fail", "--cacert", "ca.pem", "https://sandbox-api.sandfleet.svc:7443/readyz"]
    until("the Sandbox API is ready", lambda: succeeds(*ready))


def check_rights() -> None:
    def may(user: str, words: str) -> bool:
        answer = subprocess.run(
            ["kubectl", "auth", "can-i", f"--as={user}", *words.split()], capture_output=True
        )
        return answer.stdout.startswith(b"yes")

    for role in ("view", "edit", "admin"):
        rules = get(f"clusterrole {role}")["rules"]
        verbs = {verb for rule in rules if "sandboxes" in rule["resources"] for verb in rule["verbs"]}
        assert "watch" in verbs and ("create" in verbs) == (role != "view"), (role, verbs)
    for account in ("setup", "sandbox-api", "server"):
        assert not may(
            f"system:serviceaccount:{NAMESPACE}:{account}", f"list secrets --namespace={NAMESPACE}"
        )
    assert may(f"system:serviceaccount:{NAMESPACE}:sandbox-api", "get namespaces --all-namespaces")
    assert "server.env" not in files_of("secret", "sandbox-api")


def check_upgrade(lab: Lab) -> None:
    before, first_job = secrets(), pod_of("setup")
    agent = pod_of("agent", WORKERS)["metadata"]["uid"]
    assert_refused("set nats.replicas=1", "--set=nats.replicas=3")
    assert_refused("set region=local", *OPTIONS, "--set=region=eu")
    install(*OPTIONS, "--set=image.tag=next", f"--set-json=executors.ci.settings={json.dumps(POOL)}")
    until("there is a new Job", lambda: pod_of("setup")["metadata"]["uid"] != first_job["metadata"]["uid"])
    assert stand_in.start(lab, pod_of("setup")).wait(TIMEOUT_SECONDS) == 0
    assert before.items() <= secrets().items() and pod_of("agent", WORKERS)["metadata"]["uid"] == agent
    assert not restarted_at("statefulset/nats") and not restarted_at("deployment/server")
    assert get("apiservice v1beta1.agents.x-k8s.io")["spec"]["caBundle"]


def check_renewal(lab: Lab) -> None:
    """Of an old certificate, a token that expires and one that was revoked. An operator's edit stays."""
    edited = files_of("secret", "server")["server.env"] + "export SANDFLEET_OLD_REGION_KEYS='mine'\n"
    old = {"annotations": {"sandfleet/issued-at": "2020-01-01T00:00:00+00:00"}}
    patch = json.dumps({"metadata": old, "stringData": {"server.env": edited}})
    kubectl(f"patch secret server --namespace={NAMESPACE} --patch", patch)
    patch = json.dumps({"stringData": {"token": sandfleet("token create --role=join --ttl=1d")}})
    kubectl(f"patch secret join --namespace={WORKERS} --patch", patch)
    sandfleet("token revoke", files_of("secret", "sandfleet-sandbox-api")["token"].split("_")[1])
    before = secrets()
    kubectl(f"create job today --namespace={NAMESPACE} --from=cronjob/renew")
    (pod,) = until(
        "it has a Pod", lambda: get(f"pods --namespace={NAMESPACE} --selector=job-name=today")["items"]
    )
    assert stand_in.start(lab, pod).wait(TIMEOUT_SECONDS) == 0
    changed = {
        (name, key) for name, data in secrets().items() for key in data if data[key] != before[name][key]
    }
    tokens = {("join", "token"), ("sandfleet-sandbox-api", "token")}
    assert changed == {("server", "cert.pem"), ("server", "key.pem")} | tokens, changed
    assert restarted_at("deployment/server") and restarted_at("deployment/sandbox-api")
    assert not restarted_at("statefulset/nats")

    before = secrets()
    kubectl(f"delete secret sandfleet-authority --namespace={NAMESPACE}")
    assert stand_in.start(lab, pod).wait(TIMEOUT_SECONDS) != 0 and secrets().items() < before.items()
    assert_refused("--from-file FOLDER/authority.json", *OPTIONS)


def check(lab: Lab) -> None:
    start_control_plane(lab)
    start_controllers(lab, *CONTROLLERS.split())
    check_defaults()
    start_fleet(lab)
    check_rights()
    check_upgrade(lab)
    pods.check_eviction(lab, pod_of("executor-ci"))
    pods.check_provider(lab)
    check_renewal(lab)
