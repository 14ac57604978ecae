"""Installed in each of the three ways, `sandfleet dev` and `sandfleet run` work, for root and for a user."""

import shutil
import subprocess
from pathlib import Path

from guide import commands
from host import USER, Host
from lab import NATS_SERVER, TIMEOUT_SECONDS, Lab, succeeds, until


def try_out(host: Host, user: str) -> None:
    script = "echo $$ >dev.pid; exec sandfleet dev"
    dev = host.lab.start(f"{host.name}-{user}", host.words(script, user))
    until("dev is up", lambda: succeeds(*host.words("sandfleet worker list", user)))
    assert host.run("sandfleet run -- id --user --name", user) == "user\n"
    host.run('kill "$(cat dev.pid)"', user)
    assert dev.wait(TIMEOUT_SECONDS) == 0


def install(lab: Lab, name: str, address: str, file: Path, script: str) -> Host:
    host = Host(lab, name, address)
    host.give(file)
    host.boot()
    host.run(script)
    return host


def check(lab: Lab) -> None:
    deb = install(lab, "deb", "10.0.0.1", lab.package("*.deb"), commands("From the .deb"))
    tarball = install(lab, "tarball", "10.0.0.2", lab.package("*.tar.gz"), commands("From the tarball"))
    for host in (deb, tarball):
        assert "--drain-on-stop" in host.run("MANWIDTH=200 LC_ALL=C man sandfleet-agent")
        host.run("systemd-analyze verify sandfleet-{agent,executor@ci,nats,server}.service")
        host.run("id sandfleet-server")

    # `make check-dist` has run `cargo install`, which needs the registry.
    script = "sudo install sandfleet /usr/local/bin"
    cargo = install(lab, "cargo", "10.0.0.3", lab.package("cargo/bin/sandfleet"), script)
    refusal = subprocess.run(cargo.words("sandfleet dev"), capture_output=True, timeout=TIMEOUT_SECONDS)
    assert b"nats-server was not found: put version" in refusal.stderr, refusal
    shutil.copy(NATS_SERVER, cargo.path("/usr/sbin/nats-server"))

    for host in (deb, tarball, cargo):
        for user in (USER, "root"):
            try_out(host, user)
