"""As `containers`, but the Dockerfile compiles sandfleet, starting from the binary's target folder."""

from check_containers import follow_the_page
from engine import Engine, toolchain
from lab import Lab


def check(lab: Lab) -> None:
    target = lab.sandfleet.parents[1]
    assert (target / "CACHEDIR.TAG").exists(), f"{lab.sandfleet} is not in a target folder of cargo's"
    with Engine(lab, shown=(*toolchain(), target)) as engine:
        follow_the_page(engine, lambda: engine.options_for_compiler(target))
