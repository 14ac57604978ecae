//! What a check finds.

/// An error states the rule that is broken.
pub(super) type Verdict = Result<(), &'static str>;

pub(super) fn require(holds: bool, rule: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(rule) }
}
