"""lintian has no error or warning for the .deb."""

from lab import Lab, run


def check(lab: Lab) -> None:
    run("sha256sum", "--check", "SHA256SUMS", cwd=lab.dist)
    run("lintian", "--allow-root", "--fail-on=error,warning", lab.package("*.deb"))
