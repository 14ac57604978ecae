"""E2B's SDK stores secrets, and sets a sandbox's network. The argument is a value that must stay secret."""

import sys
from collections.abc import Callable

from e2b import ALL_TRAFFIC, Sandbox, Secret

VALUE = sys.argv[1]


def refusal_of(call: Callable[[], object]) -> str:
    try:
        call()
    except Exception as error:
        return str(error)
    raise AssertionError("the call succeeded")


made = Secret.create("E2B-Key", "first", {"team": "a"})
assert (made.name, made.version, made.metadata) == ("e2b-key", 1, {"team": "a"}), made
assert "409" in refusal_of(lambda: Secret.create("e2b-key", "again"))
assert Secret.update(made.secret_id, VALUE).metadata == {"team": "a"}
assert Secret.get_info("E2B-Key").version == 2
Secret.create("e2b-other", "x")
pages, names = Secret.list(limit=1), []
while pages.has_next:
    names += [secret.name for secret in pages.next_items()]
assert names == ["e2b-key", "e2b-other"], names

headers = {"Authorization": f"Bearer {Secret.fill('E2B-Key')}", "X-Own": VALUE}
sandbox = Sandbox.create(
    network={
        "allow_out": ["*.example.test", "203.0.113.7"],
        "deny_out": [ALL_TRAFFIC],
        "rules": {"API.example.test": [{"transform": {"headers": headers}}]},
    }
)
network = sandbox.get_info().network
assert network is not None and sorted(network["allow_out"]) == ["*.example.test", "203.0.113.7"], network
hidden = dict.fromkeys(headers, "<redacted>")
assert network["rules"] == {"api.example.test": [{"transform": {"headers": hidden}}]}, network

assert "denyOut" in refusal_of(lambda: sandbox.update_network({"allow_out": ["example.test"]}))
sandbox.update_network({"deny_out": ["203.0.113.8"]})
network = sandbox.get_info().network
assert network is not None and network["deny_out"] == ["203.0.113.8"] and not network.get("rules"), network
sandbox.kill()

closed = Sandbox.create(network={"deny_out": [ALL_TRAFFIC]})
closed.update_network({})
closed.kill()

assert [Secret.destroy("e2b-key"), Secret.destroy("e2b-key"), Secret.exists("e2b-key")] == [
    True,
    False,
    False,
]
print("passed")
