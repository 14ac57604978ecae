//! What the proxy may still ask of the kernel once it runs: memory, time, chance, and sockets of IPv4.

use std::collections::BTreeMap;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

const MAX_DESCRIPTORS: u64 = 4096;
const ALLOWED: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_bind,
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_connect,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fcntl,
    libc::SYS_futex,
    libc::SYS_getpeername,
    libc::SYS_getrandom,
    libc::SYS_getsockname,
    libc::SYS_getsockopt,
    libc::SYS_madvise,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_pwrite64,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_yield,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_setsockopt,
    libc::SYS_shutdown,
    libc::SYS_write,
    libc::SYS_writev,
];

/// For good. Any other call fails with `EPERM`.
pub(super) fn enter() -> anyhow::Result<()> {
    let most = Some(MAX_DESCRIPTORS.min(getrlimit(Resource::Nofile).maximum.unwrap_or(MAX_DESCRIPTORS)));
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    filter_calls()
}

fn filter_calls() -> anyhow::Result<()> {
    let is_ipv4 = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, libc::AF_INET as u64)?;
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    rules.insert(libc::SYS_socket, vec![SeccompRule::new(vec![is_ipv4])?]);
    crate::allowed_calls::allow_only(rules)
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::net::UdpSocket;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    #[test]
    fn a_confined_thread_has_sockets_of_ipv4_and_no_other_way_to_the_host() {
        let confined = std::thread::spawn(|| {
            super::filter_calls().unwrap();
            [
                UdpSocket::bind("127.0.0.1:0").is_ok(),
                UnixDatagram::unbound().is_ok(),
                File::open("/dev/null").is_ok(),
                Command::new("true").status().is_ok(),
            ]
        });
        assert_eq!(confined.join().unwrap(), [true, false, false, false]);
    }
}
