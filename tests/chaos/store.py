"""Asks NATS which parts of checkpoints it has, since the servers list only those that the log names."""

import json
import socket
import time

from .cluster import NODES, Cluster
from .history import Inventory

NATS_PORT = 4222
STREAM = "SANDFLEET_local_BLOBS"
# A shard, a part and a chunk follow.
PARTS = "sandfleet.local.blobs.parts"


def take_inventory(cluster: Cluster) -> Inventory | None:
    """None if NATS does not answer."""
    login = json.dumps({"user": "sandfleet", "pass": cluster.secrets["nats_password"], "verbose": False})
    question, asked = json.dumps({"subjects_filter": f"{PARTS}.*.*.*"}), time.time()
    request = f"PUB $JS.API.STREAM.INFO.{STREAM} _INBOX.chaos {len(question)}\r\n{question}\r\n"
    try:
        with socket.create_connection((NODES[0], NATS_PORT), timeout=3) as plain:
            # NATS greets before it speaks TLS.
            plain.makefile("rb").readline()
            with cluster.tls.wrap_socket(plain, server_hostname=NODES[0]) as secure:
                secure.sendall(f"CONNECT {login}\r\nSUB _INBOX.chaos 1\r\n{request}".encode())
                lines = secure.makefile("rb")
                has_answer = any(line.startswith(b"MSG") for line in lines)
                answer = json.loads(lines.readline()) if has_answer else {}
    except OSError:
        return None
    if "state" not in answer:
        return None
    parts = {subject.split(".")[-2] for subject in answer["state"].get("subjects", {})}
    return Inventory(asked, time.time(), sorted(parts))
