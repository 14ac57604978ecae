"""Keeps a release's Secrets: what `sandfleet init` writes, and the tokens of its parts.

    setup.py install    after an install or upgrade. It also gives the executors' pools their settings
    setup.py renew      every day

It makes only what is missing or about to expire, so it can be cut short and run again. Helm does not own
these Secrets, and so neither replaces nor deletes them.
"""

import base64
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
FOLDER = Path(tempfile.gettempdir()) / "sandfleet-cluster"
ISSUED_AT = "sandfleet/issued-at"
CHANGED_AT = "sandfleet/changed-at"
CERTIFICATE_FILES = ("cert.pem", "key.pem")
# Both are renewed at half of their life.
CERTIFICATE_LIFE = timedelta(days=730)
JOIN_TOKEN_LIFE = timedelta(days=30)
REQUEST_TIMEOUT_SECONDS = 30
RETRY_DELAY_SECONDS = 2
# As long as the servers' own probe waits for NATS.
RETRY_SECONDS = 900

Files = dict[str, str]


@dataclass
class Release:
    namespace: str
    workers: str
    region: str
    nodes: int
    agent_pool: str
    pools: dict[str, Any]
    api_services: list[str]


class Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def now() -> datetime:
    return datetime.now(UTC)


class Api:
    """A client of Kubernetes or of the fleet. It waits for a server that is not there yet."""

    def __init__(self, url: str, authority: str, token: str) -> None:
        self.url, self.token = url, token
        context = ssl.create_default_context(cadata=authority)
        # Python 3.13 asks for extensions that the authorities of older clusters lack.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        no_proxy = urllib.request.ProxyHandler({})
        self.opener = urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=context))

    def call(self, method: str, path: str, body: Any = None) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        deadline, said = time.monotonic() + RETRY_SECONDS, ""
        while True:
            try:
                with self.opener.open(request, timeout=REQUEST_TIMEOUT_SECONDS) as answer:
                    return json.load(answer)
            except urllib.error.HTTPError as error:
                why = f"{method} {request.full_url} got {error.code}: {error.read().decode().strip()}"
                if error.code < 500 and error.code != 429:
                    raise Refused(error.code, why) from None
            except OSError as error:
                why = f"{self.url} does not answer: {error}"
            if time.monotonic() > deadline:
                sys.exit(why)
            if why != said:
                print(f"{why}. Still trying", flush=True)
                said = why
            time.sleep(RETRY_DELAY_SECONDS)

    def find(self, path: str) -> Any:
        try:
            return self.call("GET", path)
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None


class Stored:
    """A Secret or a ConfigMap, which need not exist."""

    def __init__(self, cluster: Api, namespace: str, name: str, kind: str = "secret") -> None:
        self.cluster, self.name, self.kind = cluster, name, kind
        self.collection = f"/api/v1/namespaces/{namespace}/{kind}s"
        self.take(cluster.find(f"{self.collection}/{name}") or {})

    def take(self, found: dict[str, Any]) -> None:
        self.version = found.get("metadata", {}).get("resourceVersion")
        self.annotations: dict[str, str] = found.get("metadata", {}).get("annotations", {})
        self.files: Files = found.get("data", {})
        if self.kind == "secret":
            self.files = {name: base64.b64decode(text).decode() for name, text in self.files.items()}

    def write(self, files: Files, annotations: dict[str, str] | None = None) -> None:
        """It fails if another run has written since this one read, so there are never two authorities."""
        if files.items() <= self.files.items():
            return
        metadata: dict[str, Any] = {"name": self.name, "annotations": annotations or {}}
        metadata["labels"] = {"app.kubernetes.io/name": "sandfleet", "app.kubernetes.io/component": "setup"}
        body = {"metadata": metadata, "stringData" if self.kind == "secret" else "data": files}
        print(f"{'updating' if self.version else 'creating'} {self.kind} {self.name}", flush=True)
        if self.version:
            metadata["resourceVersion"] = self.version
            metadata["annotations"][CHANGED_AT] = now().isoformat()
            self.take(self.cluster.call("PATCH", f"{self.collection}/{self.name}", body))
        else:
            self.take(self.cluster.call("POST", self.collection, body))


def restart_if_changed(cluster: Api, release: Release, workload: str, secrets: list[Stored]) -> None:
    """The same time again restarts nothing."""
    if changed_at := max(secret.annotations.get(CHANGED_AT, "") for secret in secrets):
        patch = {"spec": {"template": {"metadata": {"annotations": {CHANGED_AT: changed_at}}}}}
        cluster.call("PATCH", f"/apis/apps/v1/namespaces/{release.namespace}/{workload}", patch)


def write_files(folder: Path, files: Files) -> None:
    folder.mkdir(mode=0o700)
    for name, text in files.items():
        (folder / name).write_text(text)


def check_unchanged(authority: Stored, hosts: list[Stored], nodes: list[str]) -> None:
    """New keys, or other NATS nodes, would cut the fleet off from its log."""
    known = json.loads(authority.files.get("authority.json", "{}"))
    for host in hosts:
        if host.version and host.files.get("ca.pem", "").strip() != known.get("certificate", "-").strip():
            sys.exit(
                f"the Secret {host.name} was not made from authority.json in the Secret {authority.name}: "
                "put that file there, or choose another namespace"
            )
    if known and (before := [node["name"] for node in known["nodes"]]) != nodes:
        sys.exit(f"this fleet's NATS nodes are {', '.join(before)}: keep its namespace and nats.replicas")


