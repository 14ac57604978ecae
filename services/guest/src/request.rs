//! Reads what a call asks for.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::HeaderMap;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, AsHeaderName};
use sandfleet_guest_protocol::{
    CALL_ID_HEADER, KEEPALIVE_HEADER, MAX_ID_BYTES, MAX_REQUEST_BYTES, Messages, OFFSET_HEADER, RpcError,
    TIMEOUT_HEADER,
};
use serde::Deserialize;
use serde::de::DeserializeOwned;

pub(crate) type Request = hyper::Request<Incoming>;

const DEFAULT_KEEPALIVE: Duration = Duration::from_secs(90);
/// Most clients read no answer until they have sent everything, so a refused body is read for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Empty if the header is absent.
pub(crate) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().trim()
}

pub(crate) async fn drain(mut body: Incoming) {
    let _ =
        tokio::time::timeout(DRAIN_TIMEOUT, async { while let Some(Ok(_)) = body.frame().await {} }).await;
}

pub(crate) fn check_id(field: &str, id: Option<&str>) -> Result<(), RpcError> {
    match id.map(str::len) {
        None | Some(1..=MAX_ID_BYTES) => Ok(()),
        Some(length) => {
            Err(RpcError::invalid(format!("{field}: has {length} bytes: send 1 to {MAX_ID_BYTES}")))
        }
    }
}

/// An RPC whose request is one message.
pub(crate) struct Call {
    headers: HeaderMap,
    body: Bytes,
}

impl Call {
    pub async fn read(request: Request) -> Result<Self, RpcError> {
        let (head, mut body) = request.into_parts();
        match Limited::new(&mut body, MAX_REQUEST_BYTES).collect().await {
            Ok(whole) => Ok(Self { headers: head.headers, body: whole.to_bytes() }),
            Err(error) if error.is::<LengthLimitError>() => {
                drain(body).await;
                Err(RpcError::invalid(format!(
                    "the request is over {} MiB: send it in parts",
                    MAX_REQUEST_BYTES >> 20
                )))
            }
            Err(error) => Err(RpcError::invalid(format!("the request is cut short: {error}"))),
        }
    }

    pub fn json<T: DeserializeOwned>(&self) -> Result<T, RpcError> {
        serde_json::from_slice(&self.body)
            .map_err(|error| RpcError::invalid(format!("the request's JSON cannot be read: {error}")))
    }

    pub async fn enveloped<T: DeserializeOwned>(&self) -> Result<T, RpcError> {
        let message = Messages::new(Full::new(self.body.clone()), MAX_REQUEST_BYTES).next().await?;
        message.ok_or_else(|| RpcError::invalid("the request is empty: send one message"))
    }

    /// The id that makes the call safe to send again.
    pub fn id(&self) -> Result<Option<String>, RpcError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identified {
            call_id: Option<String>,
        }
        match self.json::<Identified>()?.call_id {
            Some(id) => check_id("callId", Some(&id)).map(|()| Some(id)),
            None => self.id_in_header(),
        }
    }

    pub fn id_in_header(&self) -> Result<Option<String>, RpcError> {
        let id = Some(header(&self.headers, CALL_ID_HEADER)).filter(|id| !id.is_empty());
        check_id(CALL_ID_HEADER, id).map(|()| id.map(str::to_owned))
    }

    pub fn offset(&self) -> Result<u64, RpcError> {
        Ok(self.positive(OFFSET_HEADER)?.unwrap_or(0))
    }

    /// The name in Basic authorization. Its password means nothing.
    pub fn user_name(&self) -> Result<Option<String>, RpcError> {
        let (scheme, encoded) = header(&self.headers, AUTHORIZATION).split_once(' ').unwrap_or_default();
        if !scheme.eq_ignore_ascii_case("basic") {
            return Ok(None);
        }
        let pair = BASE64_STANDARD.decode(encoded.trim()).ok().and_then(|pair| String::from_utf8(pair).ok());
        let pair =
            pair.ok_or_else(|| RpcError::invalid("authorization: must be Basic, then `NAME:` in base64"))?;
        // With no password, the name may have a group after a colon.
        Ok(pair.strip_suffix(':').or_else(|| pair.split(':').next()).map(str::to_owned))
    }

    pub fn time_limit(&self) -> Result<Option<Duration>, RpcError> {
        Ok(self.positive(TIMEOUT_HEADER)?.map(Duration::from_millis))
    }

    pub fn keepalive(&self) -> Result<Duration, RpcError> {
        Ok(self.positive(KEEPALIVE_HEADER)?.map_or(DEFAULT_KEEPALIVE, Duration::from_secs))
    }

    /// None if the header is absent or 0.
    fn positive(&self, name: &str) -> Result<Option<u64>, RpcError> {
        match header(&self.headers, name) {
            "" => Ok(None),
            text => match text.parse() {
                Ok(number) => Ok(Some(number).filter(|&number| number > 0)),
                Err(_) => Err(RpcError::invalid(format!("{name}: must be a whole number, not {text:?}"))),
            },
        }
    }
}
