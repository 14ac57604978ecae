"""A real cluster of one node in a lab, with a kubelet, containerd, kube-proxy and CoreDNS.

Its cgroups, /var/lib and /var/log are its own, and it can change no setting of the machine's kernel.
"""

import ctypes
import json
import os
import secrets
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from archives import Layout
from control_plane import SERVICE_ADDRESSES, create, start_control_plane, start_controllers
from engine import Engine, cgroup_mounts, v1_hierarchies
from helm import get, kubectl
from lab import OWN_ADDRESS, TOOLS, Lab, run, succeeds, until

NODE = "node-1.example"
IMAGE = "docker.io/library/sandfleet:0.1.0"
PAUSE = "localhost/pause:1"
POD_ADDRESSES = "10.244.0.0/24"
DEBIAN = TOOLS / "debian"
CGROUPS = Path("/sys/fs/cgroup")
# A kubelet starts only with these, so it is shown plain files in their place.
KERNEL_SETTINGS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
CLONE_NEWCGROUP = 0x02000000
LOG_LINES_SHOWN = 12


def remove_cgroup(group: Path) -> bool:
    """Ends the processes in it, all of which this check started."""
    for folder in (Path(folder) for folder, _, _ in os.walk(group, topdown=False)):
        with suppress(OSError):
            for pid in (folder / "cgroup.procs").read_text().split():
                os.kill(int(pid), signal.SIGKILL)
            if (folder / "freezer.state").exists():
                (folder / "freezer.state").write_text("THAWED")
            folder.rmdir()
    return not group.exists()


@contextmanager
def own_cgroups() -> Iterator[None]:
    """A lab has a root of its own under cgroup v2 only, and a kubelet makes its groups at every root."""
    if not (hierarchies := v1_hierarchies()):
        run("sh", "-ec", cgroup_mounts(CGROUPS))
        Engine.delegate(CGROUPS)
        yield
        return
    (outer := Path("/run/outer-cgroups")).mkdir()
    run("sh", "-ec", cgroup_mounts(outer))
    name = f"sandfleet-check-{secrets.token_hex(4)}"
    groups = [outer / hierarchy.removeprefix("name=") / name for hierarchy in hierarchies]
    try:
        for group in groups:
            group.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems"):
                if (group / setting).exists():
                    (group / setting).write_text((group.parent / setting).read_text())
            (group / "cgroup.procs").write_text("0")
        assert ctypes.CDLL(None).unshare(CLONE_NEWCGROUP) == 0
        run("sh", "-ec", cgroup_mounts(CGROUPS))
        yield
    finally:
        for group in groups:
            (group.parent / "cgroup.procs").write_text("0")
        until("its cgroups are gone", lambda: all([remove_cgroup(group) for group in groups]))


def own_folders(lab: Lab) -> None:
    for name in ("lib", "log"):
        (lab.folder / name).mkdir()
        run("mount", "--bind", lab.folder / name, f"/var/{name}")
    # A kubelet would set these for the whole machine. Those of the network are the lab's own.
    for name in ("kernel", "vm"):
        run("mount", "--bind", "--read-only", f"/proc/sys/{name}", f"/proc/sys/{name}")
    for name, value in KERNEL_SETTINGS.items():
        (copy := lab.folder / Path(name).name).write_text(f"{value}\n")
        run("mount", "--bind", copy, f"/proc/sys/{name}")
    run("mount", "--types=sysfs", "--read-only", "sysfs", "/sys")
    run("mount", "--make-rshared", "/")


