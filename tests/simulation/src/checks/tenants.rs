//! Checks that nothing of one tenant reaches another, or costs it anything, and that no secret is stored.

use sandfleet_events::{ApiError, ErrorCode, Event, SandboxState, Token};
use sandfleet_model::SandboxFilter;

use crate::state::plant::Plant;
use crate::state::rules::Rule;
use crate::state::scenario::SECRET;
use crate::tally::Sight;
use crate::world::World;

impl World {
    /// All that each working token could read was made with that token.
    pub fn check_tenants(&mut self) {
        let state = self.disk.view.snapshot().show();
        for token in state.tokens.iter().filter(|token| token.tenant.is_some() && !token.held) {
            let templates = state.templates.iter().filter(|template| template.tenant == token.tenant);
            let mut seen: Vec<_> =
                templates.map(|template| ("a template", template.source.clone())).collect();
            seen.extend(self.owners_seen_by(token));
            let other = seen.into_iter().find(|(_, owner)| owner != token.id.as_str());
            self.require(
                other.is_none(),
                Rule::Tenants,
                format_args!("token {} can read {other:?}", token.id),
            );
            if self.disk.view.hidden_through(token) > 0 {
                self.tally.count(Sight::NameReused);
            }
        }
    }

    fn owners_seen_by(&self, token: &Token) -> Vec<(&'static str, String)> {
        use SandboxState::*;
        let view = &self.disk.view;
        let mut filter = SandboxFilter { tenant: token.tenant.clone(), ..SandboxFilter::default() };
        filter.query.state = vec![Pending, Starting, Running, Paused, Crashed, Ended];
        let listed = view.list_sandboxes(&filter).expect("the filter is valid").items;
        let hidden = if self.has(Plant::FeedShowsEarlierTenants) { 0 } else { view.hidden_through(token) };
        let events = self.disk.frames.iter().flat_map(|frame| frame.indexed());
        let in_feed = events.filter_map(|(index, event)| match event {
            Event::Sandbox(event) if index > hidden && Some(&event.tenant) == token.tenant.as_ref() => {
                Some(("an event", event.uid.plain()))
            }
            _ => None,
        });
        let all = listed.iter().map(|sandbox| ("a sandbox", sandbox.uid)).chain(in_feed);
        all.filter_map(|(what, uid)| Some((what, self.history.sandboxes[&uid].owner.clone()?))).collect()
    }

    /// For the answer to a renewal or a release that came during another tenant's flood.
    pub fn check_not_crowded_out(&mut self, refusal: Option<&ApiError>) {
        let is_crowded_out = refusal.is_some_and(|error| error.code == ErrorCode::Overloaded);
        self.require(
            !is_crowded_out,
            Rule::Fairness,
            format_args!("a flood cost another tenant its request: {refusal:?}"),
        );
    }

    pub fn check_has_no_secret(&mut self, what: &str, bytes: &[u8]) {
        let has_it = String::from_utf8_lossy(bytes).contains(SECRET);
        self.require(!has_it, Rule::Secrets, format_args!("{what} has an env value"));
    }
}
