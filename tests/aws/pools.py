"""Run pools on moto with `sandfleet executor --provider aws`, and real agents for its instances.

Needs root, runc, a CRIU that works, and the Python of .tools/moto. It reaches nothing but loopback.
"""

import argparse
import base64
import contextlib
import gzip
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
# Otherwise moto spends seconds on a thousand images.
os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"

from cloud import KEY, REGION, SECRET, SESSION, Cloud, Launch, cloud
from fleet import Fleet, fleet, three_nodes
from harness import program, run, say
from instances import METADATA_URL, Machine, parts_by_cloud_init, parts_of

WAIT_TIMEOUT_S = 120
FLEET = "ours"
SOLD_OUT = "InsufficientInstanceCapacity"
LABEL = 'it\'s $(touch hacked) "é"\r\n`x` \\'
# It draws a secret, which it writes nowhere until a signal asks for it, and counts those signals.
KEEPER = """
secret=$(head -c 16 /dev/urandom | od -An -tx1 | tr -d ' \\n'); asked=0
trap 'asked=$((asked + 1)); echo $secret $asked > told' USR1
head -c 100000 /dev/urandom > file; sleep 1000000 & echo $$ > pid
while :; do wait; done"""
ASK = """until [ -s pid ]; do sleep 0.02; done; kill -USR1 $(cat pid)
until [ -s told ]; do sleep 0.02; done; echo $(cksum < file) $(cat told); rm told"""


