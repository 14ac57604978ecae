//! System calls that no sandbox may make: those that reach past its namespaces, or deep into the kernel.

use std::collections::BTreeMap;

use anyhow::Context;
use oci_spec::OciSpecError;
use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompArgBuilder, LinuxSeccompBuilder,
    LinuxSeccompOperator, LinuxSyscall, LinuxSyscallBuilder,
};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

/// bubblewrap takes numbers, and runc names.
macro_rules! calls {
    ($($call:ident),*) => { [$((stringify!($call), libc::$call)),*] };
}

const REFUSED: [(&str, libc::c_long); 32] = calls![
    SYS_acct,
    SYS_add_key,
    SYS_bpf,
    SYS_chroot,
    SYS_delete_module,
    SYS_finit_module,
    SYS_fsconfig,
    SYS_fsmount,
    SYS_fsopen,
    SYS_fspick,
    SYS_init_module,
    SYS_io_uring_enter,
    SYS_io_uring_register,
    SYS_io_uring_setup,
    SYS_kexec_load,
    SYS_keyctl,
    SYS_mount,
    SYS_mount_setattr,
    SYS_move_mount,
    SYS_open_by_handle_at,
    SYS_open_tree,
    SYS_perf_event_open,
    SYS_pivot_root,
    SYS_quotactl,
    SYS_reboot,
    SYS_request_key,
    SYS_setns,
    SYS_swapon,
    SYS_syslog,
    SYS_umount2,
    SYS_unshare,
    SYS_userfaultfd
];
/// Other families, such as vsock, are not confined by a network namespace.
const SOCKET_FAMILIES: [libc::c_int; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
/// On x86-64 every call has a second number, for the x32 ABI.
const X32_BIT: i64 = 0x4000_0000;

/// The filter, as bubblewrap reads it. A call from another architecture kills its process.
pub(super) fn program() -> anyhow::Result<Vec<u8>> {
    let is_not = |family| SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Ne, family as u64);
    let other_family = SeccompRule::new(SOCKET_FAMILIES.into_iter().map(is_not).collect::<Result<_, _>>()?)?;
    let native = REFUSED
        .into_iter()
        .map(|(_, call)| (call, Vec::new()))
        .chain([libc::SYS_socket, libc::SYS_socketpair].map(|call| (call, vec![other_family.clone()])));
    let rules: BTreeMap<_, _> =
        native.flat_map(|(call, rules)| [(call | X32_BIT, Vec::new()), (call, rules)]).collect();

    let architecture =
        std::env::consts::ARCH.try_into().context("there is no seccomp filter for this architecture")?;
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let program: BpfProgram =
        SeccompFilter::new(rules, SeccompAction::Allow, refusal, architecture)?.try_into()?;
    let instructions = program
        .iter()
        .map(|step| [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat());
    Ok(instructions.flatten().collect())
}

/// The same for runc, which must also keep a sandbox from making user namespaces, as bubblewrap does by itself.
pub(super) fn profile() -> Result<LinuxSeccomp, OciSpecError> {
    let makes_user_namespace = first_argument(LinuxSeccompOperator::ScmpCmpMaskedEq, libc::CLONE_NEWUSER)?;
    let mut rules = vec![
        refusal(&REFUSED.map(|(name, _)| name.trim_start_matches("SYS_")), libc::EPERM, None)?,
        refusal(&["clone"], libc::EPERM, Some(makes_user_namespace))?,
        // A filter cannot read the flags of `clone3`. On this error a libc falls back to `clone`.
        refusal(&["clone3"], libc::ENOSYS, None)?,
        // CRIU restores no protection key, and Node.js aborts when it next uses one. A CPU without them answers so.
        refusal(&["pkey_alloc"], libc::ENOSPC, None)?,
    ];
    // A rule can test an argument only once.
    let last = SOCKET_FAMILIES.into_iter().max().unwrap_or_default();
    let between = (0..last).filter(|family| !SOCKET_FAMILIES.contains(family));
    let between = between.map(|family| first_argument(LinuxSeccompOperator::ScmpCmpEq, family));
    for test in between.chain([first_argument(LinuxSeccompOperator::ScmpCmpGt, last)]) {
        rules.push(refusal(&["socket", "socketpair"], libc::EPERM, Some(test?))?);
    }
    LinuxSeccompBuilder::default().default_action(LinuxSeccompAction::ScmpActAllow).syscalls(rules).build()
}

fn refusal(
    calls: &[&str],
    error: libc::c_int,
    test: Option<LinuxSeccompArg>,
) -> Result<LinuxSyscall, OciSpecError> {
    LinuxSyscallBuilder::default()
        .names(calls.iter().copied().map(str::to_owned).collect::<Vec<_>>())
        .action(LinuxSeccompAction::ScmpActErrno)
        .errno_ret(error.cast_unsigned())
        .args(Vec::from_iter(test))
        .build()
}

fn first_argument(
    operator: LinuxSeccompOperator,
    value: libc::c_int,
) -> Result<LinuxSeccompArg, OciSpecError> {
    let value = value.cast_unsigned();
    LinuxSeccompArgBuilder::default().op(operator).value(value).value_two(value).build()
}