def keep_hosts(cluster: Api, release: Release) -> dict[str, Any]:
    """Runs `init` on the files that the Secrets have, so that it keeps edits. Gives the authority."""
    domain = f"{release.namespace}.svc"
    nodes = {f"nats-{number}": f"nats-{number}.nats.{domain}" for number in range(release.nodes)}
    servers = {"server": f"api.{domain}", "sandbox-api": f"sandbox-api.{domain}"}
    folders = {name: FOLDER / f"nats-{host.replace('.', '-')}-4222" for name, host in nodes.items()}
    folders |= {name: FOLDER / f"server-{host.replace('.', '-')}-7420" for name, host in servers.items()}
    hosts = {name: Stored(cluster, release.namespace, name) for name in folders}
    authority = Stored(cluster, release.namespace, "sandfleet-authority")
    check_unchanged(authority, list(hosts.values()), list(nodes.values()))

    shutil.rmtree(FOLDER, ignore_errors=True)
    write_files(FOLDER, authority.files)
    for name in [*nodes, "server"] if authority.files else []:
        write_files(folders[name], hosts[name].files)
    options = [f"--node={host}" for host in nodes.values()] + [
        f"--server={host}" for host in servers.values()
    ]
    init = ["sandfleet", "init", str(FOLDER), f"--region={release.region}", *options]
    if subprocess.run(init, stdout=subprocess.DEVNULL).returncode != 0:
        sys.exit("`sandfleet init` has failed, for the reason above")
    made = {"authority.json": (FOLDER / "authority.json").read_text()}
    if not authority.version:
        # No Secret may hold a key that is kept nowhere else.
        authority.write(made)
    for name, host in hosts.items():
        files = {path.name: path.read_text() for path in folders[name].iterdir()}
        if name == "sandbox-api":
            # It gets none of a server's passwords.
            files = {file: files[file] for file in ("ca.pem", *CERTIFICATE_FILES)}
        issued_at = host.annotations.get(ISSUED_AT)
        if issued_at and now() < datetime.fromisoformat(issued_at) + CERTIFICATE_LIFE / 2:
            host.write(files | {file: host.files[file] for file in CERTIFICATE_FILES})
        else:
            host.write(files, {ISSUED_AT: now().isoformat()})
    # Last, so that a run which was cut short does not make the files that it did not reach look edited.
    authority.write(made)
    restart_if_changed(cluster, release, "statefulsets/nats", [hosts[name] for name in nodes])
    restart_if_changed(cluster, release, "deployments/server", [hosts["server"]])
    return dict(json.loads(made["authority.json"]))


def keep_token(fleet: Api, secret: Stored, wanted: dict[str, str]) -> None:
    """A token that was revoked, is lost with its log or will soon expire is replaced."""
    parts = secret.files.get("token", "").split("_")
    known = fleet.find(f"/v1/tokens/{parts[1]}") if len(parts) == 3 else None
    if known and not known.get("held") and wanted.items() <= known.items():
        expiry = known.get("expires_at")
        if not expiry or now() + JOIN_TOKEN_LIFE / 2 < datetime.fromisoformat(expiry):
            return
    life = {"ttl": f"{JOIN_TOKEN_LIFE.days}d"} if wanted["role"] == "join" else {}
    issued = fleet.call("POST", "/v1/tokens", wanted | life | {"name": f"helm: {secret.name}"})
    secret.write({"token": issued["token"]})


def keep_tokens(cluster: Api, fleet: Api, release: Release) -> None:
    joins = {f"join-{pool}": pool for pool in release.pools}
    if release.agent_pool:
        joins["join"] = release.agent_pool
    for name, pool in joins.items():
        keep_token(fleet, Stored(cluster, release.workers, name), {"role": "join", "pool": pool})
    deployments = {f"executor-{pool}": {"role": "executor", "pool": pool} for pool in release.pools}
    if release.api_services:
        deployments["sandbox-api"] = {"role": "admin"}
    for name, wanted in deployments.items():
        secret = Stored(cluster, release.namespace, f"sandfleet-{name}")
        keep_token(fleet, secret, wanted)
        restart_if_changed(cluster, release, f"deployments/{name}", [secret])


def main(purpose: str, release: Release) -> None:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
    url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = Api(url, (ACCOUNT / "ca.crt").read_text(), (ACCOUNT / "token").read_text().strip())
    authority = keep_hosts(cluster, release)
    certificate = authority["certificate"]
    about = {"ca.pem": certificate, "region": release.region, "nodes": str(release.nodes)}
    Stored(cluster, release.namespace, "sandfleet-fleet", "configmap").write(about)
    Stored(cluster, release.workers, "worker", "configmap").write({"ca.pem": certificate})
    for name in release.api_services:
        patch = {"spec": {"caBundle": base64.b64encode(certificate.encode()).decode()}}
        cluster.call("PATCH", f"/apis/apiregistration.k8s.io/v1/apiservices/{name}", patch)

    admin = Stored(cluster, release.namespace, "sandfleet-admin")
    admin.write({"token": admin.files.get("token", authority["admin_token"])})
    fleet = Api(f"https://api.{release.namespace}.svc:7420", certificate, admin.files["token"].strip())
    try:
        fleet.call("GET", "/v1/tokens?page_size=1")
    except Refused as refusal:
        sys.exit(f"{refusal}. Put an admin's token in the Secret {admin.name}, under the key `token`")
    keep_tokens(cluster, fleet, release)
    for pool, settings in release.pools.items() if purpose == "install" else []:
        fleet.call("PUT", f"/v1/pools/{pool}", settings)
    print("the secrets and tokens are in place")


if __name__ == "__main__":
    try:
        main(sys.argv[1], Release(**json.loads(os.environ["RELEASE"])))
    except Refused as refusal:
        sys.exit(str(refusal))
