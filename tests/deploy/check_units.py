"""systemd finds no fault in the units, and rates them no worse than these."""

from lab import DEPLOY, Lab, run

# From 0 to 100. Sandboxes inherit the agent's restrictions, so it can have fewer.
MOST_EXPOSURE = {"agent": 45, "executor@": 20, "nats": 20, "sandboxes": 35, "server": 20}


def check(_: Lab) -> None:
    for unit in sorted(DEPLOY.glob("systemd/*.service")):
        # It exits with 0 after most complaints.
        complaints = run("sh", "-c", 'systemd-analyze verify --man=no "$0" 2>&1', unit)
        assert complaints == "", complaints
        threshold = MOST_EXPOSURE[unit.stem.removeprefix("sandfleet-")]
        run("systemd-analyze", "security", "--offline=yes", f"--threshold={threshold}", unit)
