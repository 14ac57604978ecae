"""A real etcd and kube-apiserver in a lab, with RBAC, and a fleet behind its aggregation layer."""

import contextlib
import json
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lab import NATS_SERVER, OUTER_ENVIRONMENT, OWN_ADDRESS, REPOSITORY, Lab, run, succeeds, until

sys.path.append(str(REPOSITORY / "tests/bench"))
from fleet import Fleet as Fleet  # noqa: E402
from fleet import fleet, three_nodes  # noqa: E402

URL = f"https://{OWN_ADDRESS}:6443"
SERVICE_ADDRESSES = "10.96.0.0/24"
FRONT_PROXY = "front-proxy-client"
GROUPS = ("agents.x-k8s.io", "extensions.agents.x-k8s.io")
NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()


def authority(name: str) -> None:
    """Writes NAME.crt and NAME.key."""
    run("openssl", "req", "-x509", *NEW_KEY, "-subj", f"/CN={name}", *files_of(name))


def certify(name: str, issuer: str, subject: str, *hosts: str) -> None:
    """Writes NAME.crt and NAME.key, for a client, or for a server with hosts such as `IP:10.0.0.1`."""
    usage = "serverAuth" if hosts else "clientAuth"
    extensions = ["basicConstraints=critical,CA:FALSE", f"extendedKeyUsage={usage}"]
    extensions += [f"subjectAltName={','.join(hosts)}"] if hosts else []
    signing = ["-CA", f"{issuer}.crt", "-CAkey", f"{issuer}.key", "-subj", subject]
    added = [word for extension in extensions for word in ("-addext", extension)]
    run("openssl", "req", "-x509", *NEW_KEY, *signing, *added, *files_of(name))


def files_of(name: str) -> list[str]:
    return ["-out", f"{name}.crt", "-keyout", f"{name}.key"]


def write_kubeconfig(name: str, token: str) -> Path:
    path = Path(f"{name}.kubeconfig").resolve()
    cluster = {"server": URL, "certificate-authority": str(Path("cluster-ca.crt").resolve())}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
        "current-context": "lab",
    }
    path.write_text(json.dumps(config))
    return path


def start_control_plane(lab: Lab, *options: str, fsync: bool = False) -> str:
    """Points KUBECONFIG at it, as an admin, whose token it gives. `options` go to kube-apiserver."""
    token = secrets.token_hex()
    Path("tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", "accounts.key", "2048")
    authority("cluster-ca")
    authority("front-proxy-ca")
    hosts = [f"IP:{OWN_ADDRESS}", "IP:10.96.0.1", "IP:127.0.0.1", "DNS:kubernetes.default.svc"]
    certify("apiserver", "cluster-ca", "/CN=kube-apiserver", *hosts)
    certify("front-proxy", "front-proxy-ca", f"/CN={FRONT_PROXY}")
    lab.start("etcd", ["etcd", *([] if fsync else ["--unsafe-no-fsync"])])
    usual = f"""--etcd-servers=http://127.0.0.1:2379 --advertise-address={OWN_ADDRESS}
        --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key --client-ca-file=cluster-ca.crt
        --token-auth-file=tokens.csv --authorization-mode=Node,RBAC --allow-privileged
        --service-cluster-ip-range={SERVICE_ADDRESSES} --service-account-issuer=https://kubernetes.default.svc
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key
        --proxy-client-cert-file=front-proxy.crt --proxy-client-key-file=front-proxy.key
        --requestheader-client-ca-file=front-proxy-ca.crt --requestheader-allowed-names={FRONT_PROXY}
        --requestheader-username-headers=X-Remote-User --requestheader-group-headers=X-Remote-Group
        --requestheader-extra-headers-prefix=X-Remote-Extra- --enable-aggregator-routing"""
    lab.start("kube-apiserver", ["kube-apiserver", *usual.split(), *options])
    os.environ["KUBECONFIG"] = str(write_kubeconfig("admin", token))
    until("the API server is ready", lambda: succeeds("kubectl", "get", "--raw=/readyz"))
    return token


def start_controllers(lab: Lab, *names: str) -> None:
    """Those of kube-controller-manager, such as `namespace`."""
    options = f"""--kubeconfig={os.environ["KUBECONFIG"]} --leader-elect=false --secure-port=0
        --root-ca-file=cluster-ca.crt --service-account-private-key-file=accounts.key"""
    controllers = f"--controllers={','.join(names)}"
    lab.start("kube-controller-manager", ["kube-controller-manager", *options.split(), controllers])