class Lab:
    def __init__(self, ours: Fleet, aws: Cloud, scratch: Path) -> None:
        self.fleet, self.aws, self.scratch = ours, aws, scratch
        self.machines: dict[str, Machine] = {}
        self.keepers: dict[str, tuple[str, int]] = {}
        self.executor: subprocess.Popen[bytes] | None = None
        self.nats = re.sub(r"//[^@/]*@", "//", ours.dev["nats_url"])
        self.subnets = [subnet["SubnetId"] for subnet in aws.ec2.describe_subnets()["Subnets"]][:2]
        self.image = aws.ec2.register_image(Name="worker")["ImageId"]
        aws.on_terminate = self.cut_power

    def until(self, what: str, holds: Callable[[], object], timeout: float = WAIT_TIMEOUT_S) -> None:
        deadline = time.monotonic() + timeout
        while not holds():
            assert not self.aws.faults, self.aws.faults
            assert not self.executor or self.executor.poll() in (None, -signal.SIGKILL), "the executor exited"
            assert time.monotonic() < deadline, f"gave up waiting until {what}"
            time.sleep(0.1)
        say(what)

    def add_template(self, name: str, user_data: bytes, **more: object) -> str:
        data = {"ImageId": self.image, **more}
        if user_data:
            data["UserData"] = base64.b64encode(user_data).decode()
        made = self.aws.ec2.create_launch_template(LaunchTemplateName=name, LaunchTemplateData=data)
        return str(made["LaunchTemplate"]["LaunchTemplateId"])

    def user_data(self, instance: str) -> bytes:
        answer = self.aws.ec2.describe_instance_attribute(InstanceId=instance, Attribute="userData")
        return base64.b64decode(answer["UserData"]["Value"])

    def boot(self, instance: str) -> None:
        folder = self.scratch / instance
        self.machines[instance] = Machine(self.fleet.sandfleet, folder, self.user_data(instance))

    def cut_power(self, instance: str) -> None:
        if machine := self.machines.get(instance):
            machine.cut_power()

    def renew_join_token(self, pool: str) -> None:
        token = self.fleet.call("POST", "tokens", {"role": "join", "pool": pool})["token"]
        (self.scratch / "join-token").write_text(token)

    def start_executor(self, pool: str, *options: str) -> None:
        token = self.fleet.call("POST", "tokens", {"role": "executor", "pool": pool})["token"]
        env = {name: value for name, value in os.environ.items() if name in ("PATH", "SANDFLEET_CA_FILE")}
        env |= {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": SESSION}
        env |= {"AWS_DEFAULT_REGION": REGION, "AWS_ENDPOINT_URL_EC2": self.aws.url, "HOME": str(self.scratch)}
        env |= {"SANDFLEET_URL": self.fleet.url, "SANDFLEET_TOKEN": token}
        if "--http" not in options:
            env["SANDFLEET_NATS"] = self.nats
        words = f"executor --provider aws --pool {pool} --config aws.toml --join-token-file join-token"
        with (self.scratch / "executor.log").open("a") as log:
            command = [str(self.fleet.sandfleet), *words.split(), "--interval", "2s", *options]
            self.executor = subprocess.Popen(command, cwd=self.scratch, env=env, stdout=log, stderr=log)

    def kill_executor(self) -> None:
        if self.executor:
            self.executor.kill()
            self.executor.wait()

    def configure(self, groups: str) -> None:
        top = f"fleet = '{FLEET}'\nlaunch_template = 'worker'\nsubnets = {self.subnets}\n"
        top += f"spot_notice_url = '{METADATA_URL}'\ntags = {{team = 'a & <b>'}}\n"
        (self.scratch / "aws.toml").write_text(top + groups)

    def plan(self, pool: str) -> Any:
        return self.fleet.call("GET", f"pools/{pool}/plan")

    def warns(self, pool: str, *phrases: str) -> bool:
        return any(all(phrase in line for phrase in phrases) for line in self.plan(pool)["warnings"])

    def launched(self, pool: str) -> list[Launch]:
        return [of for of in self.aws.launches if of.outcome.startswith("i-") and of.tag("pool") == pool]

    def living(self, pool: str) -> list[Launch]:
        running = self.aws.instances("running")
        return [launch for launch in self.launched(pool) if launch.outcome in running]

    def status(self, sandbox: str) -> Any:
        return self.fleet.call("GET", f"sandboxes/{sandbox}")["status"]

    def claim(self, *sandboxes: str) -> None:
        for sandbox in sandboxes:
            claim = {"id": sandbox, "pool": "ci", "ttl_seconds": 3600, "command": ["sh", "-c", KEEPER]}
            self.fleet.call("POST", "sandboxes?wait=none", claim | {"selector": {"note": LABEL}})

    def until_intact(self, *sandboxes: str, away_from: str = "") -> None:
        """Each runs, with the very memory and files that it had when it was last asked."""

        def runs(sandbox: str) -> bool:
            status = self.status(sandbox)
            assert status["state"] not in ("ended", "crashed"), status
            return status["state"] == "running" and status["worker"] not in (None, away_from)

        self.until(f"{' '.join(sandboxes)} run", lambda: all(map(runs, sandboxes)))
        for sandbox in sandboxes:
            result = self.fleet.call("POST", f"sandboxes/{sandbox}/exec", {"command": ["sh", "-c", ASK]})
            state, _, asked = result["stdout"].strip().rpartition(" ")
            before, asked_before = self.keepers.get(sandbox, (state, 0))
            assert re.fullmatch(r"\d+ 100000 [0-9a-f]{32}", state), result
            assert (state, int(asked)) == (before, asked_before + 1), sandbox
            self.keepers[sandbox] = state, int(asked)

    def give_notice(self, sandbox: str, seconds: float) -> Launch:
        worker = self.status(sandbox)["worker"]
        launch = next(launch for launch in self.launched("ci") if launch.tag("machine") == worker)
        self.machines[launch.outcome].give_notice(seconds)
        return launch

    def show_logs(self) -> None:
        logs = [self.scratch / "executor.log", *(machine.log for machine in self.machines.values())]
        for name, text in [("fleet", self.fleet.log()), *((log, log.read_text()) for log in logs)]:
            print(f"--- {name}", *text.splitlines()[-20:], sep="\n", file=sys.stderr)
        say(str([(launch.tag("machine"), launch.subnet, launch.outcome) for launch in self.aws.launches]))
        for pool in self.fleet.call("GET", "pools")["items"]:
            say(json.dumps(self.plan(pool["id"])))


def add_strangers(lab: Lab) -> set[str]:
    """Instances of another fleet, region and pool, whose other tags are ours."""
    strangers = set()
    for other in "fleet", "region", "pool":
        tags = {"fleet": FLEET, "region": "local", "pool": "ci", "group": "spot", "machine": other}
        tagged = [{"Key": f"sandfleet:{key}", "Value": value} for key, value in (tags | {other: "x"}).items()]
        specs = [{"ResourceType": "instance", "Tags": tagged}]
        made = lab.aws.ec2.run_instances(ImageId=lab.image, MinCount=1, MaxCount=1, TagSpecifications=specs)
        strangers.add(made["Instances"][0]["InstanceId"])
    return strangers


def set_up_pool(lab: Lab) -> None:
    """Each machine holds two sandboxes. No boot ever times out, so only the executor's word fails one."""
    worker_env = f"export SANDFLEET_NATS='{lab.nats}'"
    if ca_file := os.environ.get("SANDFLEET_CA_FILE"):
        worker_env += f" SANDFLEET_CA_FILE='{ca_file}'"
    script = f"""#!/bin/sh
echo "{worker_env}" >/etc/sandfleet/worker.env
echo --driver runc --no-outbound --cpu-millis 1000 --memory-mib 1024 >/etc/sandfleet/options"""
    lab.add_template("worker", script.encode())
    size = {"cpu_millis": 1000, "memory_mib": 1024, "labels": {"note": LABEL}}
    groups = {name: size | {"priority": rank} for rank, name in enumerate(["demand", "spot", "scarce"])}
    quick = {"plan_interval": "250ms", "empty_grace": "1s", "drain_grace": "500ms", "headroom_window": "0s"}
    pool = {"min_machines": 0, "boot_timeout": "1h", "expanders": ["priority"], "groups": groups}
    lab.fleet.call("PUT", "pools/ci", pool | quick)
    lab.configure("""[groups]
        scarce = {instance_type = 'c5.large'}
        spot = {instance_type = 'm5.large', spot = true, max_price = 0.25}
        demand = {instance_type = 'm5.large'}""")
    lab.renew_join_token("ci")


def grow(lab: Lab) -> None:
    """The first spot machine is made in its second zone. The executor dies before it hears so, and comes back
    with a new join token to a list that lacks the instance, and a first zone that has room again."""
    aws = lab.aws

    def refuses(launch: Launch) -> str | None:
        is_first = sum(earlier.tag("group") == "spot" for earlier in aws.launches) == 1
        return SOLD_OUT if launch.tag("group") == "scarce" or is_first else None

    def boot_unheard(instance: str) -> None:
        lab.kill_executor()
        lab.boot(instance)

    aws.refuses, aws.on_launch, aws.forgets_new_instances = refuses, boot_unheard, True
    lab.start_executor("ci")
    lab.claim("a", "b")
    lab.until("an instance is made", lambda: lab.machines)
    assert lab.warns("ci", "group scarce is not tried", f"sold out: {SOLD_OUT}: Try again & again.")
    assert sorted(of.subnet for of in aws.launches if of.tag("group") == "scarce") == sorted(lab.subnets)
    aws.on_launch = lab.boot
    lab.renew_join_token("ci")
    lab.start_executor("ci")
    lab.until("the launch is repeated", lambda: len(aws.launches) == 5 and aws.launches[4].outcome)
    assert aws.launches[4].outcome == "IdempotentParameterMismatch", "a second instance was made"
    lab.until_intact("a", "b")
    lab.claim("c", "d")
    lab.until_intact("c", "d")
    aws.forgets_new_instances = False
    aws.forgotten.clear()
    assert len(lab.launched("ci")) == 2
    for launch in lab.launched("ci"):
        instance = aws.instances()[launch.outcome]
        assert (instance["InstanceLifecycle"], instance["InstanceType"]) == ("spot", "m5.large")
        assert instance["MetadataOptions"]["HttpTokens"] == "required"
        assert {"Key": "team", "Value": "a & <b>"} in instance["Tags"]
        assert launch.parameters["InstanceMarketOptions.SpotOptions.MaxPrice"] == "0.25"


def save_once(lab: Lab) -> None:
    """A region's first save also stores the agent's program. A debug build's could outlast a notice."""
    lab.fleet.call("POST", "sandboxes/b/pause?timeout=60s", {})
    lab.until("b is saved", lambda: lab.status("b")["saved"] == "memory", 2 * WAIT_TIMEOUT_S)
    lab.fleet.call("POST", "sandboxes/b/resume?timeout=60s", {"ttl_seconds": 3600})


def take_notice_with_no_room_left(lab: Lab) -> None:
    """The pool is at its maximum, so the sandboxes must hibernate before EC2 takes the machine."""
    lab.fleet.call("PUT", "pools/ci", {"max_machines": 2})
    doomed = lab.give_notice("a", 120)
    worker = doomed.tag("machine")
    lab.until("a b have left", lambda: all(lab.status(sandbox)["worker"] != worker for sandbox in "ab"))
    lab.cut_power(doomed.outcome)
    lab.aws.ec2.terminate_instances(InstanceIds=[doomed.outcome])
    lab.until_intact("a", "b", "c", "d", away_from=worker)
    lab.fleet.call("PUT", "pools/ci", {"max_machines": 5})


def take_notice(lab: Lab) -> None:
    """The account may have no more spot instances, so the successor is on demand."""
    lab.aws.refuses = lambda launch: (
        None if launch.tag("group") == "demand" else "MaxSpotInstanceCountExceeded"
    )
    doomed = lab.give_notice("a", 120)
    lab.until_intact("a", "b", "c", "d", away_from=doomed.tag("machine"))
    assert re.search(r"drains within 11\ds", lab.machines[doomed.outcome].log.read_text())
    assert lab.warns("ci", "group spot is not tried", "sold out: MaxSpotInstanceCountExceeded")
    lab.until("the emptied machine is deleted", lambda: doomed not in lab.living("ci"))
    assert [launch.tag("group") for launch in lab.living("ci")] == ["spot", "demand"]
    assert lab.machines[lab.living("ci")[1].outcome].polls == 0, "an agent asked without being told where"


def shrink(lab: Lab) -> None:
    for sandbox in "b", "d":
        lab.fleet.call("DELETE", f"sandboxes/{sandbox}")
    lab.until("one machine is left", lambda: len(lab.living("ci")) == 1)
    lab.until_intact("a", "c")
    lab.fleet.call("DELETE", "sandboxes?pool=ci")
    lab.until("no instance is left", lambda: not lab.living("ci"))
    assert {lab.status(sandbox)["reason"] for sandbox in "abcd"} == {"released"}
    lab.kill_executor()


def user_data_forms() -> dict[str, tuple[bytes, list[list[str]]]]:
    """A launch template's user data, and the parts that cloud-init must find in it."""
    config, script = (
        ["text/cloud-config", "#cloud-config\nhostname: é\n"],
        ["text/x-shellscript", "#!/bin/sh\n"],
    )
    large = [script[0], script[1] + "".join(f"echo {random.random()}\n" for _ in range(1000))]
    mime = MIMEMultipart()
    for kind, content in config, script:
        mime.attach(MIMEText(content, kind.partition("/")[2], "utf-8"))
    return {
        "none": (b"", []),
        "config": (config[1].encode(), [config]),
        "mime": (mime.as_bytes().replace(b"\n", b"\r\n"), [config, script]),
        "packed": (gzip.compress(mime.as_bytes()), [config, script]),
        "large": (gzip.compress(large[1].encode()), [large]),
    }


def launch_from_other_templates(lab: Lab) -> None:
    """Over HTTP, with instances that never boot."""
    aws, forms = lab.aws, user_data_forms()
    firewall = aws.ec2.create_security_group(GroupName="workers", Description="workers")["GroupId"]
    interface = {"DeviceIndex": 0, "Groups": [firewall], "AssociatePublicIpAddress": False}
    templates = {name: lab.add_template(name, data) for name, (data, _) in forms.items()}
    templates["interface"] = lab.add_template("interface", b"", NetworkInterfaces=[interface]) + ":$Latest"
    templates["huge"] = lab.add_template("huge", gzip.compress(random.randbytes(16_000)))
    templates["missing"] = "missing"
    lines = [
        f"{name} = {{instance_type = 'm5.large', launch_template = '{of}'}}" for name, of in templates.items()
    ]
    lab.configure("\n".join(["[groups]", *lines]))
    names = [*templates, "unknown"]
    groups = {name: {"cpu_millis": 1000, "memory_mib": 1024, "labels": {"form": name}} for name in names}
    lab.fleet.call("PUT", "pools/forms", {"min_machines": 0, "boot_timeout": "1h", "groups": groups})
    aws.refuses, aws.on_launch, aws.forgets_new_instances = (lambda _: None), (lambda _: None), True
    lab.renew_join_token("forms")
    lab.start_executor("forms", "--http")
    for name in names:
        lab.fleet.call("POST", "sandboxes?wait=none", {"pool": "forms", "selector": {"form": name}})
    for group, cause in ("huge", "shorten the"), ("missing", "NotFound"), ("unknown", "no [groups.unknown]"):
        lab.until(f"the plan explains {group}", lambda: lab.warns("forms", f"group {group} is", cause))  # noqa: B023
    lab.until("the others are made", lambda: len(lab.launched("forms")) == len(forms) + 1)
    launches = {launch.tag("group"): launch for launch in lab.launched("forms")}
    for name, (_, expected) in forms.items():
        user_data = base64.b64decode(launches[name].parameters["UserData"])
        boothook, *others = parts_by_cloud_init(user_data)
        assert len(user_data) <= 16 << 10 and boothook == ["text/cloud-boothook", parts_of(user_data)[0]], (
            name
        )
        assert others == expected, (name, others)
    asked = launches["interface"].parameters
    assert asked["NetworkInterface.1.SecurityGroupId.1"] == firewall
    assert asked["NetworkInterface.1.AssociatePublicIpAddress"] == "false"

    # A new executor believes its own notes, while EC2 lists none of these.
    lab.kill_executor()
    listed_at, tries = lab.plan("forms")["inventory_at"], len(aws.launches)
    lab.start_executor("forms", "--http")
    lab.until("the new executor reports", lambda: lab.plan("forms")["inventory_at"] != listed_at)
    assert not lab.plan("forms")["create"]

    aws.cuts_later_pages = True
    log = lab.scratch / "executor.log"
    lab.until("a part of a list is refused", lambda: "cannot list the instances" in log.read_text())
    aws.cuts_later_pages = False

    aws.forgotten.intersection_update({launches["none"].outcome})
    aws.ec2.terminate_instances(InstanceIds=[launches["config"].outcome])
    lab.until("an instance that ends is told", lambda: lab.warns("forms", "group config is", "is terminated"))

    lab.fleet.call("DELETE", "sandboxes?pool=forms")
    lab.fleet.call("PUT", "pools/forms", {"boot_timeout": "5s"})
    lab.until("EC2 denies that one exists", lambda: aws.not_found > 0)
    aws.forgotten.clear()
    lab.until("all are deleted", lambda: not lab.living("forms") and not lab.plan("forms")["machines"])
    assert len(aws.launches) == tries


@contextlib.contextmanager
def lab_in(scratch: Path, sandfleet: Path, on_three_nodes: bool) -> Iterator[Lab]:
    data = scratch / "fleet"
    started = (
        three_nodes(sandfleet, data, "simulated")
        if on_three_nodes
        else fleet(sandfleet, data, "simulated", 1)
    )
    with started as ours, cloud() as aws:
        lab = Lab(ours, aws, scratch)
        try:
            yield lab
        except Exception:
            lab.show_logs()
            raise
        finally:
            lab.kill_executor()
            with aws.lock:
                for machine in lab.machines.values():
                    machine.cut_power()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sandfleet", type=program)
    parser.add_argument("--three-nodes", action="store_true", help="use a NATS cluster")
    parser.add_argument("--full", action="store_true", help="add the slow cases, which need cloud-init")
    options = parser.parse_args()

    def check(scratch: Path) -> bool:
        with lab_in(scratch, options.sandfleet, options.three_nodes) as lab:
            strangers = add_strangers(lab)
            set_up_pool(lab)
            grow(lab)
            save_once(lab)
            if options.full:
                take_notice_with_no_room_left(lab)
            take_notice(lab)
            shrink(lab)
            if options.full:
                launch_from_other_templates(lab)
            aws, machines = (
                lab.aws,
                [of.tag("machine") for pool in ("ci", "forms") for of in lab.launched(pool)],
            )
            assert len(machines) == len(set(machines)), machines
            assert set(aws.instances("running")) == strangers
            assert aws.throttled and aws.later_pages and not aws.faults, aws.faults
            assert not lab.fleet.events(0, "PoolMachineAdopted", "SandboxCrashed")
            lab.fleet.cli("audit", "verify")
            say(f"passed, with {aws.calls} calls of which {aws.throttled} were throttled")
        return True

    return run(options.sandfleet, check)


if __name__ == "__main__":
    sys.exit(main())
