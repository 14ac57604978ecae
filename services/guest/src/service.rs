//! Routes the requests on the guest's socket.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::{Method as Verb, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::UnixListener;
use tokio::task::spawn_local;

use crate::answer::{Answer, empty, json, plain_refusal, rpc_refusal};
use crate::files::{self, Watchers};
use crate::handover::READ_LEASE_PATH;
use crate::ports;
use crate::processes::{self, Processes};
use crate::protocol::{
    ARCHIVE_PATH, DISK_PATH, ENVS_PATH, Empty, FILES_PATH, FileQuery, FilesystemMethod, HEALTH_PATH, Method,
    PORTS_PATH, RpcCode, RpcError,
};
use crate::request::Request;

/// After a failed accept, which means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// For each direction of a connection.
const MAX_BUFFER_BYTES: usize = 128 << 10;

/// The agent bounds the number of connections.
pub(crate) async fn serve(listener: UnixListener, processes: Rc<Processes>) {
    let watchers = Rc::new(Watchers::default());
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let (processes, watchers) = (Rc::clone(&processes), Rc::clone(&watchers));
        let service = hyper::service::service_fn(move |request| {
            let (processes, watchers) = (Rc::clone(&processes), Rc::clone(&watchers));
            async move { Ok::<_, Infallible>(route(request, processes, &watchers).await) }
        });
        let mut builder = http1::Builder::new();
        spawn_local(
            builder
                .max_buf_size(MAX_BUFFER_BYTES)
                .serve_connection(TokioIo::new(socket), service)
                .with_upgrades(),
        );
    }
}

async fn route(request: Request, processes: Rc<Processes>, watchers: &Watchers) -> Answer {
    let path = request.uri().path();
    if let Some(method) = Method::at(path) {
        let answer = processes::call(method, request, processes).await;
        answer.unwrap_or_else(|error| rpc_refusal(error, method.is_stream()))
    } else if let Some(method) = FilesystemMethod::at(path) {
        let answer = files::call(method, request, processes, watchers).await;
        answer.unwrap_or_else(|error| rpc_refusal(error, method.is_stream()))
    } else {
        route_plain(request, &processes).await.unwrap_or_else(plain_refusal)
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
        (Verb::GET, ENVS_PATH) => Ok(json(&processes.env)),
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
