//! A sandbox whose egress has been changed. Its spec has the present lists, so that all who read a spec follow them.

use std::borrow::Cow;
use std::sync::Arc;

use sandfleet_events::{Egress, EgressStatus, Fields, SandboxChange, SandboxSpec, Timestamp};

use super::sandbox::{ChangedEgress, SandboxRecord};

impl SandboxRecord {
    /// Folds an `EgressChanged`.
    pub(super) fn change_egress(&mut self, egress: Option<Box<Egress>>, changed_at: Timestamp) {
        let before = std::mem::replace(&mut Arc::make_mut(&mut self.spec).egress, egress);
        let claimed = self.changed_egress.take().map_or(before, |earlier| earlier.claimed);
        let is_confirmed = self.as_bound().is_none();
        self.changed_egress = Some(Box::new(ChangedEgress { claimed, changed_at, is_confirmed }));
    }

    /// A new binding confirms the lists too, since the order that starts it has them.
    pub(super) fn confirm_egress(&mut self) {
        self.changed_egress.iter_mut().for_each(|changed| changed.is_confirmed = true);
    }

    /// An ended sandbox is kept only for the repeats of its claim.
    pub(super) fn forget_egress_changes(&mut self) {
        if let Some(changed) = self.changed_egress.take() {
            Arc::make_mut(&mut self.spec).egress = changed.claimed;
        }
    }

    /// `MIN` if the lists are the claim's.
    pub fn egress_changed_at(&self) -> Timestamp {
        self.changed_egress.as_ref().map_or(Timestamp::MIN, |changed| changed.changed_at)
    }

    /// Whether the sandbox cannot run under any earlier lists.
    pub fn is_egress_confirmed(&self) -> bool {
        self.as_bound().is_none() || self.changed_egress.as_ref().is_none_or(|changed| changed.is_confirmed)
    }

    /// None if these are its lists already.
    pub(crate) fn egress_changed(
        &self,
        egress: &Option<Box<Egress>>,
        now: Timestamp,
    ) -> Option<SandboxChange> {
        let next = Timestamp::from_millis(self.egress_changed_at().as_millis() + 1);
        (*egress != self.spec.egress)
            .then(|| SandboxChange::EgressChanged { egress: egress.clone(), changed_at: now.max(next) })
    }

    /// What a repeat of its claim must ask for.
    pub(crate) fn claimed_spec(&self) -> Cow<'_, SandboxSpec> {
        let mut spec = Cow::Borrowed(&*self.spec);
        if let Some(changed) = &self.changed_egress {
            spec.to_mut().egress.clone_from(&changed.claimed);
        }
        spec
    }

    /// Without the encrypted values of headers.
    pub(super) fn shown_spec(&self) -> Arc<SandboxSpec> {
        let mut spec = Arc::clone(&self.spec);
        if spec.egress.iter().flat_map(|egress| &egress.headers).any(|header| header.encrypted.is_some()) {
            let headers = Arc::make_mut(&mut spec).egress.iter_mut().flat_map(|egress| &mut egress.headers);
            headers.for_each(|header| header.encrypted = None);
        }
        spec
    }

    /// With nothing of what was refused, which only its agent knows.
    pub fn show_egress(&self) -> EgressStatus {
        let egress = self.shown_spec().egress.as_deref().cloned().unwrap_or_default();
        Fields::<EgressStatus> {
            allow: egress.allowed(),
            deny: egress.denied(),
            headers: egress.headers,
            confirmed: self.is_egress_confirmed(),
            refused: None,
        }
        .into()
    }
}
