"""The server's command line."""

import argparse
from pathlib import Path

from aiohttp import web

from .contexts import Contexts
from .routes import application

parser = argparse.ArgumentParser(prog="sandfleet_interpreter")
parser.add_argument("--port", type=int, default=49999)
parser.add_argument("--env-file", type=Path, default=Path("/dev/shm/sandfleet-env.json"))
arguments = parser.parse_args()
# It listens only on loopback, and only once the kernels are up. A client that hangs up cancels its handler.
web.run_app(
    application(Contexts(Path.home(), arguments.env_file)),
    host="127.0.0.1",
    port=arguments.port,
    handler_cancellation=True,
    access_log=None,
    shutdown_timeout=1,
)
