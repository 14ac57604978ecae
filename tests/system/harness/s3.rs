//! A real S3 server, behind a proxy that can spoil its answers.

use std::fs;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures::TryStreamExt;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{CONTENT_LENGTH, CONTENT_RANGE, TRANSFER_ENCODING};
use hyper::service::service_fn;
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use sandfleet_bus::internal::crypto_provider;
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;
use tokio::sync::watch;

use super::{Process, private_host, repository, soon, until};

const SERVER_PORT: u16 = 9000;
const PROXY_PORT: u16 = 9001;
const BUCKET: &str = "bucket";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Fault {
    #[default]
    None,
    /// Every request loses its connection.
    Down,
    /// Every request waits until the fault is over.
    Silent,
    /// Objects are read with one byte changed.
    Wrong,
    /// Objects are read as if they had only their first half.
    Short,
}

#[derive(Default)]
struct Proxy {
    fault: watch::Sender<Fault>,
    /// The requests that came with a signed URL.
    signed: Mutex<Vec<(Method, String)>>,
}

pub struct S3 {
    host: String,
    /// It goes around the proxy.
    client: AmazonS3,
    proxy: Arc<Proxy>,
    _server: Process,
    _home: TempDir,
}

impl S3 {
    /// Every server of the tests has them. A client with none would ask a cloud's metadata address.
    pub const KEYS: [(&str, &str); 2] =
        [("AWS_ACCESS_KEY_ID", "key-for-tests"), ("AWS_SECRET_ACCESS_KEY", "secret-for-tests")];

    pub async fn start() -> Self {
        let home = tempfile::tempdir().unwrap();
        let host = private_host();
        let [(_, key), (_, secret)] = Self::KEYS;
        let program = repository().join(".tools/s3/bin/minio");
        assert!(program.exists(), "minio is missing: run `make test`");
        fs::create_dir_all(home.path().join("data").join(BUCKET)).unwrap();
        let mut command = Command::new(program);
        command.args(["server", "--quiet", "--address", &format!("{host}:{SERVER_PORT}")]);
        command.arg(home.path().join("data")).env_clear().env("HOME", home.path());
        command.envs([("MINIO_ROOT_USER", key), ("MINIO_ROOT_PASSWORD", secret)]);
        command.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_CALLHOME_ENABLE", "off")]);
        let server = Process::start(command, home.path().join("s3.log"));

        let _ = Arc::unwrap_or_clone(crypto_provider()).install_default();
        let client = AmazonS3Builder::new()
            .with_endpoint(format!("http://{host}:{SERVER_PORT}"))
            .with_allow_http(true)
            .with_bucket_name(BUCKET)
            .with_access_key_id(key)
            .with_secret_access_key(secret)
            .build()
            .unwrap();
        until("S3 listens", async || TcpStream::connect((&*host, SERVER_PORT)).await.is_ok()).await;
        until("S3 answers", async || client.list_with_delimiter(None).await.is_ok()).await;

        let proxy = Arc::<Proxy>::default();
        let listener = TcpListener::bind((&*host, PROXY_PORT)).await.unwrap();
        tokio::spawn(Arc::clone(&proxy).serve(listener, host.clone()));
        Self { host, client, proxy, _server: server, _home: home }
    }

    pub fn url(&self) -> String {
        format!("s3://{BUCKET}/fleet")
    }

    pub fn endpoint(&self) -> String {
        format!("http://{}:{PROXY_PORT}", self.host)
    }

    /// The table `[blobs]`.
    pub fn config(&self) -> String {
        format!("[blobs]\nurl = '{}'\nendpoint = '{}'\n", self.url(), self.endpoint())
    }

    /// The key and the size of each object in the bucket.
    pub async fn objects(&self) -> Vec<(String, u64)> {
        let objects = self.client.list(None).map_ok(|object| (object.location.to_string(), object.size));
        soon("S3 lists", objects.try_collect()).await.unwrap()
    }

    pub async fn get(&self, key: &str) -> Bytes {
        self.client.get(&key.into()).await.unwrap().bytes().await.unwrap()
    }

    pub async fn put(&self, key: &str, object: Vec<u8>) {
        self.client.put(&key.into(), object.into()).await.unwrap();
    }

    pub fn set_fault(&self, fault: Fault) {
        self.proxy.fault.send_replace(fault);
    }

    /// The path and query of each signed URL that has been used with `method`.
    pub fn signed_urls(&self, method: Method) -> Vec<String> {
        let signed = self.proxy.signed.lock().unwrap();
        signed.iter().filter(|(used, _)| *used == method).map(|(_, url)| url.clone()).collect()
    }
}

impl Proxy {
    async fn serve(self: Arc<Self>, listener: TcpListener, host: String) {
        while let Ok((socket, _)) = listener.accept().await {
            let (proxy, host) = (Arc::clone(&self), host.clone());
            let service = service_fn(move |request| Arc::clone(&proxy).relay(request, host.clone()));
            tokio::spawn(
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
            );
        }
    }

    /// An error closes the connection.
    async fn relay(
        self: Arc<Self>,
        request: Request<Incoming>,
        host: String,
    ) -> anyhow::Result<Response<Full<Bytes>>> {
        let query = request.uri().query().unwrap_or_default();
        let reads_object = request.method() == Method::GET && !query.contains("list-type=");
        if query.contains("X-Amz-Signature=") {
            self.signed.lock().unwrap().push((request.method().clone(), request.uri().to_string()));
        }
        let fault = *self.fault.borrow();
        anyhow::ensure!(fault != Fault::Down, "S3 is down");
        if fault == Fault::Silent {
            self.fault.subscribe().wait_for(|fault| *fault != Fault::Silent).await.map(drop)?;
        }

        let socket = TcpStream::connect((host, SERVER_PORT)).await?;
        let (mut connection, io) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(io);
        let (mut head, body) = connection.send_request(request).await?.into_parts();
        let mut body = body.collect().await?.to_bytes().to_vec();
        head.headers.remove(TRANSFER_ENCODING);
        if reads_object && head.status.is_success() && body.len() > 1 {
            let middle = body.len() / 2;
            if fault == Fault::Wrong {
                body[middle] ^= 1;
            } else if fault == Fault::Short {
                body.truncate(middle);
                head.headers.insert(CONTENT_LENGTH, middle.into());
                if head.headers.contains_key(CONTENT_RANGE) {
                    head.headers.insert(CONTENT_RANGE, format!("bytes 0-{}/{middle}", middle - 1).parse()?);
                }
            }
        }
        Ok(Response::from_parts(head, Full::new(body.into())))
    }
}
