//! What clients and operators ask, and how a server answers. It models `services/server/src/api`.

use std::time::Duration;

use sandfleet_actors::Fleet;
use sandfleet_events::{Digest, ErrorCode, TenantId, Token};
use sandfleet_model::{Caller, Control, LeaseChange, Receipt};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::flood::flood;
use crate::seat::Seat;
use crate::state::calls::{Answer, Call, Request};
use crate::state::plant::Plant;
use crate::state::rules::Rule;
use crate::state::scenario::scaled_pool;
use crate::state::servers::Mail;
use crate::weather::Fault;
use crate::world::Shared;

const CONFIRM_TIMEOUT: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

pub fn tenant_of(token: Option<&Token>) -> TenantId {
    token.and_then(|token| token.tenant.clone()).unwrap_or_default()
}

/// None if no answer came, so that it may or may not have taken effect.
pub async fn ask(shared: &Shared, request: Request) -> Option<Answer> {
    ask_as(shared, None, request).await
}

pub async fn ask_as(shared: &Shared, token: Option<Token>, request: Request) -> Option<Answer> {
    let (answers, mut answered) = mpsc::unbounded_channel();
    shared.with(|world| {
        world.wishes.note(&request);
        world.carry(format_args!("client"), Call { request, token, answers }, |world, call| {
            let offices = world.open_offices();
            world
                .pick(&offices)
                .into_iter()
                .for_each(|office| world.post(office, Mail::Call(Box::new(call.clone()))));
        });
    });
    timeout(ANSWER_TIMEOUT, answered.recv()).await.ok().flatten()
}

pub async fn serve(seat: Seat, mut fleet: Fleet, Call { request, token, answers }: Call) {
    if let Some(Token { id, .. }) = &token {
        if !seat.view.token(id).is_ok_and(|known| !known.held) {
            return;
        }
        // Its body comes long after its token was checked.
        if seat.shared.with(|world| world.strikes(Fault::RequestStalled)) {
            seat.shared.pause(0..=25_000).await;
        }
        if !seat.shared.with(|world| world.has(Plant::TokenIsCheckedOnlyOnce)) {
            fleet = fleet.on_behalf_of(Caller { token: Some(id.clone()), ..Caller::default() });
        }
    }
    let tenant = tenant_of(token.as_ref());
    let is_flooded = match &request {
        Request::Release(key) | Request::Change(key, LeaseChange::Renew(_) | LeaseChange::Pause { .. })
            if seat.shared.with(|world| world.strikes(Fault::TenantFlooded)) =>
        {
            flood(&seat.shared, &fleet, &key.tenant);
            true
        }
        _ => false,
    };
    let was_deposed = seat.shared.with(|world| world.offices[seat.office].term < Some(world.history.term));
    let answer = carry_out(&seat, &fleet, tenant, request).await;
    if is_flooded {
        seat.shared.with(|world| world.check_not_crowded_out(answer.as_ref().err()));
    }
    if answer.as_ref().is_err_and(|error| error.code == ErrorCode::NoLeader) {
        return;
    }
    // A refusal at the door shows no state, and so needs no proof of leadership.
    let was_deposed = was_deposed && !answer.as_ref().is_err_and(|error| error.code == ErrorCode::Overloaded);
    seat.shared.with(|world| {
        let office = seat.office;
        world.require(
            !was_deposed,
            Rule::OneWriter,
            format_args!("deposed office {office} answered {answer:?}"),
        );
        world.carry(format_args!("office {office} answers"), answer, move |_, answer| {
            drop(answers.send(answer))
        });
    });
}

async fn carry_out(seat: &Seat, fleet: &Fleet, tenant: TenantId, request: Request) -> Answer {
    let shared = &seat.shared;
    let control = async |control| fleet.control(control).await.map(|()| None);
    let acknowledge = |receipt: Receipt| {
        shared.with(|world| world.check_receipt(&receipt));
        Some(receipt)
    };
    Ok(match request {
        Request::Claim(mut claim) => {
            claim.id.take_if(|_| shared.with(|world| world.has(Plant::ClaimsLoseTheirIds)));
            let receipt = fleet.claim(tenant, claim.validate()?).await?;
            shared.with(|world| world.count_claim(&receipt));
            acknowledge(receipt)
        }
        Request::Queue(claim) => {
            fleet.claim_or_record_refusal(tenant, claim.id.clone(), claim.validate()).await?;
            None
        }
        Request::Release(key) => acknowledge(fleet.release(key).await?),
        Request::Change(key, change) => {
            let receipt = fleet.change_lease(key, change).await?;
            acknowledge(receipt.clone());
            let waiting = seat.view.wait_for(&receipt, sleep(CONFIRM_TIMEOUT), |sandbox| {
                sandbox.has_confirmed(&receipt) || sandbox.ending().is_some()
            });
            if waiting
                .await
                .is_ok_and(|sandbox| sandbox.ending().is_none() && sandbox.has_confirmed(&receipt))
            {
                shared.with(|world| world.check_renewal_holds(&receipt));
            }
            Some(receipt)
        }
        Request::Egress(key, egress) => {
            let receipt = fleet.change_egress(key, egress.validate()?).await?;
            acknowledge(receipt.clone());
            let waiting = seat.view.wait_for(&receipt, sleep(CONFIRM_TIMEOUT), |it| it.is_egress_confirmed());
            if let Some(sandbox) = waiting.await.ok().filter(|sandbox| sandbox.is_egress_confirmed()) {
                shared.with(|world| world.check_egress_holds(&sandbox));
            }
            Some(receipt)
        }
        Request::Move(key, to) => acknowledge(fleet.move_sandbox(key, to).await?),
        Request::Operate(id, operation) => {
            let worker = fleet.operate(id, operation).await?;
            shared.with(|world| world.check_shown(&worker));
            None
        }
        Request::Save(template) => control(Control::SaveTemplate(template)).await?,
        Request::Schedule(changes) => control(Control::ConfigureScheduler { changes, cas: None }).await?,
        Request::CreateToken(token) => {
            let digest = Digest::of_token(token.id.as_str());
            control(Control::CreateToken { token, digest }).await?
        }
        Request::Revoke(token) => control(Control::RevokeToken(token)).await?,
        Request::DeleteTemplate(key) => control(Control::DeleteTemplate(key)).await?,
        Request::DeleteTenant(name) => control(Control::DeleteTenant(name)).await?,
        Request::Approve(approval) => control(Control::Approve(approval)).await?,
        Request::Roll => fleet.roll(scaled_pool()).await.map(|_| None)?,
    })
}
