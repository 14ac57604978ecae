//! Tenants that come and go under one name, and a neighbour who floods the leader.

use futures::future::join_all;
use sandfleet_events::{Claim, NewToken, PoolId, Role, TenantId, Token, Uid};
use sandfleet_model::SandboxFilter;
use serde_json::json;
use tokio::task::spawn_local;

use crate::clients::{template, use_a_sandbox};
use crate::requests::{ask, ask_as};
use crate::state::calls::Request;
use crate::world::{Shared, World, parsed};

/// Each tenant has one token, and labels its sandboxes and templates with that token's id.
pub async fn let_a_name(shared: Shared, name: TenantId) {
    let is_calm = || shared.with(|world| world.weather.is_calm);
    while !is_calm() {
        let token = shared.with(|world| world.draw_token(&name));
        let had_lost = shared.with(|world| world.restores.has_lost);
        let is_interrupted =
            |world: &mut World| world.restores.is_losing || world.restores.has_lost != had_lost;
        while !shared.with(|world| {
            is_interrupted(world) || world.weather.is_calm || world.disk.view.token(&token.id).is_ok()
        }) {
            ask(&shared, Request::CreateToken(token.clone())).await;
            shared.pause(10..=1000).await;
        }
        for _ in 0..shared.with(|world| world.one_of([1, 2, 4])) {
            if is_calm() {
                return;
            }
            let (claim, saves) = shared.with(|world| (world.draw_tenants_claim(&token), world.chance(0.2)));
            spawn_local(use_a_sandbox(shared.clone(), Some(token.clone()), claim));
            if saves {
                let mut own = template(token.id.as_str(), 0, &PoolId::default());
                own.tenant = Some(name.clone());
                own.created_at = shared.with(|world| world.disk.view.position().head.at);
                ask_as(&shared, Some(token.clone()), Request::Save(own)).await;
            }
            shared.pause(0..=8000).await;
        }
        if !evict(&shared, &name).await {
            return;
        }
    }
}

/// False if the name may have sandboxes that a lost log had, and the backup knows nothing of their tenant.
async fn evict(shared: &Shared, name: &TenantId) -> bool {
    let has_lost = || shared.with(|world| world.restores.has_lost);
    let mut is_known_to_exist = None;
    while !shared.with(|world| world.weather.is_calm) {
        if shared.with(|world| world.restores.is_losing) {
            shared.pause(500..=500).await;
            continue;
        }
        if shared.with(|world| world.disk.view.tenant(name).is_err()) {
            return is_known_to_exist == Some(has_lost());
        }
        is_known_to_exist = Some(has_lost());
        // It is asked first, so that it meets everything that must stop it.
        if ask(shared, Request::DeleteTenant(name.clone())).await.is_some_and(|answer| answer.is_ok()) {
            return true;
        }
        let steps = shared.with(|world| world.steps_to_evict(name));
        join_all(steps.into_iter().map(|step| ask(shared, step))).await;
        shared.pause(10..=1500).await;
    }
    false
}

impl World {
    fn draw_token(&mut self, name: &TenantId) -> Token {
        let mut request = NewToken::new(Role::Tenant);
        request.tenant = Some(name.clone());
        self.history.tokens_ever += 1;
        let made_at = self.disk.view.position().head.at;
        request.validate(Uid(self.history.tokens_ever).into(), made_at).expect("the request is valid")
    }

    /// From few ids, so that a tenant's requests name those of the next.
    fn draw_tenants_claim(&mut self, token: &Token) -> Claim {
        parsed(json!({
            "id": self.one_of(["a", "b", "c"]),
            "labels": {"owner": token.id},
            "ttl_seconds": self.one_of([8, 45, 900]),
        }))
    }

    /// Tokens first, and the rest only once those are gone.
    fn steps_to_evict(&self, name: &TenantId) -> Vec<Request> {
        let state = self.disk.view.snapshot().show();
        let tokens = state.tokens.iter().filter(|token| token.tenant.as_ref() == Some(name));
        let mut steps: Vec<_> = tokens.map(|token| Request::Revoke(token.id.clone())).collect();
        if steps.is_empty() {
            let templates = state.templates.iter().filter(|template| template.tenant.as_ref() == Some(name));
            steps.extend(templates.map(|template| Request::DeleteTemplate(template.key())));
            let filter = SandboxFilter { tenant: Some(name.clone()), ..SandboxFilter::default() };
            steps.extend(self.disk.view.live_keys(&filter).into_iter().map(Request::Release));
        }
        steps
    }
}
