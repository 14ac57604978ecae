//! A request's way through admission: it is let in or refused, waits for its turn, and holds its share until its
//! answer has been read.

use std::sync::{Arc, OnceLock};

use axum::body::{Body, HttpBody};
use axum::http::header::CONNECTION;
use axum::http::{HeaderValue, Request, StatusCode};
use axum::response::Response;
use percent_encoding::percent_decode_str;
use sandfleet_actors::{Party, Share};
use sandfleet_events::{ApiError, MAX_MESSAGE_BYTES, SandboxId};

use super::bodies::{Download, SLICE_BYTES, Upload};
use super::connections::{Busy, Connection, Stage};
use super::file_size::check_file_fits;
use super::lanes::{BodyKind, Class};
use super::paths::is_for_leader;
use super::peer::{Origin, Peer};
use super::request::{discard, may_name_region};
use crate::admission::{Queue, REQUEST_BYTES};
use crate::lane::Lane;
use crate::state::Api;

/// A request that is passed on has a tunnel, with its buffers, on two servers.
const FORWARDED_BYTES: usize = 16 << 10;
const UNVERIFIED_BYTES: usize = 64 << 10;
/// A tenant at its `max_connections` gets one more for renewals and releases for each so many.
const LEASE_CONNECTIONS_PER: u64 = 8;

/// Marks an answer that refuses a request as one too many.
#[derive(Clone)]
pub(super) struct RefusedParty(pub Party, pub Lane);

pub(super) struct Permit {
    api: Arc<Api>,
    connection: Option<Arc<Connection>>,
    busy: Option<Busy>,
    /// Puts a refusal in the form that the caller expects.
    refuse: fn(ApiError) -> Response,
    /// Whether the answer may be withheld, since the request changed nothing.
    is_read: bool,
    grant: Option<Grant>,
    refused: Option<Box<(RefusedParty, Response)>>,
    upload_fault: Option<Arc<OnceLock<ApiError>>>,
}

struct Grant {
    party: Party,
    class: Class,
    share: Arc<Share>,
}

async fn pace(api: &Api, refused: RefusedParty, mut refusal: Response) -> Response {
    api.admission.pace_refusal(&refused.0).await;
    refusal.extensions_mut().insert(refused);
    refusal
}

impl Permit {
    /// The request counts as a stranger's until [`Self::admit`] is called.
    pub fn new<B>(
        api: &Arc<Api>,
        peer: &Peer,
        request: &Request<B>,
        refuse: fn(ApiError) -> Response,
    ) -> Self {
        Self {
            api: Arc::clone(api),
            busy: peer.connection.as_deref().map(Connection::begin_request),
            connection: peer.connection.clone(),
            refuse,
            is_read: request.method().is_safe(),
            grant: None,
            refused: None,
            upload_fault: None,
        }
    }

    /// If the request is refused, [`Self::answer`] says so.
    pub fn admit(&mut self, party: Party, mut class: Class, origin: Origin, request: &mut Request<Body>) {
        if origin == Origin::Client && may_name_region(request.uri()) {
            class.queue = class.queue.filter(|_| class.lane != Lane::Unverified).map(|_| Queue::Regions);
        }
        let has_connection = self.count_connection(&party, class.lane);
        let closes = has_connection.is_err();
        let checked = has_connection.and_then(|()| check_file_fits(&self.api, &party, request));
        match checked.and_then(|()| self.take_share(&party, class, origin, request)) {
            Ok(share) => {
                let grant = Grant { party, class, share: Arc::new(share) };
                self.watch_upload(&grant, request);
                self.grant = Some(grant);
            }
            Err(refusal) => {
                discard(std::mem::take(request.body_mut()));
                let mut response = (self.refuse)(refusal);
                response
                    .headers_mut()
                    .extend(closes.then(|| (CONNECTION, HeaderValue::from_static("close"))));
                self.refused = Some(Box::new((RefusedParty(party, class.lane), response)));
            }
        }
    }

    fn count_connection(&self, party: &Party, lane: Lane) -> Result<(), ApiError> {
        let Some(connection) = self.connection.as_ref().filter(|_| lane != Lane::Unverified) else {
            return Ok(());
        };
        let limit = || match party {
            Party::Tenant(tenant) => self.api.view.limits_of(tenant)?.max_connections,
            _ => None,
        };
        let reserve =
            |limit: u64| if lane == Lane::Leases { limit.div_ceil(LEASE_CONNECTIONS_PER) } else { 0 };
        if connection.identify(party, || limit().map(|limit| limit.saturating_add(reserve(limit)))) {
            return Ok(());
        }
        let message = format!(
            "{party} is at its max_connections of {}, and all are in use: try again, or have it raised",
            limit().unwrap_or_default()
        );
        Err(self.api.admission.refuse(lane, message))
    }

