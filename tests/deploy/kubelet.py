"""As much of a kubelet as deploy/kubernetes needs. It refuses a pod that asks for more."""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

from container import Container
from lab import Lab, run, succeeds

Object = dict[str, Any]


def get(*words: str) -> Any:
    return json.loads(run("kubectl", "get", *words, "--output=json"))


def read_files(kind: str, namespace: str, name: str) -> dict[str, str]:
    data = get(kind, name, f"--namespace={namespace}")["data"]
    return {key: base64.b64decode(text).decode() if kind == "secret" else text for key, text in data.items()}


def dns_names(pod: Object, services: list[Object]) -> list[str]:
    names = []
    for service in services:
        selector, about = service["spec"].get("selector"), service["metadata"]
        if selector and selector.items() <= pod["metadata"]["labels"].items():
            name = f"{about['name']}.{about['namespace']}.svc"
            is_member = pod["spec"].get("subdomain") == about["name"]
            names.append(f"{pod['spec']['hostname']}.{name}" if is_member else name)
    return names


class Pod:
    def __init__(self, lab: Lab, pod: Object, address: str) -> None:
        self.pod, self.address, self.namespace = pod, address, pod["metadata"]["namespace"]
        (self.spec,) = pod["spec"]["containers"]
        self.security = pod["spec"]["securityContext"] | self.spec["securityContext"]
        user = f"{self.security['runAsUser']}:{self.security['runAsGroup']}"
        self.container = Container(lab, pod["metadata"]["name"], lab.add_host(address), user)

    def start(self) -> None:
        variables = {each["name"]: self.value_of(each) for each in self.spec["env"]}
        words = self.spec["command"] + self.spec.get("args", [])
        volumes = {each["name"]: self.fill(each) for each in self.pod["spec"]["volumes"]}
        self.container.environment = variables
        self.container.command = [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], w) for w in words]
        self.container.mounts = [
            (volumes[each["name"]], each["mountPath"], "readOnly" in each)
            for each in self.spec["volumeMounts"]
        ]
        self.container.start()

    def value_of(self, variable: Object) -> str:
        match variable:
            case {"value": str(value)}:
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                part, name = path.split(".")
                return str(self.pod[part][name])
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return read_files("secret", self.namespace, name)[key]
        raise NotImplementedError(variable)

    def fill(self, volume: Object) -> Path:
        folder = self.container.lab.folder / self.container.name / str(volume["name"])
        folder.mkdir(parents=True)
        match volume:
            case {"secret": {"secretName": name, "defaultMode": mode}}:
                files = read_files("secret", self.namespace, name)
            case {"configMap": {"name": name, "defaultMode": mode}}:
                files = read_files("configmap", self.namespace, name)
            case {"persistentVolumeClaim": _} | {"hostPath": _}:
                files, mode = {}, 0
            case _:
                raise NotImplementedError(volume)
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(mode)
        folder.chmod(0o775)
        for path in [folder, *folder.iterdir()]:
            os.chown(path, 0, self.security.get("fsGroup", 0))
        return folder

    def passes_probes(self) -> bool:
        assert self.container.process.poll() is None, f"{self.container.name} has exited"
        ports = {port["name"]: port["containerPort"] for port in self.spec["ports"]}
        asks = [probe["httpGet"] for name, probe in self.spec.items() if name.endswith("Probe")]
        urls = [f"{ask['scheme']}://{self.address}:{ports[ask['port']]}{ask['path']}" for ask in asks]
        # A kubelet checks no certificate either.
        return bool(urls) and all(succeeds("curl", "--fail", "--insecure", url) for url in urls)
