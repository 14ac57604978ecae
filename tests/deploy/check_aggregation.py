"""Behind a real kube-apiserver, kubectl and the Python client work, by the cluster's RBAC, and leases hold.

LEASE_SECONDS says how far ahead the `shutdownTime` is, and THREE_NODES=1 puts the fleet on a NATS cluster.
"""

import json
import os
import subprocess
import time
from datetime import UTC, datetime
from typing import Any

from control_plane import (
    FRONT_PROXY,
    GROUPS,
    Fleet,
    certify,
    create,
    fleet_in,
    sandbox,
    service_account,
    start_adapter,
    start_control_plane,
    start_controllers,
)
from lab import OUTER_ENVIRONMENT, REPOSITORY, TOOLS, Lab, run, succeeds, until

LEASE_SECONDS = int(OUTER_ENVIRONMENT.get("LEASE_SECONDS") or 5)
TTL, DEADLINE = "sandbox.cocoonstack.io/ttl-seconds", "sandbox.cocoonstack.io/deadline"
ADAPTER = "https://127.0.0.1:7443"


def kubectl(words: str, given: Any = None) -> str:
    """What it prints, with single spaces."""
    return " ".join(run("kubectl", *words.split(), input=json.dumps(given)).split())


def refusal(words: str, given: Any = None) -> str:
    done = subprocess.run(
        ["kubectl", *words.split()], input=json.dumps(given), capture_output=True, text=True
    )
    assert done.returncode != 0, f"kubectl {words} succeeded: {done.stdout}"
    return done.stderr


def assert_says(text: str, words: str) -> None:
    assert words in text, f"expected {words!r} in {text!r}"


def seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


def ahead(length: int) -> str:
    return datetime.fromtimestamp(int(time.time()) + length, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def live(fleet: Fleet, tenant: str) -> list[str]:
    return [each["id"] for each in fleet.call("GET", f"sandboxes?tenant={tenant}")["items"]]


def check_kubectl(lab: Lab, fleet: Fleet) -> None:
    assert_says(kubectl("create -f -", sandbox("a")), "sandbox.agents.x-k8s.io/a created")
    watch = lab.start("watch", "kubectl get sandboxes --watch --output-watch-events".split())
    watched = lab.folder / "watch.log"
    until("the watch has begun", lambda: "ADDED" in watched.read_text())
    assert_says(kubectl("apply -f -", sandbox("b")), "created")
    assert_says(kubectl("apply -f -", sandbox("b")), "unchanged")
    assert_says(kubectl("apply --server-side -f -", sandbox("c")), "serverside-applied")
    kubectl("wait --for=condition=Ready sandboxes --all")
    assert_says(kubectl("get sandboxes"), "NAME READY REASON AGE a True")
    assert_says(kubectl("describe sandbox a"), f"{DEADLINE}:")
    until("the cluster has the schemas", lambda: succeeds("kubectl", "explain", "sandbox"))
    assert_says(kubectl("explain sandbox.spec.podTemplate.spec.containers"), "image <string>")
    assert_says(refusal("create -f -", sandbox("d", shutdownTyme="x")), 'unknown field "spec.shutdownTyme"')

    later = ahead(1000)
    kubectl(f'patch sandbox a --type=merge -p {{"spec":{{"shutdownTime":"{later}"}}}}')
    assert abs(seconds(fleet.call("GET", "sandboxes/a")["status"]["deadline"]) - seconds(later)) <= 1
    kubectl('patch sandbox b --type=merge -p {"spec":{"operatingMode":"Suspended"}}')
    kubectl("wait --for=condition=Suspended sandbox/b")
    assert fleet.call("GET", "sandboxes/b")["status"]["state"] == "paused"
    kubectl("delete sandboxes a b c")
    until("the watch has seen it all", lambda: watched.read_text().count("DELETED") == 3)
    watch.terminate()
    assert live(fleet, "default") == []
    stored = run("etcdctl", "get", "/", "--prefix", "--keys-only", env=os.environ | {"ETCDCTL_API": "3"})
    assert "/registry/namespaces/default" in stored and "sandboxes" not in stored


def check_ttl(fleet: Fleet) -> None:
    kubectl("create -f -", sandbox("ttl", {TTL: "600"}))
    kubectl("wait --for=condition=Ready sandbox/ttl")
    shown = json.loads(kubectl("get sandbox ttl -o json"))
    assert shown["spec"] == sandbox("ttl")["spec"], shown
    metadata = shown["metadata"]
    assert seconds(metadata["annotations"][DEADLINE]) - seconds(metadata["creationTimestamp"]) == 600, shown
    kubectl("delete sandbox ttl")
    before = fleet.index()
    for unusable in sandbox("bad", {TTL: "banana"}), sandbox("bad", shutdownTime=ahead(-5)):
        assert_says(refusal("create -f -", unusable), "(BadRequest)")
    assert fleet.events(before, "SandboxClaimed", "ManifestSaved") == []


def check_rbac(fleet: Fleet) -> None:
    token, kubeconfig = service_account("ann", "team")
    ann = f"--kubeconfig={kubeconfig} --namespace=team"
    assert_says(refusal(f"create -f - {ann}", sandbox("a")), "(Forbidden)")
    router = ["--header", f"Authorization: Bearer {token}", "--header", "X-Sandbox-ID: a"]
    assert status_of("/exists/x", *router, "--header", "X-Sandbox-Namespace: team") == 403

    def grant(name: str, *verbs: str) -> None:
        rules = [{"apiGroups": GROUPS, "resources": ["*"], "verbs": verbs}]
        metadata = {"name": name, "namespace": "team"}
        create(
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "Role",
                "metadata": metadata,
                "rules": rules,
            }
        )
        kubectl(f"create rolebinding {name} --role={name} --serviceaccount=team:ann --namespace=team")
        until("the role holds", lambda: succeeds(*f"kubectl auth can-i {verbs[0]} sandboxes {ann}".split()))

    grant("patcher", "patch", "get")
    assert_says(refusal(f"apply --server-side -f - {ann}", sandbox("a")), "cannot create resource")
    grant("user", "create", "list", "watch", "delete")
    assert_says(refusal(f"get sandboxes {ann} --all-namespaces"), "(Forbidden)")
    client = [TOOLS / "agent-sandbox/bin/python", REPOSITORY / "tests/kubernetes/python_client.py"]
    run(
        *client, ADAPTER, token, "team", "base", "cluster-ca.crt", env=os.environ | {"KUBECONFIG": kubeconfig}
    )
    assert fleet.call("GET", "tenants/team")["max_waiting"] == 1000