    fn take_share(
        &self,
        party: &Party,
        class: Class,
        origin: Origin,
        request: &Request<Body>,
    ) -> Result<Share, ApiError> {
        let is_forwarded = origin != Origin::Client
            || may_name_region(request.uri())
            || !self.api.is_leader() && is_for_leader(request, &self.api.view);
        let overhead = match class.lane {
            Lane::Unverified => UNVERIFIED_BYTES,
            _ if is_forwarded => FORWARDED_BYTES,
            _ => REQUEST_BYTES,
        };
        // A body that is too large is refused unread, and so takes nothing.
        let declared = usize::try_from(request.body().size_hint().lower()).ok();
        let kept = declared.filter(|&length| class.body == BodyKind::Whole && length <= MAX_MESSAGE_BYTES);
        let sandbox = || {
            let id = request.uri().path().split_once("/sandboxes/")?.1.split('/').next()?;
            percent_decode_str(id).decode_utf8_lossy().parse::<SandboxId>().ok()
        };
        let changed = (class.lane == Lane::Leases).then(sandbox).flatten();
        let answer = changed.map_or(0, |id| self.api.admission.answer_bytes(party, id));
        self.api.admission.admit(party, class.lane, overhead + answer, kept.unwrap_or(0))
    }

    fn watch_upload(&mut self, grant: &Grant, request: &mut Request<Body>) {
        let body = request.body();
        let has_length = request.body().size_hint().exact().is_some();
        let is_charged = match (grant.class.body, has_length) {
            _ if body.is_end_stream() => return,
            // `read_bytes` gives the one a time limit, and the other has none.
            (BodyKind::Whole, true) | (BodyKind::Duplex, false) => return,
            (kind, _) => kind == BodyKind::Whole,
        };
        let api = Arc::clone(&self.api);
        let party = grant.party.clone();
        let lane = grant.class.lane;
        let share = Arc::downgrade(&grant.share);
        let mut room = if is_charged { MAX_MESSAGE_BYTES } else { 0 };
        let charge = move |length: usize| {
            let kept = length.min(room);
            room -= kept;
            share
                .upgrade()
                .filter(|_| kept > 0)
                .map_or(Ok(()), |share| api.admission.admit_more(&party, lane, &share, kept))
        };
        let fault = self.upload_fault.insert(Arc::default());
        *request.body_mut() = Body::new(Upload::new(std::mem::take(request.body_mut()), fault, charge));
    }

    /// `answering` must do nothing until it is polled.
    pub async fn answer(mut self, answering: impl Future<Output = Response>) -> Response {
        if let Some(refused) = self.refused.take() {
            let (party, response) = *refused;
            return Box::pin(pace(&self.api, party, response)).await;
        }
        let mut turn = None;
        if let Some(Grant { party, class: Class { lane, queue: Some(queue), .. }, .. }) = &self.grant {
            match Box::pin(self.api.admission.wait_for_turn(party, *lane, *queue)).await {
                Ok(granted) => turn = Some(granted),
                Err(refusal) => return (self.refuse)(refusal),
            }
        }
        let mut response = answering.await;
        let is_refused = response.status() == StatusCode::TOO_MANY_REQUESTS;
        if is_refused && let Some(grant) = &self.grant {
            response =
                Box::pin(pace(&self.api, RefusedParty(grant.party.clone(), grant.class.lane), response))
                    .await;
        }
        let response = self.hold_until_read(response);
        drop(turn);
        response
    }

    fn hold_until_read(self, response: Response) -> Response {
        let Self { api, connection, busy, refuse, is_read, grant, upload_fault, .. } = self;
        let fault = upload_fault.and_then(|fault| fault.get().cloned());
        let response = fault.filter(|_| !response.status().is_success()).map_or(response, refuse);
        let set_streaming = |is_streaming| connection.as_ref().inspect(|own| own.set_streaming(is_streaming));
        if response.body().size_hint().exact().is_some_and(|length| length <= SLICE_BYTES as u64) {
            if let Some(connection) = set_streaming(false)
                && response.status() == StatusCode::SWITCHING_PROTOCOLS
            {
                connection.upgrade();
            }
            return response;
        }
        let (head, body) = response.into_parts();
        let mut download = Download::new(body);
        let whole_length = download.whole_length();
        set_streaming(whole_length.is_none());
        let download = match (whole_length, grant) {
            (None, _) => download.holding(None, busy),
            (Some(length), Some(Grant { party, class, share })) => {
                if !is_read {
                    share.overdraw_to(length);
                } else if !share.try_grow(length) {
                    return refuse(api.admission.refuse_for_memory(&party, class.lane));
                }
                download.holding(Some(share), busy)
            }
            // A stranger that does not read is not busy, and so can be evicted.
            (Some(_), None) => {
                connection.iter().for_each(|connection| connection.advance(Stage::Bulky));
                download
            }
        };
        Response::from_parts(head, Body::new(download))
    }
}
