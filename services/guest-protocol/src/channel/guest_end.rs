//! The guest's end of a channel. It waits for an agent, and accepts the streams that the agent opens.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;
use tokio::task::yield_now;
use tokio::time::sleep;

use super::handshake::{self, HELLO};
use super::input::{Break, Input};
use super::session::Session;
use super::stream::Stream;
use super::table::SharedTable;

const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Keep one for the guest's life: the bytes that end a session may hold the start of the next.
#[derive(Default)]
pub struct Listener {
    input: Input,
    /// Whether an agent may still believe in a session that has ended.
    must_announce_break: bool,
    latest_session: watch::Sender<SharedTable>,
}

/// What a guest's streams were given, and its transport has not taken yet. That would be lost if the guest exited.
pub struct Backlog(watch::Receiver<SharedTable>);

impl Backlog {
    /// Streams that go on writing, or an agent that does not read, can keep this waiting, so limit the time.
    pub async fn until_sent(&self) {
        loop {
            // Writers that have just been given room get to use it.
            yield_now().await;
            if !self.0.borrow().lock().has_backlog() {
                return;
            }
            sleep(BACKLOG_POLL_INTERVAL).await;
        }
    }
}

impl Listener {
    pub fn backlog(&self) -> Backlog {
        Backlog(self.latest_session.subscribe())
    }

    /// Waits for an agent, and serves one session. Call it again for the next, on the same transport or another.
    pub async fn serve(
        &mut self,
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
        accept: impl FnMut(Stream),
    ) -> Break {
        let Self { input, must_announce_break, latest_session } = self;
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
        let session = Session::default();
        latest_session.send_replace(session.table.clone());
        match handshake::welcome(nonce, &mut writer).await {
            Ok(codecs) => session.run(codecs, input, &mut reader, &mut writer, Some(accept)).await,
            Err(cause) => cause,
        }
    }
}
