//! What a program in a sandbox can see and do.

use std::fs;

use sandfleet_images::FIRST_HOST_ID;
use serde_json::json;

use super::Bench;
use crate::harness::guest_pid;

fn python(code: &str) -> String {
    format!("python3 -c 'import os, socket; {code}' 2>&1 | tail -n 1")
}

async fn expect(bench: &Bench, sandbox: &str, cases: &[(&str, &str)]) {
    for (script, expected) in cases {
        assert_eq!(bench.run(sandbox, script).await, *expected, "{script}");
    }
}

pub async fn without_an_image(bench: &Bench) {
    let other = ["sh", "-c", "touch /tmp/other /dev/shm/other ~/other; exec sleep 600"];
    bench.claim_as_is(json!({"id": "other", "command": other})).await;
    bench.claim_as_is(json!({"id": "bare"})).await;
    let (home, host) = (bench.cluster.home.path().display(), &bench.cluster.host);
    let everywhere = [
        ("id -un; echo /home/* /root* /run* /home/user/*", "user\n/home/user /root* /run* /home/user/*"),
        (&format!("ls -d {home} 2>/dev/null; find /tmp /dev/shm /var -mindepth 1 ! -path /var/tmp"), ""),
        ("env | cut -d= -f1 | grep -vxE 'PWD|SHLVL|_' | sort | xargs", "HOME LANG PATH USER"),
        ("grep -l '^sleep' /proc/[0-9]*/comm", ""),
        ("grep CapEff /proc/self/status | cut -f2", "0000000000000000"),
        (
            "touch /usr/x 2>/dev/null || echo refused; touch /etc/x ~/x /tmp/x && echo writable",
            "refused\nwritable",
        ),
        (
            &python(&format!("socket.create_connection((\"{host}\", 7420))")),
            "ConnectionRefusedError: [Errno 111] Connection refused",
        ),
        (
            &python(
                "s = socket.create_server((\"127.0.0.1\", 8000)); socket.create_connection((\"localhost\", 8000))",
            ),
            "",
        ),
        (&python("print(sorted(os.listdir(\"/proc/self/fd\")))"), "['0', '1', '2', '3']"),
        (&python("print(os.ttyname(os.openpty()[1]))"), "/dev/pts/0"),
    ];
    expect(bench, "bare", &everywhere).await;

    if bench.driver == "qemu" {
        // A machine keeps its device for a restore that has a network. Its kernel is its own, with no way to the host's.
        let unplugged = [("cat /sys/class/net/eth0/operstate; grep -c eth /proc/net/route", "down\n0")];
        return expect(bench, "bare", &unplugged).await;
    }
    let vsock = "python3 -c 'import socket; socket.socket(socket.AF_VSOCK)' 2>/dev/null || echo refused";
    expect(bench, "bare", &[("grep -c eth /proc/net/dev", "0"), (vsock, "refused")]).await;

    // gVisor is a kernel of its own, so it needs no filter. It does not shield its first process.
    if bench.driver != "runsc" {
        let clone_user = format!(
            "import ctypes; print(ctypes.CDLL(None).syscall({}, 0x10000011, 0, 0, 0, 0))",
            "56 if os.uname().machine == \"x86_64\" else 220"
        );
        let own_status = fs::read_to_string("/proc/self/status").unwrap();
        let huge_pages = own_status.lines().find(|line| line.starts_with("THP_enabled")).unwrap_or_default();
        let on_the_hosts_kernel = [
            ("grep THP_enabled /proc/self/status", huge_pages),
            ("cat /proc/1/environ 2>/dev/null; ls /proc/1/fd 2>/dev/null; echo /sys*", "/sys*"),
            ("kill -KILL 1; kill -STOP 1; id -un", "user"),
            (
                "grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2 | xargs",
                "0000000000000000 1 2",
            ),
            ("unshare --user true 2>/dev/null || echo refused", "refused"),
            (&python(&clone_user), "-1"),
        ];
        expect(bench, "bare", &on_the_hosts_kernel).await;
    }
}

pub async fn with_an_image(bench: &Bench) {
    if !bench.runs_images() {
        return;
    }
    let guest = guest_pid(&bench.claim(json!({"id": "writer"})).await);
    let status = fs::read_to_string(format!("/proc/{guest}/status")).unwrap();
    // QEMU has a user of its own.
    let is_sandboxs_root = status.contains(&format!("Uid:\t{FIRST_HOST_ID}\t"));
    assert!(is_sandboxs_root == (bench.driver != "qemu") && !status.contains("Uid:\t0\t"), "{status}");
    assert_eq!(
        bench.run("writer", "id -un; cat /etc/motd; ls /usr /lib 2>/dev/null").await,
        "user\nfrom the image"
    );
    // The guest is started with variables for its own allocator.
    assert_eq!(bench.run("writer", "env | grep -c ^MIMALLOC_ || true").await, "0");
    let (status, _) =
        bench.cluster.http.raw("PUT", "sandboxes/writer/files?path=/etc/motd&user=root", "changed").await;
    assert_eq!((status / 100, bench.run("writer", "cat /etc/motd").await.as_str()), (2, "changed"));

    if bench.driver == "qemu" {
        let as_root = "/bin/su root -c 'id -u; rm /bin/yes && mount -t tmpfs none /root && echo mounted'";
        assert_eq!(bench.run("writer", as_root).await, "0\nmounted");
    }
    // gVisor runs no program as its owner, so there root is only a user that a command can be given.
    if bench.driver == "runc" {
        assert!(!fs::read_to_string(format!("/proc/{guest}/maps")).unwrap().contains("planted"));
        let as_root = [
            ("/bin/su root -c 'id -u; rm /bin/yes && echo removed'", "0\nremoved"),
            ("/bin/su root -c 'grep CapEff /proc/self/status' | cut -f2", "00000000a00005fb"),
            ("/bin/su root -c 'kill -KILL 1; kill -STOP 1; echo survived'", "survived"),
        ];
        expect(bench, "writer", &as_root).await;
        for deed in [
            "echo x > /proc/1/fd/4",
            "cat /proc/1/fd/4",
            "cat /proc/1/environ",
            "echo x > /proc/1/mem",
            "echo x >> /dev/.sandfleet/ld.so",
            "echo 1 > /proc/sys/net/ipv4/ip_forward",
            "mknod /disk b 7 0",
            "mount -t tmpfs none /root",
            "ip link set lo down",
            "unshare -U id",
        ] {
            let script = format!("/bin/su root -c '{deed}' >/dev/null 2>&1 || echo refused");
            assert_eq!(bench.run("writer", &script).await, "refused", "{deed}");
        }
    }

    bench.claim(json!({"id": "reader"})).await;
    assert_eq!(bench.run("reader", "cat /etc/motd; ls /bin/yes").await, "from the image\n/bin/yes");
}
