//! A guest's stream of messages, which ends in an error of its own if the sandbox stops under it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures::{FutureExt, StreamExt};
use sandfleet_events::{SandboxState, SandboxUid};
use sandfleet_guest_protocol::{LAST_FLAG, RpcCode, RpcError, last_message};
use sandfleet_model::SandboxRecord;
use tokio::time::{sleep, timeout};

use crate::data_plane::{END_TIMEOUT, GuestStream, stays_paused};
use crate::state::Api;

/// No lease is longer.
const LONGEST_WAIT: Duration = Duration::from_hours(365 * 24);

/// The SDKs go by the words "was not found" and "sandbox was killed or reached its end of life".
pub(super) fn why_not_running(uid: SandboxUid, sandbox: Option<&SandboxRecord>) -> String {
    let why = match sandbox.map(|sandbox| (sandbox.state(), sandbox.ending())) {
        Some((_, Some(ending))) => {
            let more = ending.message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
            format!("the sandbox was killed or reached its end of life ({}{more})", ending.reason)
        }
        Some((SandboxState::Paused, _)) => "it is paused, so connect to it first".to_owned(),
        Some((state, None)) => format!("it is {state}"),
        None => "it is paused or unknown, or the sandbox was killed or reached its end of life".to_owned(),
    };
    format!("sandbox {uid} was not found running: {why}")
}

/// Gives the reason. A frozen guest or a dead worker closes nothing, so only the log can tell.
pub(super) async fn until_it_stops(api: Arc<Api>, sandbox: Arc<SandboxRecord>) -> String {
    let has_stopped = |latest: &SandboxRecord| latest.ending().is_some() || stays_paused(latest);
    let latest = api.view.wait_for(&sandbox.receipt(false), sleep(LONGEST_WAIT), has_stopped).await;
    why_not_running(sandbox.uid, latest.as_deref().ok())
}

pub(super) fn while_it_runs(api: Arc<Api>, sandbox: Arc<SandboxRecord>, stream: GuestStream) -> Body {
    let open = (stream.into_messages(), until_it_stops(api, sandbox).boxed());
    Body::from_stream(futures::stream::unfold(Some(open), |open| async move {
        let (mut messages, mut stopped) = open?;
        let next = tokio::select! {
            biased;
            next = messages.next() => Ok(next),
            why = &mut stopped => Err(why),
        };
        let why = match next {
            Ok(None) => return None,
            Ok(Some(Ok(message))) => {
                let has_more = message[0] & LAST_FLAG == 0;
                return Some((Ok::<_, Infallible>(message), has_more.then_some((messages, stopped))));
            }
            Ok(Some(Err(error))) => timeout(END_TIMEOUT, stopped).await.unwrap_or(error.message),
            Err(why) => why,
        };
        Some((Ok(last_message(Some(RpcError::new(RpcCode::Unavailable, why)))), None))
    }))
}
