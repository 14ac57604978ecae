//! The stream of a command's events, which answers `Start` and `Connect`.

use bytes::Bytes;
use hyper::body::Body;
use serde::{Deserialize, Serialize};

use crate::envelope::{Messages, broken, envelope};
use crate::error::RpcError;
use crate::process::ProcessEvent;
use crate::routes::MAX_MESSAGE_BYTES;

#[derive(Serialize, Deserialize)]
struct EventMessage {
    event: ProcessEvent,
}

pub fn event_message(event: ProcessEvent) -> Bytes {
    envelope(&EventMessage { event })
}

/// Reads the answer to `Start` or `Connect`.
pub struct Events<B>(Messages<B>);

impl<B: Body<Data = Bytes> + Unpin> Events<B> {
    pub fn new(body: B) -> Self {
        Self(Messages::new(body, MAX_MESSAGE_BYTES))
    }

    /// Stop at [`ProcessEvent::End`]: a stream that ends before it is an error. Safe to cancel.
    pub async fn next(&mut self) -> Result<ProcessEvent, RpcError> {
        let message = self.0.next::<EventMessage>().await?;
        message.map(|message| message.event).ok_or_else(|| broken("the stream ended before the command"))
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;
    use crate::{Blob, Output, RpcCode, last_message};

    fn byte_by_byte(bytes: Vec<u8>) -> Events<impl Body<Data = Bytes> + Unpin> {
        let frames = bytes.into_iter().map(|byte| Ok::<_, ()>(Frame::data(Bytes::from(vec![byte]))));
        Events::new(StreamBody::new(futures::stream::iter(frames)))
    }

    #[tokio::test]
    async fn events_survive_any_split_and_have_envds_shape() {
        let event = ProcessEvent::Data(Output::Stdout(Blob(vec![0xff, 0])));
        let error = RpcError::new(RpcCode::DeadlineExceeded, "too slow");
        let message = event_message(event.clone());
        assert_eq!(&message[..], b"\0\0\0\0\x24{\"event\":{\"data\":{\"stdout\":\"/wA=\"}}}");
        let mut events = byte_by_byte([message, last_message(Some(error.clone()))].concat());
        assert_eq!((events.next().await, events.next().await), (Ok(event), Err(error)));
    }

    #[tokio::test]
    async fn a_huge_length_is_refused_before_anything_is_allocated() {
        assert_eq!(
            byte_by_byte(vec![0, 255, 255, 255, 255]).next().await.unwrap_err().code,
            RpcCode::InvalidArgument
        );
    }
}
