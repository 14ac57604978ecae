"""moto's EC2 on loopback, behind a proxy that adds what moto lacks of the real one.

That is signatures, strict parameters, client tokens, throttling, short pages, lag and sold-out types.
"""

import contextlib
import http.client
import logging
import re
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from xml.etree import ElementTree

import boto3
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from moto.server import ThreadedMotoServer

REGION = "eu-west-1"
KEY, SECRET, SESSION = "key-for-tests", "secret/for+tests", "session-for-tests"
THROTTLE_EVERY = 5
PAGE_SIZE = 2
Answer = tuple[int, bytes]


def refusal(status: int, code: str, message: str) -> Answer:
    error = f"<Code>{code}</Code><Message>{message}</Message>"
    return status, f"<Response><Errors><Error>{error}</Error></Errors></Response>".encode()


@contextlib.contextmanager
def serving(handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def answer(self, status: int, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def is_signed_as_botocore_would(request: Handler, body: bytes) -> bool:
    given = request.headers["Authorization"]
    names = given.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    headers = {name: request.headers[name] for name in names}
    same = AWSRequest("POST", f"http://{request.headers['Host']}{request.path}", headers, body)
    same.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = SigV4Auth(Credentials(KEY, SECRET, SESSION), "ec2", REGION)
    signature = signer.signature(signer.string_to_sign(same, signer.canonical_request(same)), same)
    return (
        given.endswith(f"Signature={signature}")
        and f"Credential={signer.scope(same)}," in given
        and headers.get("x-amz-content-sha256") == signer.payload(same)
        and headers.get("x-amz-security-token") == SESSION
        and "host" in headers
    )


def is_in_model(shape: Any, path: list[str], value: str) -> bool:
    """Whether botocore's model has the parameter, under the name that its serializer writes."""
    if not path:
        return shape.type_name not in ("list", "structure") and value in (
            getattr(shape, "enum", []) or [value]
        )
    if shape.type_name == "list":
        return path[0].isdigit() and path[0] != "0" and is_in_model(shape.member, path[1:], value)
    for name, member in getattr(shape, "members", {}).items():
        written = member.serialization.get("queryName") or member.serialization.get("name", name)
        if written[0].upper() + written[1:] == path[0]:
            return is_in_model(member, path[1:], value)
    return False


@dataclass
class Launch:
    """One RunInstances that was not throttled."""

    parameters: dict[str, str]
    outcome: str = ""

    @property
    def subnet(self) -> str:
        return self.parameters.get("SubnetId") or self.parameters["NetworkInterface.1.SubnetId"]

    def tag(self, key: str) -> str:
        name = next(name for name, value in self.parameters.items() if value == f"sandfleet:{key}")
        return self.parameters[name.removesuffix("Key") + "Value"]


class Cloud:
    def __init__(self, port: int) -> None:
        self.port, self.url = port, ""
        # This client goes around the proxy.
        self.ec2 = boto3.client(
            "ec2",
            REGION,
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        self.lock = threading.RLock()
        self.calls = self.throttled = self.later_pages = self.not_found = 0
        # What the real EC2 would have refused.
        self.faults: list[str] = []
        self.launches: list[Launch] = []
        self.spent_tokens: dict[tuple[str, str], tuple[dict[str, str], Answer]] = {}
        # The code with which a launch is refused, if it is.
        self.refuses: Callable[[Launch], str | None] = lambda _: None
        self.forgets_new_instances = self.cuts_later_pages = False
        self.forgotten: set[str] = set()
        # Called with each new instance, before the answer is sent.
        self.on_launch: Callable[[str], None] = lambda _: None
        self.on_terminate: Callable[[str], None] = lambda _: None

    def instances(self, *states: str) -> dict[str, Any]:
        reservations = self.ec2.describe_instances()["Reservations"]
        every = [instance for reservation in reservations for instance in reservation["Instances"]]
        return {of["InstanceId"]: of for of in every if not states or of["State"]["Name"] in states}

    def forward(self, parameters: dict[str, str], authorization: str) -> Answer:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as moto:
            headers = {"Authorization": authorization, "Content-Type": "application/x-www-form-urlencoded"}
            moto.request("POST", "/", urllib.parse.urlencode(parameters), headers)
            answer = moto.getresponse()
            return answer.status, answer.read()

    def serve(self, request: Handler, body: bytes) -> Answer:
        parameters = dict(urllib.parse.parse_qsl(body.decode(), keep_blank_values=True))
        action, authorization = parameters["Action"], request.headers["Authorization"]
        if not is_signed_as_botocore_would(request, body):
            self.faults.append(f"{action} has a wrong signature")
        shape = self.ec2.meta.service_model.operation_model(action).input_shape
        for name, value in parameters.items():
            if name not in ("Action", "Version") and not is_in_model(shape, name.split("."), value):
                self.faults.append(f"{action} has no parameter {name}={value}")
        self.calls += 1
        if self.calls % THROTTLE_EVERY == 0:
            self.throttled += 1
            return refusal(503, "RequestLimitExceeded", "Request limit exceeded.")
        if action == "RunInstances":
            return self.run_instances(Launch(parameters), authorization)
        if action == "DescribeInstances":
            return self.describe_instances(parameters, authorization)
        if action == "TerminateInstances":
            if (instance := parameters["InstanceId.1"]) in self.forgotten:
                self.not_found += 1
                return refusal(400, "InvalidInstanceID.NotFound", f"{instance} does not exist")
            self.on_terminate(instance)
        return self.forward(parameters, authorization)

    def run_instances(self, launch: Launch, authorization: str) -> Answer:
        self.launches.append(launch)
        # A token counts only within its zone, and here each subnet is one.
        token = launch.parameters["ClientToken"], launch.subnet
        if len(token[0]) > 64:
            self.faults.append(f"the client token {token[0]} is too long")
        if earlier := self.spent_tokens.get(token):
            launch.outcome = "repeat" if earlier[0] == launch.parameters else "IdempotentParameterMismatch"
            return earlier[1] if launch.outcome == "repeat" else refusal(400, launch.outcome, "They differ")
        if code := self.refuses(launch):
            launch.outcome = code
            return refusal(500 if code.startswith("Insufficient") else 400, code, "Try again &amp; again.")
        answer = self.forward(launch.parameters, authorization)
        if not (found := re.search(rb"<instanceId>([^<]+)", answer[1])):
            self.faults.append(f"moto refused a launch: {answer}")
            return answer
        launch.outcome = found[1].decode()
        self.spent_tokens[token] = launch.parameters, answer
        if self.forgets_new_instances:
            self.forgotten.add(launch.outcome)
        self.on_launch(launch.outcome)
        return answer

    def describe_instances(self, parameters: dict[str, str], authorization: str) -> Answer:
        self.later_pages += "NextToken" in parameters
        status, body = self.forward(parameters | {"MaxResults": str(PAGE_SIZE)}, authorization)
        if self.cuts_later_pages and "NextToken" in parameters:
            return status, body[: body.index(b"</reservationSet>")]
        page = ElementTree.fromstring(body)
        ElementTree.register_namespace("", page.tag[1:].partition("}")[0])
        for reservations in page.findall("{*}reservationSet"):
            for reservation in list(reservations):
                if reservation.findtext("{*}instancesSet/{*}item/{*}instanceId") in self.forgotten:
                    reservations.remove(reservation)
        return status, ElementTree.tostring(page)


@contextlib.contextmanager
def cloud() -> Iterator[Cloud]:
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    ours = Cloud(moto.get_host_and_port()[1])

    class Proxy(Handler):
        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers["Content-Length"]))
            with ours.lock:
                answer = ours.serve(self, body)
            self.answer(*answer)

    try:
        with serving(Proxy) as ours.url:
            yield ours
    finally:
        moto.stop()
