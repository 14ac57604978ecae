"""The commands of docs/helm.md move a running fleet from the last release's manifests to the chart."""

import json
import os
import re
from pathlib import Path

from helm import HELM, NAMESPACE, WORKERS, kubectl, log_in, pods_of, sandfleet
from kubelet import NODE, build_images, cluster, url_of_api
from lab import REPOSITORY, TIMEOUT_SECONDS, TOOLS, Lab, once_healthy, run, until

OLD_IMAGE = "localhost/sandfleet:old"
RELEASE = "12dab12"


def install_manifests(lab: Lab) -> None:
    """As that release's docs say, but small enough for one node."""
    archive = f"git -c safe.directory='*' -C \"$0\" archive {RELEASE} deploy/kubernetes deploy/sandfleet.toml"
    run("sh", "-ec", f"mkdir old && {archive} | tar -x -C old", REPOSITORY)
    old_path = os.environ | {"PATH": f"{lab.previous.parent}:{os.environ['PATH']}"}
    run("old/deploy/kubernetes/create-secrets.sh", "cluster", env=old_path)
    small = {"op": "remove", "path": "/spec/template/spec/containers/0/resources"}
    together = {"op": "remove", "path": "/spec/template/spec/affinity"}
    patches = {"StatefulSet": [small, together], "Deployment": [small], "DaemonSet": [small]}
    name, tag = OLD_IMAGE.split(":")
    overlay = {
        "resources": ["deploy/kubernetes"],
        "images": [{"name": "sandfleet", "newName": name, "newTag": tag}],
        "patches": [
            {"target": {"kind": kind}, "patch": json.dumps(patch)} for kind, patch in patches.items()
        ],
    }
    Path("old/kustomization.yaml").write_text(json.dumps(overlay))
    kubectl("apply --kustomize=old")
    kubectl(f"rollout status --namespace={NAMESPACE} deployment/server")
    token = json.loads(Path("cluster/authority.json").read_text())["admin_token"]
    os.environ.update(SANDFLEET_URL=url_of_api(), SANDFLEET_CA_FILE="cluster/ca.pem", SANDFLEET_TOKEN=token)
    once_healthy(lambda *words: [lab.previous, *words])
    join = run(lab.previous, "token", "create", "--role=join", "--ttl=30d")
    kubectl(f"create secret generic join --namespace={WORKERS} --from-file=token=/dev/stdin", input=join)
    kubectl(f"label node {NODE} sandfleet/worker=true")
    kubectl(f"rollout status --namespace={WORKERS} daemonset/agent")


def revision() -> int:
    login = f"Authorization: Bearer {os.environ['SANDFLEET_TOKEN']}"
    status = run("curl", "--cacert", "ca.pem", "--header", login, f"{os.environ['SANDFLEET_URL']}/v1/status")
    return int(json.loads(status)["revision"])


def check(lab: Lab) -> None:
    images = build_images(lab)
    images.add(OLD_IMAGE, {"sandfleet": lab.previous, "nats-server": TOOLS / "nats-server-2.10"})
    with cluster(lab, images):
        install_manifests(lab)
        run(lab.previous, "sandbox", "create", "--id=lasting", "--ttl=1h")
        run(lab.previous, "sandbox", "exec", "lasting", "--", "sh", "-c", "echo kept >/tmp/note")
        agents = pods_of("agent", WORKERS)

        section = (REPOSITORY / "docs/helm.md").read_text().split("## Move from the manifests")[1]
        (commands,) = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
        Path("deploy").symlink_to(REPOSITORY / "deploy")
        Path("values.yaml").write_text("{}")
        variables = os.environ | {"PATH": f"{HELM.parent}:{os.environ['PATH']}", "old_image": OLD_IMAGE}
        run("bash", "-ec", commands, env=variables, timeout=TIMEOUT_SECONDS * 5)

        log_in(url_of_api())
        health = once_healthy(lambda *words: ["sandfleet", *words])
        assert health["failure_tolerance"] == 1, health
        for pod in pods_of("nats"):
            assert pod["spec"]["containers"][0]["image"] != OLD_IMAGE, pod
        until("the log has the new revision", lambda: revision() > 1)
        assert sandfleet("sandbox exec lasting -- cat /tmp/note") == "kept\n"
        assert [pod["metadata"]["uid"] for pod in pods_of("agent", WORKERS)] == [agents[0]["metadata"]["uid"]]
        kubectl("get sandboxes")

        sandfleet("sandbox release lasting")
        kubectl(f"delete pod --namespace={WORKERS} --selector=app.kubernetes.io/component=agent")
        assert sandfleet("run -- echo from the new agent") == "from the new agent\n"
