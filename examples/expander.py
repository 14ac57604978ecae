#!/usr/bin/env python3
"""An expander for sandfleet: small sandboxes go on spot machines, and large ones on the others.

    pip install grpcio grpcio-tools
    examples/expander.py --listen 127.0.0.1:7000 --cert cert.pem --key key.pem

A group is spot if it has the label capacity=spot. Change `best` to make it your own.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

SMALL_CPU_MILLIS = 1000

# grpcio-tools compiles expander.proto at start. It is found beside this file, or in a checkout.
sys.path.append(str(Path(__file__).resolve().parent.parent / "services" / "expander"))
messages, services = grpc.protos_and_services("expander.proto")


def cpu_millis(pod: Any) -> int:
    return int(pod.spec.containers[0].resources.requests["cpu"].string.removesuffix("m"))


def best(request: Any) -> list[Any]:
    """The options to keep. The pool's next expander chooses among them."""
    pods = [messages.Pod.FromString(pod) for option in request.options for pod in option.podBytes]
    wants_spot = all(cpu_millis(pod) <= SMALL_CPU_MILLIS for pod in pods)

    def is_spot(option: Any) -> bool:
        node = messages.Node.FromString(request.nodeBytesMap[option.nodeGroupId])
        return bool(node.metadata.labels.get("capacity") == "spot")

    return [option for option in request.options if is_spot(option) == wants_spot] or list(request.options)


class Expander:
    def BestOptions(self, request: Any, _context: grpc.ServicerContext) -> Any:
        groups = [option.nodeGroupId for option in best(request)]
        print(f"of {[option.nodeGroupId for option in request.options]}, kept {groups}", flush=True)
        return messages.BestOptionsResponse(options=[messages.Option(nodeGroupId=group) for group in groups])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:7000", metavar="HOST:PORT")
    parser.add_argument("--cert", type=Path, required=True, help="the server's certificate, in PEM")
    parser.add_argument("--key", type=Path, required=True, help="its private key")
    parser.add_argument("--client-ca", type=Path, help="require a client certificate that this has signed")
    options = parser.parse_args()

    server = grpc.server(ThreadPoolExecutor(4), maximum_concurrent_rpcs=64)
    services.add_ExpanderServicer_to_server(Expander(), server)
    try:
        client_ca = options.client_ca.read_bytes() if options.client_ca else None
        identity = (options.key.read_bytes(), options.cert.read_bytes())
        credentials = grpc.ssl_server_credentials([identity], client_ca, require_client_auth=bool(client_ca))
        port = server.add_secure_port(options.listen, credentials)
    except (OSError, RuntimeError) as error:
        sys.exit(f"cannot start: {error}")
    server.start()
    print(f"listening on port {port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
