"""Stands in for a name server and for web sites: a git host, a package index and an API.

The arguments are a folder with `site.pem`, the address of most names, and then exceptions as
LABEL=ADDRESS, for the names with that first label. It writes a line of JSON to `seen` in the folder for each
query and request.
"""

import gzip
import io
import json
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

FOLDER = Path(sys.argv[1])
ADDRESS = sys.argv[2]
EXCEPTIONS = dict(argument.split("=") for argument in sys.argv[3:])
WHEEL = "greeting-1.0-py3-none-any.whl"
SEEN = (FOLDER / "seen").open("ab", buffering=0)
asked: set[str] = set()


def note(**fields: object) -> None:
    SEEN.write(json.dumps(fields).encode() + b"\n")


class Names(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        query, server = self.request
        labels, at = [], 12
        while query[at]:
            labels.append(query[at + 1 : at + 1 + query[at]].decode("latin-1"))
            at += 1 + query[at]
        name, kind = ".".join(labels), query[at + 2]
        note(query=name, kind=kind, more=len(query) - at - 5)
        # This one is rebound after its first answer.
        label = "private" if labels[0] == "rebound" and name in asked else labels[0]
        asked.add(name)
        record = b"\xc0\x0c\0\x01\0\x01\0\0\0\0\0\x04" + socket.inet_aton(EXCEPTIONS.get(label, ADDRESS))
        head = query[:2] + bytes([0x81, 0x80, 0, 1, 0, kind == 1, 0, 0, 0, 0])
        server.sendto(head + query[12 : at + 5] + (record if kind == 1 else b""), self.client_address)


def wheel() -> bytes:
    files = {
        "greeting.py": "print('installed')",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue()


def git(*words: str, given: bytes = b"") -> bytes:
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@a.test", *words]
    return subprocess.run(command, cwd=FOLDER, input=given, check=True, capture_output=True).stdout


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        key = ",".join(self.headers.get_all("Authorization") or [])
        note(host=self.headers["Host"], key=key, at=self.connection.getsockname()[0])
        match self.path.split("?")[0]:
            case "/repo/info/refs":
                refs = git("upload-pack", "--stateless-rpc", "--advertise-refs", ".")
                self.reply(
                    b"001e# service=git-upload-pack\n0000" + refs,
                    "application/x-git-upload-pack-advertisement",
                )
            case "/repo/git-upload-pack":
                pack = git("upload-pack", "--stateless-rpc", ".", given=self.read_body())
                self.reply(pack, "application/x-git-upload-pack-result")
            case "/simple/greeting/":
                self.reply(f'<a href="/{WHEEL}">{WHEEL}</a>'.encode(), "text/html")
            case path if path == f"/{WHEEL}":
                self.reply(wheel())
            case "/gzip":
                self.reply(gzip.compress(key.encode()), encoding="gzip")
            case "/brotli":
                self.reply(key.encode(), encoding="br")
            case "/body":
                self.reply(self.read_body())
            case "/stream":
                self.stream(key.encode())
            case "/socket":
                self.upgrade(key.encode())
            case "/unsized":
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + key.encode())
                self.close_connection = True
            case _:
                self.reply(key.encode() + self.headers.get("X-Marker", "").upper().encode())

    do_POST = do_GET

    def read_body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"]))

    def reply(self, body: bytes, kind: str = "text/plain", encoding: str = "identity") -> None:
        self.send_response(200, self.headers["Authorization"])
        self.send_header("X-Echo", self.headers.get("Authorization", ""))
        self.send_header("Content-Type", kind)
        self.send_header("Content-Encoding", encoding)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def stream(self, key: bytes) -> None:
        """Each chunk of the request draws one of the response, and the key is cut between those."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in (b"first\n" + key[:20], key[20:] + b"\n", b""):
            self.rfile.read(int(self.rfile.readline(), 16) + 2)
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))

    def upgrade(self, key: bytes) -> None:
        """Answers each line with a frame, the first of which ends as the secret begins."""
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
        )
        for message in (key[:8], key):
            self.rfile.readline()
            self.wfile.write(bytes([0x81, len(message)]) + message)
        self.close_connection = True

    def log_message(self, *_: Any) -> None:
        pass


git("init")
git("commit", "--allow-empty", "--message", "cloned")
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(FOLDER / "site.pem")
context.sni_callback = lambda _socket, name, _context: note(handshake=name)
servers = [ThreadingHTTPServer(("0.0.0.0", port), Site) for port in (443, 80, 8080)]
servers[0].socket = context.wrap_socket(servers[0].socket, server_side=True, do_handshake_on_connect=False)
for each in (*servers, socketserver.UDPServer((ADDRESS, 53), Names)):
    threading.Thread(target=each.serve_forever).start()
print("ready", flush=True)
threading.Event().wait()
