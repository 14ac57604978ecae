"""kubectl and Helm, for the checks of deploy/helm."""

import base64
import json
import os
from pathlib import Path
from typing import Any

from lab import DEPLOY, TIMEOUT_SECONDS, TOOLS, run

CHART = DEPLOY / "helm"
HELM = TOOLS / "helm/bin/helm"
NAMESPACE = "sandfleet"
WORKERS = "sandfleet-workers"

Object = dict[str, Any]


def kubectl(words: str, *more: str | Path, **options: Any) -> str:
    return run("kubectl", *words.split(), *more, **options)


def get(words: str) -> Any:
    return json.loads(kubectl(f"get {words} --output=json"))


def pods_of(component: str, namespace: str = NAMESPACE) -> list[Object]:
    return list(
        get(f"pods --namespace={namespace} --selector=app.kubernetes.io/component={component}")["items"]
    )


def files_of(kind: str, name: str, namespace: str = NAMESPACE) -> dict[str, str]:
    data = get(f"{kind} {name} --namespace={namespace}")["data"]
    return {key: base64.b64decode(text).decode() if kind == "secret" else text for key, text in data.items()}


def secrets() -> dict[str, Object]:
    """The contents of all but Helm's own, by name."""
    found = get("secrets --all-namespaces --field-selector=type=Opaque")["items"]
    return {secret["metadata"]["name"]: secret["data"] for secret in found}


def helm_words(*options: str, namespace: str = NAMESPACE) -> list[str | Path]:
    install: list[str | Path] = [HELM, "upgrade", "--install", "sandfleet", CHART, "--create-namespace"]
    return [*install, f"--namespace={namespace}", f"--timeout={TIMEOUT_SECONDS * 2}s", *options]


def install(*options: str, namespace: str = NAMESPACE) -> str:
    """Or upgrades. Gives the notes."""
    return run(*helm_words(*options, namespace=namespace), timeout=TIMEOUT_SECONDS * 3)


def log_in(url: str) -> None:
    """Points `sandfleet` at the release, as its admin."""
    Path("ca.pem").write_text(files_of("configmap", "sandfleet-fleet")["ca.pem"])
    token = files_of("secret", "sandfleet-admin")["token"]
    os.environ.update(
        SANDFLEET_URL=url, SANDFLEET_CA_FILE=str(Path("ca.pem").resolve()), SANDFLEET_TOKEN=token
    )


def sandfleet(words: str, *more: str) -> str:
    return run("sandfleet", *words.split(), *more)


def show(words: str) -> Any:
    return json.loads(sandfleet(f"{words} --json"))
