//! What the leader tells metrics and its log of each committed frame.

use sandfleet_events::frame::Frame;
use sandfleet_events::{Event, RequestId, SandboxChange, SandboxEvent};
use sandfleet_model::View;

use crate::metrics::ACTIVITY;

pub(super) fn note(frame: &Frame, view: &View) {
    for (index, event) in frame.indexed() {
        let Event::Sandbox(about) = event else {
            ACTIVITY.note_event(event, frame.at, None);
            continue;
        };
        let (claimed_at, request_id) = view.origin_of(about).unzip();
        ACTIVITY.note_event(event, frame.at, claimed_at);
        log(index, event.kind(), about, request_id.flatten());
    }
}

/// A line for every claim would cost a good part of the claim rate, so those without a request id need `debug`.
fn log(index: u64, kind: &str, event: &SandboxEvent, request_id: Option<RequestId>) {
    macro_rules! line {
        ($level:ident, $request_id:expr) => {
            tracing::$level!(
                request_id = %$request_id,
                sandbox = %event.sandbox,
                tenant = %event.tenant,
                uid = %event.uid,
                worker = event.worker.as_ref().map(|worker| worker.as_str()),
                reason = event.change.ending().map(|ending| <&str>::from(ending.reason)),
                index,
                "{kind}"
            )
        };
    }
    match request_id {
        _ if matches!(event.change, SandboxChange::LeaseConfirmed { .. }) => {}
        Some(request_id) => line!(info, request_id),
        None => line!(debug, event.uid),
    }
}
