//! Holds a helper of the agent's to a list of system calls.

use std::collections::BTreeMap;

use anyhow::Context;
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};

/// For good. A call with no rule is always allowed, and one that is not listed fails with `EPERM`.
pub(crate) fn allow_only(rules: BTreeMap<i64, Vec<SeccompRule>>) -> anyhow::Result<()> {
    let architecture =
        std::env::consts::ARCH.try_into().context("there is no seccomp filter for this architecture")?;
    let refusal = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let program: BpfProgram =
        SeccompFilter::new(rules, refusal, SeccompAction::Allow, architecture)?.try_into()?;
    Ok(seccompiler::apply_filter(&program)?)
}
