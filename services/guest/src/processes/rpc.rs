//! The methods of `process.Process`.

use std::rc::Rc;
use std::time::Duration;

use sandfleet_guest_protocol::{
    CloseStdin, Connect, Empty, Input, MAX_REQUEST_BYTES, Messages, Method, ProcessInfo, ProcessList,
    RpcCode, RpcError, STREAM_TYPE, Selector, SendInput, SendSignal, Signal, Start, StreamInput, Update,
    envelope, last_message,
};
use tokio::task::spawn_local;

use super::Processes;
use super::command::Command;
use super::history::Entry;
use super::listener::Listener;
use super::output_log::OutputLog;
use super::spawn::StdioMode;
use crate::answer::{Answer, json, typed, whole};
use crate::request::{Call, Request, check_id};

/// How long the answer to a SIGKILL waits for the process to be gone.
const KILL_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) async fn call(method: Method, call: Call, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    match method {
        Method::Start => return start(&call, processes).await,
        Method::Connect => return connect(&call, processes).await,
        Method::StreamInput => return Err(RpcError::invalid("StreamInput takes a stream of messages")),
        Method::List => {
            let processes =
                processes.commands.borrow().values().map(|command| command.info.clone()).collect();
            return Ok(json(&ProcessList { processes }));
        }
        Method::SendInput => {
            let SendInput { process, input, offset } = call.json()?;
            processes.select(&process)?.write_at(&input, offset).await?;
        }
        Method::CloseStdin => {
            let CloseStdin { process } = call.json()?;
            processes.select(&process)?.close_stdin()?;
        }
        Method::Update => update(call.json()?, &processes)?,
        Method::SendSignal => {
            let SendSignal { process, signal } = call.json()?;
            let command = processes.select(&process)?;
            command.signal(signal)?;
            if signal == Signal::Kill {
                let _ = tokio::time::timeout(KILL_TIMEOUT, command.exit.wait()).await;
            }
        }
    }
    Ok(json(&Empty {}))
}

fn update(
    Update { process, pty, acknowledge, detach }: Update,
    processes: &Processes,
) -> Result<(), RpcError> {
    if acknowledge.is_some() || detach.is_some() {
        let entry = find(&process, processes)?;
        acknowledge.inspect(|done| entry.log.acknowledge(&done.reader, done.offset));
        detach.inspect(|reader| entry.log.detach(reader));
        if pty.is_none() {
            return Ok(());
        }
    }
    let command = processes.select(&process)?;
    pty.map_or(Ok(()), |pty| command.resize(pty.size))
}

/// Also finds a command that has ended.
fn find(selector: &Selector, processes: &Processes) -> Result<Rc<Entry>, RpcError> {
    let unknown =
        || RpcError::new(RpcCode::NotFound, format!("no running or recent command has the {selector}"));
    processes.history.find(selector)?.ok_or_else(unknown)
}

async fn start(call: &Call, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    let mut start: Start = call.enveloped().await?;
    let (reader, idle) = (start.reader.take(), call.keepalive()?);
    check_id("id", start.id.as_deref())?;
    check_id("reader.id", reader.as_ref().map(|reader| &*reader.id))?;
    let earlier = start.id.clone().map(|id| processes.history.find(&Selector::Id(id))).transpose()?;
    let entry = match earlier.flatten() {
        Some(entry) => entry,
        None => launch(start, call, &processes)?,
    };
    Ok(Listener::new(processes, entry, 0, reader.as_ref())?.answer(None, idle))
}

fn launch(start: Start, call: &Call, processes: &Rc<Processes>) -> Result<Rc<Entry>, RpcError> {
    let Start { process: config, pty, tag, stdin, id, reader: _, capture } = start;
    let time_limit = call.time_limit()?;
    let user = processes.users.find(call.user_name()?.as_deref())?;
    let mode = match (pty, stdin) {
        (Some(pty), _) => StdioMode::Terminal(pty.size),
        (None, Some(false)) => StdioMode::WithoutInput,
        (None, _) => StdioMode::WithInput,
    };
    let log = capture.as_ref().map(|capture| OutputLog::capturing(capture.most_bytes)).unwrap_or_default();
    let (process, input) = match processes.start(&config, &user, mode) {
        // To a caller this is the command's result, and so a repeat gets it too.
        Err(error) if id.is_some() && error.exit_code().is_some() => {
            let entry = processes.history.begin(Entry { id: id.into(), pid: None, tag: None, log });
            processes.history.finish(&entry, Err(error));
            return Ok(entry);
        }
        started => started?,
    };
    let pid = process.pid;
    let entry = processes.history.begin(Entry { id: id.into(), pid: Some(pid), tag: tag.clone(), log });
    let info = ProcessInfo { pid, tag, config };
    let command = Rc::new(Command::new(info, Rc::clone(&entry), &process, input, pty.is_some()));
    processes.commands.borrow_mut().insert(pid, Rc::clone(&command));
    if let Some(capture) = capture {
        let command = Rc::clone(&command);
        spawn_local(async move {
            // A command need not read its input, or have one.
            let _ = command.write(&Input::Stdin(capture.stdin)).await;
            let _ = command.close_stdin();
        });
    }
    // Supervision is a task of its own, so a client that hangs up does not end the process or lift its deadline.
    let processes = Rc::clone(processes);
    spawn_local(async move {
        command
            .supervise(process, &processes.history, Rc::clone(&processes).time_limit_passed(time_limit))
            .await;
    });
    Ok(entry)
}

async fn connect(call: &Call, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    let Connect { process, offset, reader } = call.enveloped().await?;
    let (time_limit, idle) = (call.time_limit()?, call.keepalive()?);
    check_id("reader.id", reader.as_ref().map(|reader| &*reader.id))?;
    let entry = match offset {
        Some(_) => find(&process, &processes)?,
        None => Rc::clone(&processes.select(&process)?.entry),
    };
    let offset = offset.unwrap_or(entry.log.end());
    Ok(Listener::new(processes, entry, offset, reader.as_ref())?.answer(time_limit, idle))
}

pub(crate) async fn stream_input(request: Request, processes: &Processes) -> Result<Answer, RpcError> {
    let mut messages = Messages::new(request.into_body(), MAX_REQUEST_BYTES);
    let mut command = None;
    while let Some(message) = messages.next().await? {
        match (message, &command) {
            (StreamInput::Start { process }, _) => command = Some(processes.select(&process)?),
            (StreamInput::Data { input }, Some(command)) => command.write(&input).await?,
            (StreamInput::Data { .. }, None) => {
                return Err(RpcError::invalid("send `start` before any `data`"));
            }
            (StreamInput::Keepalive {}, _) => {}
        }
    }
    Ok(typed(STREAM_TYPE, whole([envelope(&Empty {}), last_message(None)].concat())))
}