def create(*objects: Any) -> None:
    everything = {"apiVersion": "v1", "kind": "List", "items": objects}
    run("kubectl", "create", "--filename=-", input=json.dumps(everything))


def service_account(name: str, namespace: str = "default") -> tuple[str, Path]:
    """The token and a kubeconfig of a new one, which has no role."""
    run("kubectl", "create", "serviceaccount", name, f"--namespace={namespace}")
    token = run("kubectl", "create", "token", name, f"--namespace={namespace}").strip()
    return token, write_kubeconfig(name, token)


def start_adapter(lab: Lab, fleet_url: str, fleet_token: str, port: int = 7443) -> None:
    """Runs `sandfleet kubernetes` with only the roles that the docs name, and registers it."""
    _, kubeconfig = service_account("sandfleet")
    account = "--serviceaccount=default:sandfleet"
    run(*"kubectl create clusterrolebinding sandfleet --clusterrole=system:auth-delegator".split(), account)
    run(*"kubectl create clusterrole namespace-reader --verb=get --resource=namespaces".split())
    run(*"kubectl create clusterrolebinding namespace-reader --clusterrole=namespace-reader".split(), account)
    reader = "--role=extension-apiserver-authentication-reader"
    run(*"kubectl create rolebinding sandfleet --namespace=kube-system".split(), reader, account)
    certify("adapter", "cluster-ca", "/CN=sandfleet", "DNS:sandfleet.default.svc", "IP:127.0.0.1")
    options = (
        f"--listen=0.0.0.0:{port} --tls-cert=adapter.crt --tls-key=adapter.key --kubeconfig={kubeconfig}"
    )
    environment = os.environ | {"SANDFLEET_URL": fleet_url, "SANDFLEET_TOKEN": fleet_token}
    lab.start("adapter", [lab.sandfleet, "kubernetes", *options.split()], env=environment)
    ready = ["curl", "--fail", "--cacert", "cluster-ca.crt", f"https://127.0.0.1:{port}/readyz"]
    until("the adapter is ready", lambda: succeeds(*ready))

    metadata = {"name": "sandfleet", "labels": {"kubernetes.io/service-name": "sandfleet"}}
    ports = [{"name": "https", "port": port}]
    endpoints = {"addressType": "IPv4", "ports": ports, "endpoints": [{"addresses": [OWN_ADDRESS]}]}
    create(
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": ports}},
        {"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, **endpoints},
    )
    spec = {
        "version": "v1beta1",
        "groupPriorityMinimum": 1000,
        "versionPriority": 15,
        "service": {"namespace": "default", "name": "sandfleet", "port": port},
        "caBundle": run("base64", "--wrap=0", "cluster-ca.crt"),
    }
    head = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService"}
    create(*(head | {"metadata": {"name": f"v1beta1.{of}"}, "spec": spec | {"group": of}} for of in GROUPS))
    run("kubectl", "wait", "--for=condition=Available", *(f"apiservice/v1beta1.{of}" for of in GROUPS))
    until("kubectl finds the kinds", lambda: succeeds("kubectl", "get", "sandboxes,sandboxclaims"))


@contextlib.contextmanager
def fleet_in(lab: Lab, driver: str, workers: int) -> Iterator[Fleet]:
    """On three NATS nodes if THREE_NODES is set. Only simulated workers may then be several."""
    os.environ["SANDFLEET_NATS_SERVER"] = str(NATS_SERVER)
    data = lab.folder / "fleet"
    with contextlib.ExitStack() as stack:
        if not OUTER_ENVIRONMENT.get("THREE_NODES"):
            yield stack.enter_context(fleet(lab.sandfleet, data, driver, workers))
            return
        ours = stack.enter_context(three_nodes(lab.sandfleet, data, driver))
        if workers > 1:
            more = ["--id", "more", "--driver", driver, "--count", workers - 1, "--data", data / "more"]
            stack.enter_context(ours.daemon("agent", *more))
        until("the workers have joined", lambda: len(ours.held()) == workers)
        yield ours


def sandbox(name: str, annotations: dict[str, str] | None = None, **spec: str) -> Any:
    """With no network, since a lab has no way out, and small, so that many fit on two cores."""
    container = {"name": "main", "image": "base", "resources": {"requests": {"cpu": "100m"}}}
    return {
        "apiVersion": f"{GROUPS[0]}/v1beta1",
        "kind": "Sandbox",
        "metadata": {"name": name, "annotations": {"sandfleet/network": "none"} | (annotations or {})},
        "spec": {"podTemplate": {"spec": {"containers": [container]}}, **spec},
    }
