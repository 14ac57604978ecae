"""A real API server admits deploy/kubernetes, and the pods that real controllers make of it run a sandbox."""

import json
import os
import secrets
from pathlib import Path

from container import assert_drains
from kubelet import Object, Pod, dns_names, get
from lab import DEPLOY, OWN_ADDRESS, Lab, once_healthy, run, succeeds, until

NODE = "node-1.example"
PODS = ["agent", "nats", "nats", "nats", "server", "server"]


def start_control_plane(lab: Lab) -> None:
    token = secrets.token_hex()
    Path("tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", "accounts.key", "2048")
    lab.start("etcd", ["etcd", "--unsafe-no-fsync"])
    options = f"""--etcd-servers=http://127.0.0.1:2379 --cert-dir=. --advertise-address={OWN_ADDRESS}
        --token-auth-file=tokens.csv --authorization-mode=RBAC --allow-privileged
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://kubernetes.default.svc
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"""
    lab.start("kube-apiserver", ["kube-apiserver", *options.split()])
    os.environ["KUBECONFIG"] = str(lab.folder / "kubeconfig")
    for words in (
        f"set-cluster lab --server=https://{OWN_ADDRESS}:6443 --certificate-authority=apiserver.crt",
        f"set-credentials admin --token={token}",
        "set-context lab --cluster=lab --user=admin",
        "use-context lab",
    ):
        run("kubectl", "config", *words.split())
    until("the API server is ready", lambda: succeeds("kubectl", "get", "--raw=/readyz"))
    options = """--kubeconfig=kubeconfig --leader-elect=false --secure-port=0
        --controllers=daemonset,deployment,replicaset,serviceaccount,statefulset"""
    lab.start("kube-controller-manager", ["kube-controller-manager", *options.split()])


def add_worker_node() -> None:
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE}}
    run("kubectl", "create", "--filename=-", input=json.dumps(node))
    run("kubectl", "taint", "node", NODE, "node.kubernetes.io/not-ready-", "sandfleet/worker=true:NoSchedule")
    run("kubectl", "label", "node", NODE, "sandfleet/worker=true")


def component(pod: Object) -> str:
    return str(pod["metadata"]["labels"]["app.kubernetes.io/component"])


def all_pods() -> list[Object] | None:
    pods = sorted(get("pods", "--all-namespaces")["items"], key=component)
    return pods if [component(pod) for pod in pods] == PODS else None


def check(lab: Lab) -> None:
    start_control_plane(lab)
    add_worker_node()
    for _ in ("first", "again, as for a renewal"):
        run(DEPLOY / "kubernetes/create-secrets.sh", "cluster")
    run("kubectl", "apply", "--kustomize", DEPLOY / "kubernetes", "--validate=strict", "--warnings-as-errors")

    made = until("the controllers have made every pod", all_pods)
    agent, *others = pods = [Pod(lab, pod, f"10.0.0.{number}") for number, pod in enumerate(made, 1)]
    agent.pod["spec"]["nodeName"] = NODE
    services = get("services", "--all-namespaces")["items"]
    names = [f"{pod.address} {name}\n" for pod in pods for name in dns_names(pod.pod, services)]
    Path("hosts").write_text("".join(names))
    run("mount", "--bind", "hosts", "/etc/hosts")
    for pod in others:
        pod.start()
    for pod in others:
        until(f"{pod.container.name} passes its probes", pod.passes_probes)

    def sandfleet(*words: str) -> list[str]:
        return ["sh", "-c", '. cluster/admin.env && exec sandfleet "$@"', "sh", *words]

    health = once_healthy(sandfleet)
    assert (health["failure_tolerance"], len({each["name"] for each in health["servers"]})) == (1, 5), health
    token = run(*sandfleet("token", "create", "--role=join"))
    create = "kubectl create secret generic join --namespace=sandfleet-workers --from-file=token=/dev/stdin"
    run(*create.split(), input=token)
    agent.start()
    assert run(*sandfleet("run", "--", "echo", "hello")) == "hello\n"
    until("the agent passes its probes", agent.passes_probes)
    run(*sandfleet("worker", "get", NODE.replace(".", "-")))
    assert_drains(agent.container, sandfleet)
