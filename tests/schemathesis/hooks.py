"""What schemathesis cannot learn from the OpenAPI file."""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote
from urllib.request import Request, urlopen

import schemathesis
from hypothesis import strategies
from schemathesis import Case, CheckContext, HookContext, Response

FLAGS = ["stale", "spill", "follow", "force"]
# A simulated sandbox has no guest, no other region exists, and a claim may fit nowhere.
EXPECTED_OUTAGES = {
    "sandbox_unreachable",
    "region_unreachable",
    "no_capacity",
    "spilled",
    "declined",
    "pulling",
}
# Refusals that a schema could have foretold. The others depend on another field, on the state or on the time.
OF_SHAPE = re.compile(
    r"unknown (field|variant)|missing field|invalid (type|value|length)|out of range"
    r"|is too large|are too many|is not (a valid|a parameter|a hash|a port|a duration|a whole number)"
    r"|is not (an RFC 3339 time|an address range|true or false)"
)
BEYOND_THE_SCHEMA = re.compile(
    # JSON Schema counts 1.0 as an integer, and a text's length in characters.
    r"floating point `[0-9.e+]+`|is not a valid key|pairs of \d+ bytes"
    # The guest lists its methods, a limit's least is another field, and a feed's cursor has two forms.
    r"|^(method|memory_max_mib|cpu_max_millis|from):"
)

schemathesis.openapi.format("humantime", strategies.sampled_from(["1s", "1s 250ms"]))
schemathesis.openapi.format(
    "cidr", strategies.sampled_from(["203.0.113.0/24", "203.0.113.9", "2001:db8::/32"])
)
schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


def has_padding(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(has_padding, [*value, *value.values()]))
    if isinstance(value, list):
        return any(map(has_padding, value))
    return isinstance(value, str) and unquote(value).strip() not in ("", unquote(value))


@schemathesis.hook
def filter_case(_: HookContext, case: Case[Any]) -> bool:
    """The server forgives space around a word, and takes a flag bare or as 0 or 1. No schema says so."""
    if case.meta is None or case.meta.generation.mode.is_positive:
        return True
    has_short_flag = any(str(case.query.get(name)) in ("", "0", "1") for name in FLAGS)
    return not (has_short_flag or has_padding([case.path_parameters, case.query, case.headers, case.body]))


@schemathesis.hook
def before_call(_: HookContext, case: Case[Any], kwargs: dict[str, Any]) -> None:
    """Keeps each call short and in this region, and the token in force."""
    takes = {parameter.name for parameter in case.operation.query}
    if "timeout" in takes:
        case.query.setdefault("timeout", "50ms")
    if "follow" in takes and case.query.get("follow", "true") in (True, "true"):
        case.query["follow"] = "false"
    if re.fullmatch(r"[*]|[A-Za-z0-9][A-Za-z0-9_-]{0,127}", str(case.query.get("region", "")).strip()):
        case.query["region"] = "local"
    if case.operation.label == "DELETE /v1/tokens/{id}":
        if case.path_parameters.get("id") == own_token_id(case.operation.schema.get_base_url()):
            case.path_parameters["id"] = "another"


@functools.cache
def own_token_id(base_url: str) -> str:
    headers = {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    with urlopen(Request(f"{base_url.rstrip('/')}/v1/whoami", headers=headers)) as answer:
        return str(json.load(answer)["id"])


def refusal(response: Response) -> dict[str, str]:
    return dict(response.json()["error"])


@schemathesis.check
def status_is_documented(_: CheckContext, response: Response, case: Case[Any]) -> None:
    """Every route has a `default` reply, but that stands for refusals alone."""
    status = response.status_code
    if status < 400:
        assert str(status) in case.operation.definition.raw["responses"], f"{status} is not documented"
    elif status >= 500:
        assert refusal(response)["code"] in EXPECTED_OUTAGES, refusal(response)


@schemathesis.check
def schema_is_as_strict_as_the_server(_: CheckContext, response: Response, case: Case[Any]) -> None:
    if response.status_code == 400 and case.meta and case.meta.generation.mode.is_positive:
        message = refusal(response)["message"]
        is_foreseeable = OF_SHAPE.search(message) and not BEYOND_THE_SCHEMA.search(message)
        assert not is_foreseeable, f"a request that fits its schema was refused: {message}"
