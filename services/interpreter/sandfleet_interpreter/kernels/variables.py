"""The variables that the server sends in a cell's metadata."""

import contextlib
import os
from collections.abc import Iterator, Mapping


def set_variables(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def temporary_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    try:
        set_variables(variables)
        yield
    finally:
        set_variables(before)
