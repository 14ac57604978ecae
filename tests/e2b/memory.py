"""Uses E2B's Python SDK on workers that save memory, and that hibernate a sandbox as soon as it is saved."""

import os
import time

import httpx
from e2b import Sandbox

# It draws a secret, which it writes nowhere until a signal asks for it.
KEEPER = """secret=$RANDOM$RANDOM$RANDOM; trap 'echo $secret > told' USR1
sleep 999 & echo $$ > pid; while :; do wait; done"""
ASK = """until [ -s pid ]; do sleep 0.02; done; kill -USR1 $(cat pid)
until [ -s told ]; do sleep 0.02; done; cat told; rm told"""
API = httpx.Client(base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]})


def secret_of(sandbox: Sandbox) -> str:
    return sandbox.commands.run(ASK).stdout


def until_hibernated(sandbox: Sandbox) -> None:
    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    while API.get(f"/v1/sandboxes/{sandbox.sandbox_id}", headers=headers).json()["status"]["worker"]:
        time.sleep(0.02)


def token_of(sandbox: Sandbox) -> str:
    return str(API.get(f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"])


def main() -> None:
    source = Sandbox.create(
        allow_internet_access=False, lifecycle={"on_timeout": "pause", "auto_resume": True}
    )
    source.commands.run(KEEPER, background=True, timeout=0).disconnect()
    secret = secret_of(source)

    assert source.pause()
    until_hibernated(source)
    assert not source.pause() and source.get_info().state == "paused"
    assert secret_of(Sandbox.connect(source.sandbox_id)) == secret
    source.pause()
    until_hibernated(source)
    assert secret_of(source) == secret

    snapshot = source.create_snapshot().snapshot_id
    for copy in [Sandbox.create(snapshot, allow_internet_access=False), *source.fork()]:
        assert isinstance(copy, Sandbox) and secret_of(copy) == secret, copy
        for token, status in [(token_of(copy), 200), (token_of(source), 401)]:
            headers = {"E2b-Sandbox-Id": copy.sandbox_id, "X-Access-Token": token}
            assert API.get("/files", params={"path": "pid"}, headers=headers).status_code == status
        copy.kill()
    source.kill()
    print("passed")


if __name__ == "__main__":
    main()
