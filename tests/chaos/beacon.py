"""A session's command. Its secret and its count are only in its memory, and it keeps sending both."""

import contextlib
import itertools
import os
import socket
import sys
import time

INTERVAL = 0.1

if __name__ == "__main__":
    sandbox, address, port = sys.argv[1:]
    secret = os.urandom(8).hex()
    channel = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    for tick in itertools.count():
        # Two copies of one state would send the same tick, each with a nonce of its own.
        beat = f"{sandbox} {secret} {tick} {os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            channel.sendto(beat.encode(), (address, int(port)))
        time.sleep(INTERVAL)