def status_of(path: str, *options: str) -> int:
    curl = "curl --silent --output /dev/null --write-out %{http_code} --cacert cluster-ca.crt"
    return int(run(*curl.split(), *options, ADAPTER + path))


def check_front_proxy() -> None:
    def status(certificate: str | None, group: str = "system:masters") -> int:
        login = ["--cert", f"{certificate}.crt", "--key", f"{certificate}.key"] if certificate else []
        headers = ["--header", "X-Remote-User: bob", "--header", f"X-Remote-Group: {group}"]
        return status_of(f"/apis/{GROUPS[0]}/v1beta1/namespaces/default/sandboxes", *login, *headers)

    certify("other-issuer", "cluster-ca", f"/CN={FRONT_PROXY}")
    certify("other-name", "front-proxy-ca", "/CN=other")
    certify("for-servers", "front-proxy-ca", f"/CN={FRONT_PROXY}", "DNS:localhost")
    for name, issuer in ("plain", "front-proxy-ca"), ("plain-other-issuer", "cluster-ca"):
        run("cp", "front-proxy.key", f"{name}.key")
        request = run("openssl", "req", "-new", "-key", f"{name}.key", "-subj", f"/CN={FRONT_PROXY}")
        run(*f"openssl x509 -req -CA {issuer}.crt -CAkey {issuer}.key -out {name}.crt".split(), input=request)
    assert [status("front-proxy"), status("plain"), status("front-proxy", "nobody")] == [200, 200, 403]
    for certificate in None, "other-issuer", "other-name", "for-servers", "plain-other-issuer":
        assert status(certificate) == 401, certificate
    patch = {"data": {"requestheader-allowed-names": json.dumps([FRONT_PROXY, "other"])}}
    run(
        *"kubectl patch configmap extension-apiserver-authentication -n kube-system -p".split(),
        json.dumps(patch),
    )
    until("the new name is allowed", lambda: status("other-name") == 200)


def begin_clean_up(fleet: Fleet) -> None:
    """Gives the cluster's controllers work, which takes them some seconds."""
    assert_says(refusal("create -n nowhere -f -", sandbox("a")), 'namespaces "nowhere" not found')
    assert_says(refusal("create -n sandfleet-builds -f -", sandbox("a")), "(Forbidden)")
    kubectl("create -n doomed -f -", sandbox("a"))
    fleet.call("POST", "sandboxes?tenant=doomed", {"id": "native", "cpu_millis": 100, "ttl_seconds": 3600})
    owner = json.loads(kubectl("create configmap owner -n owned -o json"))["metadata"]
    owned = sandbox("a")
    owned["metadata"]["ownerReferences"] = [
        {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["uid"]}
    ]
    kubectl("create -n owned -f -", owned)
    kubectl("delete configmap owner -n owned")
    kubectl("delete namespaces doomed sandfleet-builds --wait=false")


def check(lab: Lab) -> None:
    with fleet_in(lab, "bubblewrap", 1) as fleet:
        start_control_plane(lab)
        start_adapter(lab, fleet.url, fleet.dev["token"])
        namespaces = "team", "leases", "doomed", "owned", "sandfleet-builds"
        create(
            *({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}} for name in namespaces)
        )
        start_controllers(lab, "namespace", "garbagecollector")
        begin_clean_up(fleet)
        shutdown_time = ahead(LEASE_SECONDS)
        kubectl(
            "create -n leases -f -", sandbox("short", shutdownTime=shutdown_time, shutdownPolicy="Delete")
        )

        check_kubectl(lab, fleet)
        check_ttl(fleet)
        check_rbac(fleet)
        check_front_proxy()

        until(
            "the namespaces are gone",
            lambda: not kubectl("get ns doomed sandfleet-builds --ignore-not-found"),
        )
        until("the orphan is collected", lambda: not live(fleet, "owned"))
        assert live(fleet, "doomed") == ["native"]
        kubectl(f"wait -n leases --for=delete sandbox/short --timeout={LEASE_SECONDS + 30}s")
        ended = fleet.call("GET", "sandboxes/short?tenant=leases")["status"]
        late = seconds(ended["ended_at"]) - seconds(shutdown_time)
        assert ended["reason"] == "expired" and 0 <= late <= 2, ended
        print(f"a shutdownTime {LEASE_SECONDS} s ahead was reaped {late:.2f} s after it")
