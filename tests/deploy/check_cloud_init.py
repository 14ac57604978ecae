"""deploy/cloud-init.yaml fits cloud-init's schema. `guide` boots a worker from it."""

from lab import DEPLOY, TOOLS, Lab, run


def check(_: Lab) -> None:
    usr = TOOLS / "debian/usr"
    words = ["/usr/bin/python3", f"{usr}/bin/cloud-init", "schema", f"--config-file={DEPLOY}/cloud-init.yaml"]
    said = run("env", f"PYTHONPATH={usr}/lib/python3/dist-packages", *words)
    assert said.startswith("Valid"), said
