"""Builds, tags and starts a template with E2B's SDK. The arguments are its name, and a registry's address."""

import sys
import tempfile
from pathlib import Path

from e2b import BuildException, Sandbox, Template, TemplateClass

NAME, REGISTRY = sys.argv[1:]


def build(template: TemplateClass, name: str) -> str:
    """Gives the build's log, or why it failed."""
    lines: list[str] = []
    try:
        Template.build(
            template, name, cpu_count=1, memory_mb=128, on_build_logs=lambda line: lines.append(line.message)
        )
    except BuildException as error:
        return f"failed: {error}"
    return "\n".join(lines)


with tempfile.TemporaryDirectory() as context:
    Path(context, "site").mkdir()
    Path(context, "site/index.html").write_text("a page\n")
    Path(context, "site/skipped.txt").touch()
    template = (
        Template(file_context_path=context)
        .from_image(f"{REGISTRY}/private:v1", username="me", password="secret")
        .set_envs({"WHERE": "it's $PATH"})
        .copy("site/*.html", "site")
        # The SDK runs commands with bash.
        .run_cmd(f"printf '#!/bin/sh\\nexec sh \"$@\"' >/bin/bash; chmod +x /bin/bash # {NAME}", user="root")
        .run_cmd('echo "$(whoami) in $PWD, $FROM_PROFILE, $WHERE" | tee said')
        .set_start_cmd("httpd -f -p 127.0.0.1:8000 -h site", "wget -qO- 127.0.0.1:8000")
    )
    log = build(template, f"{NAME}:v1")
    assert "\nuser in /home/user, yes, it's /bin\n" in log, log

assert Template.exists(NAME) and not Template.exists("missing")
assert Template.assign_tags(f"{NAME}:v1", ["default", "spare"]).tags == ["default", "spare"]
Template.remove_tags(NAME, ["spare"])
tags = Template.get_tags(NAME)
assert sorted(tag.tag for tag in tags) == ["default", "v1"] and tags[0].build_id == tags[1].build_id, tags

sandbox = Sandbox.create(NAME)
seen = sandbox.commands.run("wget -qO- 127.0.0.1:8000; ls site; stat -c %U site/index.html").stdout
assert seen == "a page\nindex.html\nuser\n", seen
sandbox.kill()

log = build(Template().from_template(NAME).run_cmd("whoami", user="nobody123"), "never")
assert "failed to run command 'whoami'" in log and "invalid username: 'nobody123'" in log, log
print("passed")
