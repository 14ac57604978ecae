"""A Pod's command as a plain process on the lab's own address, with its variables, files and service account.

It is for the quick checks. kubelet.py has the real thing.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from helm import Object, files_of, kubectl
from lab import NATS_SERVER, OWN_ADDRESS, Lab


def value_of(variable: Object, pod: Object) -> str:
    match variable:
        case {"value": str(value)}:
            return value.replace("$$", "$")
        case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
            part, name = path.split(".")
            return str(pod[part].get(name, "node-1.example"))
        case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
            return files_of("secret", name, pod["metadata"]["namespace"])[key]
    raise NotImplementedError(variable)


def files_in(volume: Object, pod: Object) -> dict[str, str]:
    namespace = pod["metadata"]["namespace"]
    match volume:
        case {"secret": {"secretName": name}}:
            return files_of("secret", name, namespace)
        case {"configMap": {"name": name}}:
            return files_of("configmap", name, namespace)
        case {"projected": _}:
            token = kubectl(f"create token {pod['spec']['serviceAccountName']} --namespace={namespace}")
            return {
                "token": token.strip(),
                "namespace": namespace,
                "ca.crt": Path("cluster-ca.crt").read_text(),
            }
    return {}


def start(lab: Lab, pod: Object, *more: str) -> subprocess.Popen[bytes]:
    """The process is the parent of the command's. `more` are further arguments."""
    (container,) = pod["spec"]["containers"]
    own = Path(tempfile.mkdtemp(dir=lab.folder))
    words = "bwrap --dev-bind / / --tmpfs /etc --tmpfs /var/lib --tmpfs /run".split()
    words += ["--ro-bind", str(lab.folder / "hosts"), "/etc/hosts"]
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    for mount in container["volumeMounts"]:
        (folder := own / mount["name"]).mkdir()
        for name, text in files_in(volumes[mount["name"]], pod).items():
            (folder / name).write_text(text)
        target = mount["mountPath"].replace("/var/run/", "/run/")
        if target != "/tmp":
            words += ["--ro-bind" if mount.get("readOnly") else "--bind", str(folder), target]
    variables = {variable["name"]: value_of(variable, pod) for variable in container["env"]}
    variables |= {
        "PATH": f"{lab.folder}/bin:/usr/bin:/bin",
        "TMPDIR": str(lab.folder),
        "SANDFLEET_NATS_SERVER": str(NATS_SERVER),
        "SANDFLEET_METRICS_LISTEN": "127.0.0.1:0",
        "KUBERNETES_SERVICE_HOST": OWN_ADDRESS,
        "KUBERNETES_SERVICE_PORT": "6443",
    }
    command = [*container.get("command", ["sandfleet"]), *container.get("args", [])]
    expanded = [
        re.sub(r"\$\$|\$\((\w+)\)", lambda name: variables[name[1]] if name[1] else "$", word)
        for word in command
    ]
    return lab.start(pod["metadata"]["name"], [*words, *expanded, *more], env=variables)
