"""Claim sandboxes with the unmodified k8s-agent-sandbox client, and use every call of its router.

    KUBECONFIG=... python_client.py ROUTER_URL TOKEN NAMESPACE IMAGE [CA_FILE]

The image needs a shell and `python3`, as `base` has on the tests' machine.
"""

import io
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from k8s_agent_sandbox.exceptions import (
    SandboxClaimFailedError,
    SandboxRequestError,
    SandboxWarmPoolNotFoundError,
)
from k8s_agent_sandbox.models import SandboxDirectConnectionConfig
from k8s_agent_sandbox.sandbox import Sandbox
from k8s_agent_sandbox.sandbox_client import SandboxClient

GROUP, VERSION = "extensions.agents.x-k8s.io", "v1beta1"
NAME = "python-client"
TIMEOUT_SECONDS = 30
SERVER = """\
import http.server
class Echo(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.send_response(418)
        self.end_headers()
        self.wfile.write(f"{self.path} {self.headers['authorization']} ".encode() + body)
http.server.HTTPServer(("127.0.0.1", 8000), Echo).serve_forever()
"""

router, token, namespace, image, *ca_file = sys.argv[1:]


def connect(credential: str, port: int = 8888) -> SandboxClient[Sandbox]:
    config = SandboxDirectConnectionConfig(
        api_url=router,
        server_port=port,
        extra_headers={"Authorization": f"Bearer {credential}"} if credential else {},
        ca_cert=ca_file[0] if ca_file else None,
    )
    return SandboxClient(connection_config=config)


def until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not holds():
        assert time.monotonic() < deadline, f"timed out until {what}"
        time.sleep(0.05)


def failure(kind: type[Exception], call: Callable[[], object]) -> Any:
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


client = connect(token)
objects = client.k8s_helper.custom_objects_api


def create(kind: str, spec: dict[str, Any]) -> None:
    metadata = {"name": NAME, "annotations": {"sandfleet/network": "none"}}
    body = {"apiVersion": f"{GROUP}/{VERSION}", "kind": kind, "metadata": metadata, "spec": spec}
    objects.create_namespaced_custom_object(GROUP, VERSION, namespace, f"{kind.lower()}s", body)


def claim(pool: str, **options: Any) -> Sandbox:
    return client.create_sandbox(pool, namespace, sandbox_ready_timeout=TIMEOUT_SECONDS, **options)


def ready_replicas() -> Any:
    pool: Any = objects.get_namespaced_custom_object(GROUP, VERSION, namespace, "sandboxwarmpools", NAME)
    return pool["status"]["readyReplicas"]


container = {
    "name": "main",
    "image": image,
    "workingDir": "/tmp/work",
    "env": [{"name": "FROM_TEMPLATE", "value": "one"}],
    "resources": {"requests": {"cpu": "250m", "memory": "128Mi"}},
}
pod = {"spec": {"containers": [container]}}
create("SandboxTemplate", {"podTemplate": pod, "envVarsInjectionPolicy": "Allowed"})
create("SandboxWarmPool", {"replicas": 1, "sandboxTemplateRef": {"name": NAME}})
until("the pool is ready", lambda: ready_replicas() == 1)

failure(SandboxWarmPoolNotFoundError, lambda: claim("missing"))
refusal = failure(SandboxClaimFailedError, lambda: claim(NAME, env={"FROM_TEMPLATE": "other"}))
assert "EnvVarsInjectionRejected" in str(refusal), refusal

sandbox = claim(NAME, env={"FROM_CLAIM": "two"}, shutdown_after_seconds=120, pod_labels={"user": "ann"})
assert sandbox.commands and sandbox.files and sandbox.claim_name
commands, files = sandbox.commands, sandbox.files
assert sandbox.status()[0] == "SandboxReady"
result = commands.run("""sh -c 'echo "$FROM_TEMPLATE $FROM_CLAIM $PWD"; echo oops >&2; exit 3'""")
assert (result.stdout, result.stderr, result.exit_code) == ("one two /tmp/work\n", "oops\n", 3), result
assert commands.run("echo $HOME 'a  b';").stdout == "$HOME a  b;\n"
assert commands.run("no-such-program").exit_code == 127
assert commands.run("sleep 30", command_timeout=0.5).timed_out

large = os.urandom(12 << 20)
files.write("data/ü 100%.bin", io.BytesIO(large))
files.write("/note.txt", "hello")
assert files.read("data/ü 100%.bin") == large
assert commands.run("cat note.txt").stdout == "hello"
assert [files.exists(path) for path in ("note.txt", "data", "nothing", "note.txt/x")] == [True] * 2 + [
    False
] * 2
listed = {entry.name: entry for entry in files.list(".")}
assert {name: entry.type for name, entry in listed.items()} == {"data": "directory", "note.txt": "file"}
assert listed["note.txt"].size == 5 and abs(listed["note.txt"].modified.timestamp() - time.time()) < 600
assert failure(SandboxRequestError, lambda: files.read("nothing")).status_code == 404
assert failure(SandboxRequestError, lambda: files.list("nothing")).status_code == 404
assert failure(SandboxRequestError, lambda: files.read("../x", allow_unsafe_paths=True)).status_code == 403

files.write("server.py", SERVER)
commands.run("sh -c 'python3 server.py >/dev/null 2>&1 &'")
probe = """python3 -c 'import socket; socket.create_connection(("127.0.0.1", 8000))'"""
until("the server listens", lambda: commands.run(probe).exit_code == 0)
port = connect(token, 8000).get_sandbox(sandbox.claim_name, namespace).connector
answer = port.send_request("POST", "links?tenant=x", data="body", allowed_statuses={418})
assert (answer.status_code, answer.text) == (418, "/links?tenant=x None body"), answer.text

for credential in ("", "wrong"):
    stranger: Any = connect(credential).get_sandbox(sandbox.claim_name, namespace).commands
    assert failure(SandboxRequestError, lambda: stranger.run("true")).status_code == 401  # noqa: B023

name = sandbox.claim_name
assert name in client.list_all_sandboxes(namespace)
sandbox.terminate()
assert name not in client.list_all_sandboxes(namespace)
assert client.k8s_helper.get_sandbox(name, namespace) is None
for plural in ("sandboxwarmpools", "sandboxtemplates"):
    objects.delete_namespaced_custom_object(GROUP, VERSION, namespace, plural, NAME)
print("the Python client works")
