//! Routes the requests on the streams of the guest's channel.

use std::convert::Infallible;
use std::rc::Rc;

use hyper::server::conn::http1;
use hyper::{Method as Verb, StatusCode};
use hyper_util::rt::TokioIo;
use sandfleet_guest_protocol::channel::Stream;
use sandfleet_guest_protocol::handover::{CopySetup, TRUST_PATH};
use sandfleet_guest_protocol::{
    ARCHIVE_PATH, COPY_PATH, DISK_PATH, ENVS_PATH, Empty, FILES_PATH, FileQuery, HEALTH_PATH, JOURNAL_PATH,
    Method, PORTS_PATH, READ_LEASE_PATH, REVISION, REVISION_HEADER, Rpc, RpcCode, RpcError,
};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_local;

use crate::answer::{Answer, empty, http_refusal, json, rpc_refusal};
use crate::files::{self, Watchers};
use crate::processes::{self, Processes};
use crate::repeats::Repeats;
use crate::request::{Call, Request};
use crate::{ports, root};

/// For each direction of a connection.
const MAX_BUFFER_BYTES: usize = 128 << 10;

/// Each stream is an HTTP connection.
pub(crate) async fn serve(mut streams: UnboundedReceiver<Stream>, processes: Rc<Processes>) {
    let service = Rc::new(Service { processes, watchers: Watchers::default(), repeats: Repeats::default() });
    while let Some(stream) = streams.recv().await {
        let service = Rc::clone(&service);
        let service = hyper::service::service_fn(move |request| {
            let service = Rc::clone(&service);
            async move {
                let mut answer = service.route(request).await;
                answer.headers_mut().insert(REVISION_HEADER, REVISION.into());
                Ok::<_, Infallible>(answer)
            }
        });
        let mut builder = http1::Builder::new();
        spawn_local(
            builder
                .max_buf_size(MAX_BUFFER_BYTES)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades(),
        );
    }
}

struct Service {
    processes: Rc<Processes>,
    watchers: Watchers,
    repeats: Repeats,
}

impl Service {
    async fn route(self: Rc<Self>, request: Request) -> Answer {
        let path = request.uri().path();
        if path.starts_with(PORTS_PATH) || Method::at(path) == Some(Method::Start) {
            self.processes.until_service_is_up().await;
        }
        match Rpc::at(request.uri().path()) {
            Some(rpc) => {
                self.read(rpc, request).await.unwrap_or_else(|error| rpc_refusal(error, rpc.is_stream()))
            }
            None if request.uri().path() == COPY_PATH => {
                self.become_copy(request).await.unwrap_or_else(http_refusal)
            }
            None => route_plain(request, &self.processes).await.unwrap_or_else(http_refusal),
        }
    }

    async fn become_copy(&self, request: Request) -> Result<Answer, RpcError> {
        let CopySetup { env, resolv_conf, trust } = Call::read(request).await?.json()?;
        self.processes.trust(trust.as_ref(), false);
        // A copy must start even if its /dev/shm is full.
        let _ = crate::env_file::write(&env, self.processes.users.find(None).ok());
        self.processes.become_copy(env);
        self.repeats.forget();
        self.watchers.remove_all();
        root::name_resolver(resolv_conf.as_deref());
        self.processes.follow_lease().map(|_| json(&Empty {})).map_err(RpcError::invalid)
    }

    async fn read(self: Rc<Self>, rpc: Rpc, request: Request) -> Result<Answer, RpcError> {
        if rpc == Rpc::Process(Method::StreamInput) {
            return processes::stream_input(request, &self.processes).await;
        }
        let call = Call::read(request).await?;
        let id = if rpc.needs_call_id() { call.id()? } else { None };
        let Some(id) = id else { return self.call(rpc, call).await };
        let service = Rc::clone(&self);
        let work =
            async move { service.call(rpc, call).await.unwrap_or_else(|error| rpc_refusal(error, false)) };
        Ok(self.repeats.once(id, work).await)
    }

    async fn call(&self, rpc: Rpc, call: Call) -> Result<Answer, RpcError> {
        let processes = Rc::clone(&self.processes);
        match rpc {
            Rpc::Process(method) => processes::call(method, call, processes).await,
            Rpc::Filesystem(method) => files::call(method, call, processes, &self.watchers).await,
        }
    }
}

async fn route_plain(request: Request, processes: &Processes) -> Result<Answer, RpcError> {
    let uri = request.uri().clone();
    let target = || {
        let query: FileQuery = serde_urlencoded::from_str(uri.query().unwrap_or_default())
            .map_err(|error| RpcError::invalid(format!("the query cannot be read: {error}")))?;
        Ok::<_, RpcError>((processes.users.find(query.username.as_deref())?, query))
    };
    match (request.method().clone(), uri.path()) {
        (_, READ_LEASE_PATH) => processes.follow_lease().map(|_| json(&Empty {})).map_err(RpcError::invalid),
        (Verb::GET | Verb::HEAD, HEALTH_PATH) => Ok(empty(StatusCode::NO_CONTENT)),
        (Verb::GET, ENVS_PATH) => Ok(json(&*processes.env.borrow())),
        (Verb::GET, JOURNAL_PATH) => Ok(json(&processes.journal.entries())),
        (Verb::POST, TRUST_PATH) => {
            processes.trust(Some(&Call::read(request).await?.json()?), false);
            Ok(json(&Empty {}))
        }
        (Verb::POST, sandfleet_guest_protocol::mounts::STOP_WRITERS_PATH) => {
            let folder = target()?.1.path.ok_or_else(|| RpcError::invalid("path: name the volume's"))?;
            let stopped = crate::writers::stop(folder.as_ref());
            stopped.map(|()| json(&Empty {})).map_err(|error| RpcError::invalid(error.to_string()))
        }
        (Verb::GET, DISK_PATH) => Ok(json(&files::disk()?)),
        (Verb::GET | Verb::HEAD, FILES_PATH) => files::download(request.headers(), target()?).await,
        (Verb::POST, FILES_PATH) => files::upload(request, target()).await,
        (Verb::GET, ARCHIVE_PATH) => files::send_archive(target()?).await,
        (Verb::PUT, ARCHIVE_PATH) => files::receive_archive(request, target()).await,
        (verb, path) => match path.strip_prefix(PORTS_PATH) {
            Some(port) => ports::connect(port, request).await,
            None => Err(RpcError::new(RpcCode::Unimplemented, format!("the guest serves no {verb} {path}"))),
        },
    }
}
