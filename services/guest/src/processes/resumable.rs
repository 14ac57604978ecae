//! Keeps another stream's messages as it keeps a command's output, so that a reader can take the stream up again.

use std::pin::pin;
use std::rc::Rc;

use bytes::Bytes;
use futures::{Stream, StreamExt};
use sandfleet_guest_protocol::{Blob, End, Output, ProcessEvent, Reader, RpcCode, RpcError, Selector};

use super::Processes;
use super::history::Entry;
use super::listener::Listener;
use super::output_log::OutputLog;
use crate::answer::Answer;
use crate::request::Call;

/// `id` names both the stream and its reader, and the offset counts the bytes of its messages.
/// `open` is called only for a new id. Its stream is dropped once the reader has detached or stayed away.
pub(crate) async fn resumable<S: Stream<Item = Result<Bytes, RpcError>> + 'static>(
    call: &Call,
    id: String,
    processes: Rc<Processes>,
    open: impl Future<Output = Result<S, RpcError>>,
    keepalive: Bytes,
) -> Result<Answer, RpcError> {
    let (time_limit, idle, offset) = (call.time_limit()?, call.keepalive()?, call.offset()?);
    let reader = Reader { id: id.clone(), acknowledges: false };
    let entry = match processes.history.find(&Selector::Id(id.clone()))? {
        Some(entry) => entry,
        None if offset > 0 => return Err(abandoned()),
        None => {
            let messages = open.await?;
            let entry = Entry { id: Some(id).into(), pid: None, tag: None, log: OutputLog::default() };
            let entry = processes.history.begin(entry);
            tokio::task::spawn_local(keep(messages, Rc::clone(&entry), Rc::clone(&processes)));
            entry
        }
    };
    let encode = |event| match event {
        ProcessEvent::Data(output) => Bytes::copy_from_slice(output.bytes()),
        ProcessEvent::Start { .. } | ProcessEvent::End(_) | ProcessEvent::Keepalive {} => Bytes::new(),
    };
    Ok(Listener::new(processes, entry, offset, Some(&reader))?
        .answer_with(encode, keepalive, time_limit, idle))
}

async fn keep(
    messages: impl Stream<Item = Result<Bytes, RpcError>>,
    entry: Rc<Entry>,
    processes: Rc<Processes>,
) {
    let copying = async {
        let mut messages = pin!(messages);
        while let Some(message) = messages.next().await {
            entry.log.append(&Output::Stdout(Blob(message?.into()))).await;
        }
        Ok(End::default())
    };
    let outcome = tokio::select! {
        outcome = copying => outcome,
        () = entry.log.until(|log| !log.has_reader()) => Err(abandoned()),
    };
    processes.history.finish(&entry, outcome);
}

fn abandoned() -> RpcError {
    RpcError::new(RpcCode::OutOfRange, "the stream was broken for too long, and has ended: open it again")
}
