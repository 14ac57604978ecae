//! What a machine could do that took its file server over: no more than it can ask for. The server sees only the
//! export, is root only over the sandbox's users, and can make only the system calls of files.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use rustix::process::{DumpableBehavior, Gid, Uid, set_dumpable_behavior};
use rustix::thread::{
    CapabilitiesSecureBits, CapabilitySet, CapabilitySets, LinkNameSpaceType, move_into_link_name_space,
    set_capabilities, set_capabilities_secure_bits, set_thread_groups, set_thread_res_gid,
    set_thread_res_uid,
};
use sandfleet_images::{ID_COUNT, NOBODY};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

use crate::host_users;

const CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID);
const ALLOWED: &[libc::c_long] = &[
    libc::SYS_accept4,
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_fallocate,
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_fgetxattr,
    libc::SYS_flistxattr,
    libc::SYS_fremovexattr,
    libc::SYS_fsetxattr,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_futex,
    libc::SYS_getdents64,
    libc::SYS_getrandom,
    libc::SYS_linkat,
    libc::SYS_madvise,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_nanosleep,
    libc::SYS_openat,
    libc::SYS_openat2,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_pwritev2,
    libc::SYS_read,
    libc::SYS_readlinkat,
    libc::SYS_recvfrom,
    libc::SYS_renameat2,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_yield,
    libc::SYS_sendto,
    libc::SYS_setfsgid,
    libc::SYS_setfsuid,
    libc::SYS_statx,
    libc::SYS_symlinkat,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
    libc::SYS_write,
];

/// Call this while the host's `/proc` is in reach.
pub(super) fn create_users() -> io::Result<File> {
    host_users::create_namespace(File::open)
}

/// For good. Any other call fails with `EPERM`.
pub(super) fn enter(users: File) -> anyhow::Result<()> {
    set_thread_groups(&[])?;
    move_into_link_name_space(users.as_fd(), Some(LinkNameSpaceType::User))?;
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
    set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
    let inheritable = CapabilitySet::empty();
    set_capabilities(None, CapabilitySets { effective: CAPABILITIES, permitted: CAPABILITIES, inheritable })?;
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // The machine's kernel has applied its programs' own.
    rustix::process::umask(rustix::fs::Mode::empty());

    let only = |commands: &[u64]| -> anyhow::Result<Vec<SeccompRule>> {
        let is = |command| SeccompCondition::new(1, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, command);
        commands.iter().map(|&command| anyhow::Ok(SeccompRule::new(vec![is(command)?])?)).collect()
    };
    let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|&call| (call, Vec::new())).collect();
    #[allow(clippy::unnecessary_cast, reason = "its type depends on the libc")]
    let unread_bytes = libc::TIOCOUTQ as u64;
    rules.insert(libc::SYS_ioctl, only(&[unread_bytes])?);
    rules.insert(libc::SYS_fcntl, only(&[libc::F_GETFD as u64, libc::F_DUPFD_CLOEXEC as u64])?);
    crate::allowed_calls::allow_only(rules)
}

/// Whose new files are. A network file system also checks that user's rights.
#[derive(Default)]
pub(super) struct Caller([u32; 2]);

impl Caller {
    #[expect(unsafe_code, reason = "there is no safe form of these calls")]
    pub fn become_user(&mut self, uid: u32, gid: u32) {
        let ids = [uid, gid].map(|id| if id < ID_COUNT { id } else { NOBODY });
        if std::mem::replace(&mut self.0, ids) != ids {
            // SAFETY: the calls take no pointer.
            unsafe {
                libc::setfsgid(ids[1]);
                libc::setfsuid(ids[0]);
            }
        }
    }
}
