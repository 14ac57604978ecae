//! The methods of `process.Process`.

use std::rc::Rc;
use std::time::Duration;

use super::Processes;
use super::command::Command;
use super::spawn::Wiring;
use crate::answer::{Answer, json, rpc_stream, typed, whole};
use crate::protocol::{
    CloseStdin, Connect, Empty, MAX_REQUEST_BYTES, Messages, Method, ProcessEvent, ProcessInfo, ProcessList,
    RpcError, STREAM_TYPE, SendInput, SendSignal, Signal, Start, StreamInput, Update, envelope,
    event_message, last_message,
};
use crate::request::{Call, Request};

/// How long the answer to a SIGKILL waits for the process to be gone.
const KILL_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) async fn call(
    method: Method,
    request: Request,
    processes: Rc<Processes>,
) -> Result<Answer, RpcError> {
    match method {
        Method::Start => return start(&Call::read(request).await?, processes).await,
        Method::Connect => return connect(&Call::read(request).await?, processes).await,
        Method::StreamInput => return stream_input(request, &processes).await,
        Method::List => {
            Call::read(request).await?;
            let processes =
                processes.commands.borrow().values().map(|command| command.info.clone()).collect();
            return Ok(json(&ProcessList { processes }));
        }
        Method::SendInput => {
            let SendInput { process, input } = Call::read(request).await?.json()?;
            processes.select(&process)?.write(&input).await?;
        }
        Method::CloseStdin => {
            let CloseStdin { process } = Call::read(request).await?.json()?;
            processes.select(&process)?.close_stdin()?;
        }
        Method::Update => {
            let Update { process, pty } = Call::read(request).await?.json()?;
            let command = processes.select(&process)?;
            pty.map_or(Ok(()), |pty| command.resize(pty.size))?;
        }
        Method::SendSignal => {
            let SendSignal { process, signal } = Call::read(request).await?.json()?;
            let command = processes.select(&process)?;
            command.signal(signal)?;
            if signal == Signal::Kill {
                let _ = tokio::time::timeout(KILL_PATIENCE, command.exit.wait()).await;
            }
        }
    }
    Ok(json(&Empty {}))
}

async fn start(call: &Call, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    let Start { process: config, pty, tag, stdin } = call.enveloped().await?;
    let (time_limit, idle) = (call.time_limit()?, call.keepalive()?);
    let user = processes.users.find(call.user_name()?.as_deref())?;
    let wiring = match (pty, stdin) {
        (Some(pty), _) => Wiring::Terminal(pty.size),
        (None, Some(false)) => Wiring::WithoutInput,
        (None, _) => Wiring::WithInput,
    };
    let (process, input) = processes.start(&config, &user, wiring)?;
    let pid = process.pid;
    let command = Rc::new(Command::new(ProcessInfo { pid, tag, config }, &process, input, pty.is_some()));
    processes.commands.borrow_mut().insert(pid, Rc::clone(&command));
    let listener = command.audience.admit(pid)?;
    // It is a task of its own, so a client that hangs up does not end the process or lift its deadline.
    tokio::task::spawn_local(command.attend(process, processes.outrun(time_limit)));
    Ok(rpc_stream(listener, std::future::pending(), idle, event_message(ProcessEvent::Keepalive {})))
}

async fn connect(call: &Call, processes: Rc<Processes>) -> Result<Answer, RpcError> {
    let Connect { process } = call.enveloped().await?;
    let (time_limit, idle) = (call.time_limit()?, call.keepalive()?);
    let command = processes.select(&process)?;
    let listener = command.audience.admit(command.info.pid)?;
    Ok(rpc_stream(listener, processes.outrun(time_limit), idle, event_message(ProcessEvent::Keepalive {})))
}

async fn stream_input(request: Request, processes: &Processes) -> Result<Answer, RpcError> {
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