def start_containerd(lab: Lab, images: Layout) -> None:
    addresses = {"type": "host-local", "ranges": [[{"subnet": POD_ADDRESSES}]]}
    bridge = {
        "type": "bridge",
        "bridge": "pods",
        "isDefaultGateway": True,
        "hairpinMode": True,
        "ipam": addresses,
    }
    Path("cni").mkdir()
    Path("cni/pods.conflist").write_text(
        json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]})
    )
    Path("containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        cni = {{bin_dir = "{DEBIAN}/usr/lib/cni", conf_dir = "{lab.folder}/cni"}}
    """)
    lab.start("containerd", ["containerd", "--config=containerd.toml"])
    until("containerd answers", lambda: succeeds("ctr", "version"))
    images.add(PAUSE, Entrypoint=["sleep", "infinity"], Cmd=[])
    run(
        "sh",
        "-ec",
        'tar -C "$0" -c oci-layout index.json blobs | ctr --namespace=k8s.io images import -',
        images.folder,
    )


def start_node(lab: Lab) -> None:
    kubeconfig = f"--kubeconfig={os.environ['KUBECONFIG']}"
    settings = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "clusterDNS": [OWN_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "evictionHard": {"nodefs.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
    }
    Path("kubelet.json").write_text(json.dumps(settings))
    name = f"--hostname-override={NODE}"
    kubelet = lab.start(
        "kubelet", ["kubelet", kubeconfig, name, "--config=kubelet.json", f"--node-ip={OWN_ADDRESS}"]
    )
    run("ip", "route", "add", SERVICE_ADDRESSES, "dev", "lab")
    # The size of the connection table is the whole machine's.
    proxy = "--proxy-mode=nftables --conntrack-max-per-core=0 --oom-score-adj=0"
    lab.start("kube-proxy", ["kube-proxy", kubeconfig, name, *proxy.split()])
    zone = f"kubernetes cluster.local {{\nkubeconfig {os.environ['KUBECONFIG']} lab\n}}"
    Path("Corefile").write_text(f". {{\nbind {OWN_ADDRESS}\n{zone}\n}}\n")
    lab.start("coredns", [TOOLS / "coredns/bin/coredns"])
    until("the node has registered", lambda: kubelet.poll() or succeeds("kubectl", "get", "node", NODE))
    kubectl(f"wait --for=condition=Ready --timeout=120s node/{NODE}")


def add_volumes(count: int) -> None:
    own_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}]}
    for number in range(count):
        (folder := Path(f"/var/lib/volume-{number}")).mkdir()
        spec = {
            "capacity": {"storage": "50Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [own_node]}},
        }
        create(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": folder.name}, "spec": spec}
        )


def show_pods() -> None:
    print(
        kubectl("get pods --all-namespaces"),
        kubectl("get events --all-namespaces --field-selector=type=Warning"),
    )
    for log in sorted(Path("/var/log/pods").glob("*/*/*.log")):
        print(f"--- {log}", *log.read_text(errors="replace").splitlines()[-LOG_LINES_SHOWN:], sep="\n")


def url_of_api() -> str:
    """Through the Service, by the name that is in the servers' certificate."""
    address = get("service api --namespace=sandfleet")["spec"]["clusterIP"]
    Path("hosts").write_text(f"127.0.0.1 localhost\n{address} api.sandfleet.svc\n")
    run("mount", "--bind", "hosts", "/etc/hosts")
    return "https://api.sandfleet.svc:7420"


@contextmanager
def cluster(lab: Lab, images: Layout) -> Iterator[None]:
    """Its node has those images, and three volumes."""
    os.environ["PATH"] += f":{DEBIAN}/usr/bin"
    own_folders(lab)
    with own_cgroups():
        start_control_plane(lab, "--kubelet-preferred-address-types=InternalIP")
        start_controllers(lab, "*")
        options = [f"--kubeconfig={os.environ['KUBECONFIG']}", "--leader-elect=false", "--secure-port=0"]
        lab.start("kube-scheduler", ["kube-scheduler", *options])
        start_containerd(lab, images)
        start_node(lab)
        add_volumes(3)
        try:
            yield
        except BaseException:
            show_pods()
            raise


def build_images(lab: Lab) -> Layout:
    """deploy/Dockerfile's, with the binary under test."""
    with Engine(lab) as engine:
        engine.build_image(archive=lab.folder / "image.tar")
    images = Layout(lab.folder / "image.tar", lab.folder / "images")
    images.add(IMAGE)
    return images
