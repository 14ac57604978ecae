//! A stand-in for a host and its networks, made of namespaces that have no way to this machine's own.

use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tokio::io::AsyncWriteExt;

use crate::harness::{is_alive, processes_with};

pub const PUBLIC: &str = "203.0.113.10";
pub const OTHER_PUBLIC: &str = "198.51.100.10";
pub const PRIVATE: &str = "10.7.0.10";
pub const CARRIER: &str = "100.64.7.10";
pub const LINK_LOCAL: &str = "169.254.7.10";
pub const NAME_SERVER: &str = "192.168.7.53";
pub const HOST_PUBLIC: &str = "203.0.113.1";
pub const HOST_PRIVATE: &str = "10.7.0.1";
/// The host has it only once a test adds it.
pub const HOST_LATER: &str = "198.51.100.1";
/// Every machine echoes on it, over TCP and UDP.
pub const PORT: u16 = 7007;
/// The host's own resolver says that every name is `PUBLIC`, and `NAME_SERVER` that it is `OTHER_PUBLIC`.
const HOST_RESOLVER: &str = "127.0.0.53";
const NAMESPACE: &str = "/proc/thread-self/ns/net";

/// Runs `test` on a thread that is on the stand-in host, as is every process that it starts.
pub fn on_stand_in_host(test: impl AsyncFnOnce() + Send) {
    assert!(rustix::process::geteuid().is_root(), "the network tests make namespaces: run them as root");
    let run = || {
        unshare(UnshareFlags::NEWNET | UnshareFlags::NEWNS);
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let _machines = build();
            test().await;
        });
    };
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

#[expect(unsafe_code, reason = "there is no safe unshare")]
fn unshare(namespaces: UnshareFlags) {
    // SAFETY: only `FILES` would be unsound, and no caller gives it.
    unsafe { unshare_unsafe(namespaces) }.unwrap();
}

pub fn shell(script: &str) {
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}

fn build() -> Vec<File> {
    // The mode of `tun` is the one that distributions give it.
    shell(&format!(
        "mount --make-rprivate /; mount -t tmpfs stand-in /dev/net; mknod -m 666 /dev/net/tun c 10 200
         echo nameserver {HOST_RESOLVER} >/dev/net/resolv.conf; mount --bind /dev/net/resolv.conf /etc/resolv.conf
         ip link set lo up; ip address add {HOST_PUBLIC} dev lo; ip address add {HOST_PRIVATE} dev lo"
    ));
    [HOST_PUBLIC, HOST_PRIVATE, "127.0.0.1", HOST_RESOLVER].into_iter().for_each(echo_at);
    resolve_at(HOST_RESOLVER, PUBLIC);
    let machines: [&[&str]; 4] =
        [&[PUBLIC, OTHER_PUBLIC], &[PRIVATE, CARRIER], &[LINK_LOCAL], &[NAME_SERVER]];
    machines.into_iter().enumerate().map(|(number, addresses)| add_machine(number, addresses)).collect()
}

/// Runs `work` on another machine, where loopback leads to the host's NATS at `nats_host`.
pub fn on_machine<T>(machine: &File, nats_host: &str, work: impl FnOnce() -> T) -> T {
    let host = File::open(NAMESPACE).unwrap();
    move_into_link_name_space(machine.as_fd(), None).unwrap();
    shell("ip link set lo up");
    let (listener, nats_host) = (TcpListener::bind(("0.0.0.0", 4222)).unwrap(), nats_host.to_owned());
    let done = work();
    move_into_link_name_space(host.as_fd(), None).unwrap();
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = tokio::net::TcpStream::connect((&*nats_host, 4222)).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    done
}

/// Gives its namespace. The first four numbers are taken.
pub fn add_machine(number: usize, addresses: &[&str]) -> File {
    let (host, each) = (File::open(NAMESPACE).unwrap(), addresses.join(" "));
    unshare(UnshareFlags::NEWNET);
    let machine = File::open(NAMESPACE).unwrap();
    shell(&format!(
        "ip link add wire type veth peer name wire{number} netns /proc/{}/fd/{}; ip link set wire up
         for address in {each}; do ip address add $address dev wire; done; ip route add default dev wire",
        std::process::id(),
        host.as_raw_fd()
    ));
    addresses.iter().for_each(|address| echo_at(address));
    if addresses == [NAME_SERVER] {
        resolve_at(NAME_SERVER, OTHER_PUBLIC);
    }
    move_into_link_name_space(host.as_fd(), None).unwrap();
    shell(&format!(
        "ip link set wire{number} up; for address in {each}; do ip route add $address dev wire{number}; done"
    ));
    machine
}

pub fn echo_at(address: &str) {
    let listener = TcpListener::bind((address, PORT)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let (mut from, mut to) = socket.split();
                tokio::io::copy(&mut from, &mut to).await?;
                to.shutdown().await
            });
        }
    });
    answer_at(address, PORT, <[u8]>::to_vec);
}

fn resolve_at(address: &str, answer: &str) {
    let answer: std::net::Ipv4Addr = answer.parse().unwrap();
    answer_at(address, 53, move |query| {
        let name_end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap();
        let head = [0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4];
        [&query[..2], &head, &query[12..name_end + 5], &record, &answer.octets()].concat()
    });
}

fn answer_at(address: &str, port: u16, answer: impl Fn(&[u8]) -> Vec<u8> + Send + 'static) {
    let socket = UdpSocket::bind((address, port)).unwrap();
    socket.set_nonblocking(true).unwrap();
    let socket = tokio::net::UdpSocket::from_std(socket).unwrap();
    tokio::spawn(async move {
        let mut datagram = [0; 2048];
        while let Ok((length, sender)) = socket.recv_from(&mut datagram).await {
            socket.send_to(&answer(&datagram[..length]), sender).await.unwrap();
        }
    });
}

/// The living processes on the stand-in host whose arguments hold `text`.
pub fn host_processes_with(text: &str) -> Vec<u32> {
    let namespace_at = |path: &str| fs::metadata(path).map(|file| file.ino()).ok();
    let is_here = |pid: &u32| namespace_at(&format!("/proc/{pid}/ns/net")) == namespace_at(NAMESPACE);
    processes_with(text).into_iter().filter(is_here).filter(|pid| is_alive(*pid)).collect()
}
