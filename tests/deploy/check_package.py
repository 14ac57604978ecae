"""lintian has no error or warning for the .deb, which has what `apparmor` tries."""

from lab import Lab, run


def check(lab: Lab) -> None:
    run("sha256sum", "--check", "SHA256SUMS", cwd=lab.dist)
    run("lintian", "--allow-root", "--fail-on=error,warning", lab.package("*.deb"))
    assert "./usr/share/sandfleet/apparmor/sandfleet\n" in run("dpkg-deb", "--contents", lab.package("*.deb"))
    run("dpkg-deb", "--info", lab.package("*.deb"), "triggers")
