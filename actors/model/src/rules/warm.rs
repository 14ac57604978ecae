//! What the Planner and a Worker both go by when they share out warm sandboxes.

use sandfleet_events::{Pin, Resources, SandboxSpec, WarmShare};

/// A warm sandbox suits claims of its files and its memory. Its CPU is set when it is given out.
pub(crate) type Kind = (Pin, u32);

pub(crate) fn kind_of(share: &WarmShare) -> Kind {
    (share.pin, share.size.memory_mib)
}

pub(crate) fn kind_for(spec: &SandboxSpec) -> Option<Kind> {
    Some((*spec.pin.as_deref()?, spec.memory_mib))
}

pub(crate) fn suits(share: &WarmShare, spec: &SandboxSpec) -> bool {
    kind_for(spec) == Some(kind_of(share))
}

/// Cuts shares down until they fit. The first ones are served first.
pub(crate) fn within_room(mut shares: Vec<WarmShare>, mut room: Resources) -> Vec<WarmShare> {
    shares.retain_mut(|share| {
        share.count = share.count.min(room.count_of(share.size));
        room = room - share.size.times(share.count);
        share.count > 0
    });
    shares
}
