"""What an instance of moto's would do if it were real: run its user data, and then the agent's unit."""

import contextlib
import email
import gzip
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

from cloud import Handler, serving

ROOT = Path(__file__).resolve().parents[2]
# In the executor's config. Each machine puts its own metadata service in its place.
METADATA_URL = "http://127.0.0.1:1"
# The service's clock is this far from the agent's, which must not matter.
SKEW_S = -3600
BY_CLOUD_INIT = """
import json, sys
from cloudinit import helpers, user_data, util
message = user_data.UserDataProcessor(helpers.Paths({})).process(sys.stdin.buffer.read())
parts = [part for part in message.walk() if not part.is_multipart()]
print(json.dumps([[part.get_content_type(), util.fully_decoded_payload(part)] for part in parts]))
"""


def parts_of(user_data: bytes) -> list[str]:
    message = email.message_from_bytes(gzip.decompress(user_data) if user_data[0] == 0x1F else user_data)
    contents = [part.get_payload(decode=True) for part in message.walk()]
    return [content.decode() for content in contents if isinstance(content, bytes)]


def parts_by_cloud_init(user_data: bytes) -> list[list[str]]:
    """The type and the content of each."""
    env = {"PYTHONPATH": str(ROOT / ".tools/debian/usr/lib/python3/dist-packages")}
    command = ["/usr/bin/python3", "-B", "-c", BY_CLOUD_INIT]
    parts: list[list[str]] = json.loads(subprocess.check_output(command, input=user_data, env=env))
    return parts


def unit_script() -> str:
    unit = (ROOT / "deploy/systemd/sandfleet-agent.service").read_text().replace("\\\n", " ")
    return shlex.split(re.findall(r"^ExecStart=(.*)", unit, re.MULTILINE)[0])[2].replace("$$", "$")


class Machine:
    """Its processes have a namespace of their own, so they all end with it."""

    def __init__(self, sandfleet: Path, folder: Path, user_data: bytes) -> None:
        self.folder, self.log = folder, folder / "agent.log"
        self.etc = folder / "etc"
        self.notice: float | None = None
        self.tokens: set[str] = set()
        self.polls = 0
        self.stack = contextlib.ExitStack()
        folder.mkdir()
        for script in parts_of(user_data):
            subprocess.run(["sh", "-c", self.here(script)], check=True)
        identity = self.etc / "machine.sh"
        assert identity.stat().st_mode & 0o777 == 0o600
        identity.write_bytes(
            identity.read_bytes().replace(METADATA_URL.encode(), self.serve_metadata().encode())
        )
        options = [*shlex.split((self.etc / "options").read_text()), "--data", str(folder / "data")]
        namespace = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # The first process stays a shell, which reaps orphans.
        agent = ["sh", "-c", '"$@" & wait', "init", "sh", "-c", self.here(unit_script()), "sh", *options]
        env = {"PATH": f"{sandfleet.parent}:{ROOT / '.tools'}:{os.environ['PATH']}", "HOME": str(folder)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                namespace + agent, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
            )

    def here(self, script: str) -> str:
        return script.replace("/etc/sandfleet", str(self.etc))

    def serve_metadata(self) -> str:
        machine = self

        class Metadata(Handler):
            def date_time_string(self, _: float | None = None) -> str:
                return super().date_time_string(time.time() + SKEW_S)

            def do_PUT(self) -> None:
                if (
                    self.path != "/latest/api/token"
                    or not self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
                ):
                    return self.answer(400, b"")
                machine.tokens.add(token := secrets.token_urlsafe())
                self.answer(200, token.encode())

            def do_GET(self) -> None:
                machine.polls += 1
                if self.headers["X-aws-ec2-metadata-token"] not in machine.tokens:
                    return self.answer(401, b"")
                if self.path != "/latest/meta-data/spot/instance-action" or machine.notice is None:
                    return self.answer(404, b"<html>404 - Not Found</html>")
                at = datetime.fromtimestamp(machine.notice + SKEW_S, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
                self.answer(200, json.dumps({"action": "terminate", "time": at}).encode())

        return self.stack.enter_context(serving(Metadata))

    def give_notice(self, seconds: float) -> None:
        """The agent's token expires at the same moment."""
        self.tokens.clear()
        self.notice = time.time() + seconds

    def cut_power(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.stack.close()
