"""IPython's kernel, with variables for each cell and with more formats for results."""

import os
import random
import ssl
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from .formats import add_formats
from .variables import set_variables, temporary_variables

# Longer lists and dicts are shortened in a result's text.
MAX_SHOWN_ITEMS = 100_000


class PythonKernel(IPythonKernel):
    is_seeded = False

    def __init__(self, **traits: Any) -> None:
        super().__init__(**traits)
        add_formats(self.shell)

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        if not self.is_seeded:
            # Every sandbox of the template has this process, with the same state in its generators.
            self.is_seeded = True
            random.seed()
            ssl.RAND_add(os.urandom(48), 48)
        set_variables(parent["metadata"].get("lasting_variables", {}))
        with temporary_variables(parent["metadata"].get("cell_variables", {})):
            await super().execute_request(stream, ident, parent)


if __name__ == "__main__":
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.PlainTextFormatter.max_seq_length = MAX_SHOWN_ITEMS
    IPKernelApp.launch_instance(kernel_class=PythonKernel, config=config)
