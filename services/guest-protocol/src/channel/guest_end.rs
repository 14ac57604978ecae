//! The guest's end of a channel. It waits for an agent, and accepts the streams that the agent opens.

use tokio::io::{AsyncRead, AsyncWrite};

use super::handshake::{self, HELLO};
use super::input::{Break, Input};
use super::session::Session;
use super::stream::Stream;

/// Keep one for the guest's life: the bytes that end a session may hold the start of the next.
#[derive(Default)]
pub struct Listener {
    input: Input,
    /// Whether an agent may still believe in a session that has ended.
    must_announce_break: bool,
}

impl Listener {
    /// Waits for an agent, and serves one session. Call it again for the next, on the same transport or another.
    pub async fn serve(
        &mut self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        accept: impl FnMut(Stream),
    ) -> Break {
        let Self { input, must_announce_break } = self;
        let announcing = async {
            if *must_announce_break && handshake::end_session(&mut writer).await.is_ok() {
                *must_announce_break = false;
            }
            std::future::pending().await
        };
        let greeted = tokio::select! {
            biased;
            greeted = handshake::nonce_after(HELLO, input, &mut reader) => greeted,
            never = announcing => never,
        };
        let Ok(nonce) = greeted else { return Break::Closed };
        *must_announce_break = true;
        match handshake::welcome(nonce, &mut writer).await {
            Ok(codecs) => Session::default().run(codecs, input, &mut reader, &mut writer, Some(accept)).await,
            Err(cause) => cause,
        }
    }
}
