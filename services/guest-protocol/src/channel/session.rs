//! Carries one session's frames between its streams and the transport.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::coop::consume_budget;
use tokio::time::{sleep, timeout};

use super::frame::{Codec, Decoded, Frame};
use super::handshake::{Codecs, send};
use super::input::{Break, IDLE_AFTER, IDLE_BUFFER_BYTES, Input};
use super::stream::Stream;
use super::table::SharedTable;

/// A peer that has exited takes nothing more, but what it wrote last may still be unread.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping a session breaks its streams.
#[derive(Default)]
pub(super) struct Session {
    pub table: SharedTable,
}

impl Session {
    pub fn open(&self) -> io::Result<Stream> {
        let id = self.table.lock().open()?;
        Ok(Stream::new(self.table.clone(), id))
    }

    /// `accept` gets each stream that the peer opens. With none, the peer may open none.
    pub async fn run(
        &self,
        mut codecs: Codecs,
        input: &mut Input,
        reader: &mut (impl AsyncRead + Unpin),
        writer: &mut (impl AsyncWrite + Unpin),
        accept: Option<impl FnMut(Stream)>,
    ) -> Break {
        let sending = async {
            let Err(cause) = self.send_frames(&mut codecs.sending, writer).await;
            sleep(DRAIN_TIMEOUT).await;
            cause
        };
        let receiving = async {
            let Err(cause) = self.receive_frames(&mut codecs.receiving, input, reader, accept).await;
            cause
        };
        tokio::select! {
            cause = receiving => cause,
            cause = sending => cause,
        }
    }

    /// Never waits for a stream's reader, since credit has reserved the room.
    async fn receive_frames(
        &self,
        codec: &mut Codec,
        input: &mut Input,
        reader: &mut (impl AsyncRead + Unpin),
        mut accept: Option<impl FnMut(Stream)>,
    ) -> Result<Infallible, Break> {
        loop {
            let Some(Decoded { stream, frame, length }) = codec.decode(input.unread())? else {
                input.fill(reader).await?;
                continue;
            };
            if frame == Frame::Open {
                let accept = accept.as_mut().ok_or(Break::Garbled)?;
                self.table.lock().receive(stream, frame)?;
                accept(Stream::new(self.table.clone(), stream));
            } else {
                self.table.lock().receive(stream, frame)?;
            }
            input.consume(length);
            // A flood of small frames must not keep the thread from other channels.
            consume_budget().await;
        }
    }

    async fn send_frames(
        &self,
        codec: &mut Codec,
        writer: &mut (impl AsyncWrite + Unpin),
    ) -> Result<Infallible, Break> {
        let mut batch = Vec::new();
        loop {
            let is_large = batch.capacity() > IDLE_BUFFER_BYTES;
            let filled = poll_fn(|context| self.table.lock().fill_batch(context.waker(), codec, &mut batch));
            if !is_large {
                filled.await;
            } else if timeout(IDLE_AFTER, filled).await.is_err() {
                batch = Vec::new();
                continue;
            }
            send(writer, &batch).await?;
            batch.clear();
            self.table.lock().note_batch_written();
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.table.lock().break_all();
    }
}
