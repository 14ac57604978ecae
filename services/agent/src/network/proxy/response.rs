//! The responses that a sandbox gets through the proxy: a host's, as it is or with secrets masked, or the proxy's own.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use futures::stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::ext::ReasonPhrase;
use hyper::header::{
    CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue, TRANSFER_ENCODING,
};
use hyper::{HeaderMap, Response, StatusCode};

use super::mask::Masker;

pub(super) type Body = UnsyncBoxBody<Bytes, io::Error>;

/// So many compressed bytes become at most about 512 KiB.
const DECODED_AT_ONCE: usize = 512;

pub(super) fn as_it_is(response: Response<Incoming>) -> Response<Body> {
    response.map(|body| body.map_err(io::Error::other).boxed_unsync())
}

pub(super) fn bad_gateway(why: &io::Error) -> Response<Body> {
    let text = Bytes::from(format!("The sandbox's uplink cannot carry this request: {why}\n"));
    let mut response = Response::new(Full::new(text).map_err(io::Error::other).boxed_unsync());
    *response.status_mut() = StatusCode::BAD_GATEWAY;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    response
}

/// None if the body has an encoding that the proxy cannot undo.
pub(super) fn masked(mut response: Response<Incoming>, masker: Masker) -> Option<Response<Body>> {
    response.extensions_mut().remove::<ReasonPhrase>();
    *response.headers_mut() = masked_headers(response.headers(), &masker);
    if response.body().is_end_stream() {
        return Some(as_it_is(response));
    }
    let decoder = Decoder::for_body_of(response.headers())?;
    if !matches!(decoder, Decoder::Identity) {
        response.headers_mut().remove(CONTENT_ENCODING);
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    Some(response.map(|body| {
        let body =
            MaskedBody { body, decoder, masker, unread: Bytes::new(), trailers: None, has_ended: false };
        let next =
            |mut body: MaskedBody| async move { io::Result::Ok(body.next().await?.map(|it| (it, body))) };
        StreamBody::new(stream::try_unfold(body, next)).boxed_unsync()
    }))
}

fn masked_headers(headers: &HeaderMap, masker: &Masker) -> HeaderMap {
    let masked = |(name, value): (&HeaderName, &HeaderValue)| {
        // The length of a body stays right, whatever digits a secret has.
        let value = match name == CONTENT_LENGTH {
            true => value.clone(),
            false => HeaderValue::from_bytes(&masker.clone().mask(value.as_bytes(), true)).ok()?,
        };
        Some((name.clone(), value))
    };
    headers.iter().filter(|(name, _)| !masker.is_in_name(name.as_str())).filter_map(masked).collect()
}

/// The proxy asks for no encoding, but a host need not heed that.
enum Decoder {
    Identity,
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decoder {
    fn for_body_of(headers: &HeaderMap) -> Option<Self> {
        let values = |name, plain: &str| -> Vec<_> {
            let values = headers.get_all(name).into_iter().map(|it| it.as_bytes().to_ascii_lowercase());
            values.filter(|value| !value.is_empty() && value != plain.as_bytes()).collect()
        };
        match &values(CONTENT_ENCODING, "identity")[..] {
            _ if !values(TRANSFER_ENCODING, "chunked").is_empty() => None,
            [] => Some(Self::Identity),
            [only] if only == b"gzip" || only == b"x-gzip" => {
                Some(Self::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))))
            }
            [only] if only == b"deflate" => Some(Self::Deflate(Box::new(ZlibDecoder::new(Vec::new())))),
            _ => None,
        }
    }

    /// Takes some of `unread`, and gives what that decodes to.
    fn decode(&mut self, unread: &mut Bytes) -> io::Result<Bytes> {
        let mut feed = |decoder: &mut dyn Write| {
            decoder.write_all(&unread.split_to(unread.len().min(DECODED_AT_ONCE)))?;
            decoder.flush()
        };
        let decoded = match self {
            Self::Identity => return Ok(std::mem::take(unread)),
            Self::Gzip(decoder) => feed(decoder).map(|()| decoder.get_mut())?,
            Self::Deflate(decoder) => feed(decoder).map(|()| decoder.get_mut())?,
        };
        Ok(std::mem::take(decoded).into())
    }

    /// Fails if the body was cut short or damaged.
    fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Identity => Ok(()),
            Self::Gzip(decoder) => decoder.try_finish(),
            Self::Deflate(decoder) => decoder.try_finish(),
        }
    }
}

struct MaskedBody {
    body: Incoming,
    decoder: Decoder,
    masker: Masker,
    unread: Bytes,
    trailers: Option<HeaderMap>,
    has_ended: bool,
}

impl MaskedBody {
    async fn next(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        while !self.has_ended {
            if self.unread.is_empty() {
                match self.body.frame().await.transpose().map_err(io::Error::other)?.map(Frame::into_data) {
                    Some(Ok(data)) => self.unread = data,
                    last => {
                        self.decoder.finish()?;
                        self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                        self.has_ended = true;
                    }
                }
            }
            let decoded =
                if self.unread.is_empty() { Bytes::new() } else { self.decoder.decode(&mut self.unread)? };
            let masked = self.masker.mask(&decoded, self.has_ended);
            if !masked.is_empty() {
                return Ok(Some(Frame::data(masked.into())));
            }
        }
        Ok(self.trailers.take().map(|trailers| Frame::trailers(masked_headers(&trailers, &self.masker))))
    }
}
