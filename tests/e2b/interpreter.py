"""Tests the code interpreter with E2B's own clients.

With no arguments, its server runs on this machine. With the binary and the template's folder, it runs in
sandboxes.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Execution, Sandbox

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "bench"))

from fleet import fleet  # noqa: E402
from harness import started, wait_until  # noqa: E402

IN_FLEET = len(sys.argv) > 1
CLAIM_ENV = {"FROM_CLAIM": "it's \"the\" claim's"}
CELL_TIMEOUT_S = 60
sandbox: Sandbox


@contextlib.contextmanager
def on_this_machine(scratch: Path) -> Iterator[Sandbox]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env_file = scratch / "env.json"
    server = [sys.executable, "-m", "sandfleet_interpreter", "--port", port, "--env-file", env_file]
    env = os.environ | {"HOME": str(scratch), "PYTHONPATH": str(HERE.parents[1] / "services/interpreter")}
    with started(*server, env=env) as child:

        def is_up() -> bool:
            assert child.poll() is None, "the server has exited"
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        wait_until("the server to listen", is_up)
        # As a guest does after a restore, when the kernels run already.
        env_file.write_text(json.dumps(CLAIM_ENV))
        # With E2B_DEBUG, the clients call no API.
        os.environ.update(E2B_DEBUG="true", E2B_SANDBOX_URL=f"http://127.0.0.1:{port}")
        yield Sandbox.create()


@contextlib.contextmanager
def in_fleet(scratch: Path) -> Iterator[Sandbox]:
    with fleet(Path(sys.argv[1]).resolve(), scratch / "fleet", "runc", 1) as region:
        region.cli("template", "add", "code-interpreter-v1", "--image", sys.argv[2])
        os.environ.update(region.dev["e2b"])
        # A sandbox outlives `dev`.
        with Sandbox.create(envs=CLAIM_ENV, allow_internet_access=False) as made:
            yield made


def run(code: str, **options: Any) -> Execution:
    execution = sandbox.run_code(code, timeout=CELL_TIMEOUT_S, **options)
    assert execution.error is None, execution.error
    return execution


def error_of(code: str, **options: Any) -> tuple[str, str]:
    error = sandbox.run_code(code, timeout=CELL_TIMEOUT_S, **options).error
    assert error, f"{code!r} did not fail"
    return error.name, error.value


class Python(unittest.TestCase):
    def test_a_cell_gives_its_outputs_and_keeps_its_variables(self) -> None:
        first = run("import sys; n = 41; print('é\\u2028'); print('oops', file=sys.stderr); display('shown')")
        self.assertEqual((first.logs.stdout, first.logs.stderr), (["é\u2028\n"], ["oops\n"]))
        self.assertEqual([(each.text, each.is_main_result) for each in first.results], [("shown", False)])
        second = run("n + 1")
        self.assertEqual((second.text, second.execution_count), ("42", (first.execution_count or 0) + 1))
        self.assertEqual(run("{'a': [1, float('nan')]}").results[0].json, {"a": [1, None]})
        self.assertEqual(run("display({'a/b': 'c'}, raw=True)").results[0].extra, {"a/b": "c"})

    def test_no_output_of_a_flood_is_lost(self) -> None:
        flood = run("for n in range(3000): display(n)\nprint('x' * 5_000_000)")
        self.assertEqual([each.text for each in flood.results], [str(n) for n in range(3000)])
        self.assertEqual(len("".join(flood.logs.stdout)), 5_000_001)

    def test_an_error_has_a_plain_traceback(self) -> None:
        error = sandbox.run_code("def half(n): return n / 0\nhalf(1)").error
        assert error
        self.assertEqual((error.name, error.value), ("ZeroDivisionError", "division by zero"))
        self.assertTrue("half(1)" in error.traceback and "\x1b" not in error.traceback, error.traceback)
        self.assertEqual(error_of("input()")[0], "StdinNotImplementedError")

    def test_a_chart_has_its_picture_and_numbers_and_a_table_its_columns(self) -> None:
        [plot] = run("import matplotlib.pyplot as plt\nplt.bar(['a', 'b'], [1, 2]); plt.show()").results
        assert plot.chart and plot.png
        self.assertEqual([(bar.label, bar.value) for bar in plot.chart.elements], [("a", 1), ("b", 2)])
        self.assertTrue(plot.png.startswith("iVBOR"))
        table = (
            "import pandas as pd\npd.DataFrame({'n': [1.5, None], 't': pd.to_datetime(['2020-01-02', None])})"
        )
        self.assertEqual(run(table).results[0].data, {"n": [1.5, None], "t": ["2020-01-02T00:00:00", None]})
        self.assertTrue(run("from PIL import Image\nImage.new('RGB', (2, 2)).save('a.png')").results[0].png)


class JavaScript(unittest.TestCase):
    def test_cells_import_await_and_declare_again(self) -> None:
        code = "import path, { sep } from 'node:path'\nconst n = await Promise.resolve(1); console.log(sep)"
        self.assertEqual(run(code, language="js").logs.stdout, ["/\n"])
        code = "const n = 2; ({ n, name: path.basename('a/b'), os: (await import('os')).EOL === '\\n' })"
        self.assertEqual(run(code, language="js").results[0].json, {"n": 2, "name": "b", "os": True})
        self.assertEqual(run("const twice = (n: number) => 2 * n; twice(4)", language="ts").text, "8")

    def test_errors_end_the_cell_and_not_the_kernel(self) -> None:
        run("let survivor = 7; setTimeout(() => { throw new Error('late') }); 0", language="js")
        self.assertEqual(
            error_of("await 0; missing", language="js"), ("ReferenceError", "missing is not defined")
        )
        self.assertEqual(error_of("throw 'text'", language="js"), ("Error", "text"))
        for code in "let (", "import { absent } from 'fs'":
            self.assertEqual(error_of(code, language="js")[0], "SyntaxError")
        self.assertEqual(run("survivor", language="js").text, "7")

    def test_all_output_comes_before_the_end(self) -> None:
        flood = run("for (let n = 0; n < 50000; n++) console.log(String(n))", language="js")
        self.assertEqual("".join(flood.logs.stdout).split(), [str(n) for n in range(50000)])

    def test_the_javascript_client(self) -> None:
        subprocess.run(["node", HERE / "interpreter.js"], check=True, timeout=2 * CELL_TIMEOUT_S)


class Both(unittest.TestCase):
    def test_a_cell_has_the_claims_variables_and_its_own_for_as_long_as_it_runs(self) -> None:
        for language, code in (
            ("python", "import os; print(os.getenv(%r))"),
            ("js", "console.log(process.env[%r])"),
        ):
            for variables in {}, {"FROM_CLAIM": "own\n'"}, {}:
                printed = run(code % "FROM_CLAIM", language=language, envs=variables).logs.stdout
                self.assertEqual(printed, [(variables or CLAIM_ENV)["FROM_CLAIM"] + "\n"])

    def test_a_client_that_hangs_up_interrupts_its_cell_and_loses_no_variable(self) -> None:
        def hang_up(_: object) -> None:
            raise TimeoutException("enough")

        for language, code in [
            ("python", "kept = 1; print(flush=True)\nwhile True: pass"),
            ("js", "var kept = 1; console.log(); while (true) {}"),
            ("js", "var kept = 1; console.log(); await new Promise(() => {})"),
        ]:
            with self.assertRaises(TimeoutException):
                sandbox.run_code(code, language=language, on_stdout=hang_up, timeout=CELL_TIMEOUT_S)
            self.assertEqual(run("kept", language=language).text, "1")

    def test_a_kernel_that_dies_is_reported_and_replaced(self) -> None:
        for language, code in ("python", "import os; os._exit(1)"), ("js", "process.exit(1)"):
            self.assertEqual(error_of(code, language=language)[0], "KernelDied")
            self.assertEqual(run("1 + 1", language=language).text, "2")

    def test_a_context_has_its_own_folder_and_variables_until_it_is_restarted(self) -> None:
        context = sandbox.create_code_context(cwd="/usr")
        self.assertEqual(sandbox.list_code_contexts()[-1], context)
        self.assertEqual(run("import os; mine = os.getcwd(); mine", context=context).text, "/usr")
        self.assertEqual(error_of("mine")[0], "NameError")
        sandbox.restart_code_context(context)
        self.assertEqual(error_of("mine", context=context)[0], "NameError")
        sandbox.remove_code_context(context)
        self.assertRaises(NotFoundException, sandbox.run_code, "1", context=context)

    def test_bad_input_is_refused_by_name(self) -> None:
        self.assertRaisesRegex(SandboxException, "cobol", sandbox.run_code, "1", language="cobol")
        self.assertRaisesRegex(SandboxException, "env_vars", sandbox.run_code, "1", envs={"A=": "b"})
        self.assertRaisesRegex(SandboxException, "cwd", sandbox.create_code_context, cwd="/absent")


@unittest.skipUnless(IN_FLEET, "they need the template")
class Template(unittest.TestCase):
    def test_sandboxes_share_a_checkpoint_and_no_random_numbers(self) -> None:
        born = "import os; open('/proc/self/environ').read(), id(get_ipython())"
        drawn = {
            "python": "import random, ssl, numpy\n"
            "print(random.random(), ssl.RAND_bytes(8).hex(), numpy.random.rand())",
            "js": "console.log(Math.random(), require('crypto').randomUUID())",
        }
        pair = [Sandbox.create(allow_internet_access=False) for _ in range(2)]
        self.assertEqual(*(each.run_code(born).text for each in pair))
        for language, code in drawn.items():
            first, second = (
                "".join(each.run_code(code, language=language).logs.stdout).split() for each in pair
            )
            self.assertTrue(first and not set(first) & set(second), (first, second))
        for each in pair:
            each.kill()

    def test_a_variable_that_python_reads_as_it_starts_takes_effect(self) -> None:
        with Sandbox.create(envs={"PYTHONPATH": "/srv"}, allow_internet_access=False) as other:
            self.assertEqual(other.run_code("import sys; '/srv' in sys.path").text, "True")

    def test_a_cell_that_takes_all_memory_ends_only_its_kernel(self) -> None:
        self.assertEqual(
            error_of("held = [bytearray(b'x') * (64 << 20) for _ in range(64)]")[0], "KernelDied"
        )
        self.assertEqual(run("1 + 1").text, "2")

    def test_variables_outlast_a_pause(self) -> None:
        run("before = 5")
        run("var before = 6", language="js")
        sandbox.pause()
        sandbox.connect()
        self.assertEqual([run("before", language=language).text for language in ("python", "js")], ["5", "6"])

    def test_a_stranger_runs_nothing_even_where_ports_are_public(self) -> None:
        with Sandbox.create(network={"allow_public_traffic": True}, allow_internet_access=False) as public:
            headers = {"E2b-Sandbox-Id": public.sandbox_id, "E2b-Sandbox-Port": "49999"}
            answer = httpx.post(
                os.environ["E2B_SANDBOX_URL"] + "/execute", headers=headers, json={"code": "1"}
            )
            self.assertEqual(answer.status_code, 403)
            self.assertEqual(len(public.list_code_contexts()), 2)

    def test_the_base_has_the_tools_for_work(self) -> None:
        script = """
            python -m venv env && env/bin/pip --version && npm --version
            echo 'int main() { return 0; }' >a.c && make a && ./a
        """
        sandbox.commands.run(f"set -e; {script}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["XDG_STATE_HOME"] = folder
        with (in_fleet if IN_FLEET else on_this_machine)(Path(folder)) as sandbox:
            unittest.main(argv=sys.argv[:1], verbosity=2)
