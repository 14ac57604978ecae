//! Spans, as an OpenTelemetry collector gets them.

use std::sync::{Arc, Mutex};

use async_nats::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value as AnyValue;
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use prost::Message;
use rustix::process::Signal;
use sandfleet_bus::internal::Bus;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::harness::{Home, Http, Process, dev_file, dev_options, private_host, sandfleet, soon, until};

const CALLERS_SPAN: [u8; 8] = [0xca; 8];
const ENV_VALUE: &str = "a-value-of-env";

/// The bodies of all exports, one after another.
#[derive(Clone, Default)]
struct Collector(Arc<Mutex<Vec<u8>>>);

/// A span, with the name of the service that made it.
struct Exported {
    service: String,
    span: Span,
}

fn attribute<'a>(attributes: &'a [KeyValue], key: &str) -> Option<&'a str> {
    match attributes.iter().find(|attribute| attribute.key == key)?.value.as_ref()?.value.as_ref()? {
        AnyValue::StringValue(text) => Some(text),
        _ => None,
    }
}

impl Collector {
    /// Gives its URL.
    async fn listen(&self) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let collector = self.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let collector = collector.clone();
                let service = service_fn(move |request| collector.clone().take(request));
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        url
    }

    async fn take(self, request: Request<Incoming>) -> hyper::Result<Response<String>> {
        assert_eq!(request.uri().path(), "/v1/traces");
        assert_eq!(request.headers()["x-key"], "k");
        let body = request.into_body().collect().await?.to_bytes();
        self.0.lock().unwrap().extend(body);
        Ok(Response::default())
    }

    /// Protobuf reads messages that follow each other as one.
    fn spans(&self) -> Vec<Exported> {
        let export = ExportTraceServiceRequest::decode(&self.0.lock().unwrap()[..]).unwrap();
        let mut all = Vec::new();
        for process in export.resource_spans {
            let resource = process.resource.unwrap();
            let service = attribute(&resource.attributes, "service.name").unwrap();
            let spans = process.scope_spans.into_iter().flat_map(|scope| scope.spans);
            all.extend(spans.map(|span| Exported { service: service.to_owned(), span }));
        }
        all
    }

    fn has_text(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.0.lock().unwrap()).contains(text)
    }
}

/// The start of a sandbox, and then each span's parent for as long as the collector has that.
fn ancestry<'a>(spans: &'a [Exported], sandbox: &Value) -> Vec<&'a Exported> {
    let start = spans.iter().find(|Exported { span, .. }| {
        span.name == "start_sandbox" && attribute(&span.attributes, "sandbox") == sandbox["id"].as_str()
    });
    let parent = |child: &&Exported| {
        spans.iter().find(|Exported { span, .. }| {
            span.trace_id == child.span.trace_id && span.span_id == child.span.parent_span_id
        })
    };
    std::iter::successors(start, parent).collect()
}

fn names(spans: &[&Exported]) -> Vec<String> {
    spans.iter().map(|Exported { service, span }| format!("{service}: {}", span.name)).collect()
}

fn traceparent(trace: u8, flags: &str) -> String {
    format!("00-{}-{}-{flags}", hex::encode([trace; 16]), hex::encode(CALLERS_SPAN))
}

/// The claim has no id, so its order can be matched only by the uid that the actors give it.
async fn claim_under(http: &Http, traceparent: &str) -> Value {
    let body = json!({"env": {"KEY": ENV_VALUE}}).to_string();
    let answer = http.send("POST", "sandboxes", &[("traceparent", traceparent)], body).await.unwrap();
    assert_eq!(answer.status(), 201);
    serde_json::from_slice(&answer.into_body().collect().await.unwrap().to_bytes()).unwrap()
}

fn start_dev(home: &Home, variables: &[(&str, &str)]) -> Process {
    let mut command = sandfleet(home.path());
    command.args(dev_options(home.path(), "--driver simulated")).envs(variables.iter().copied());
    Process::start(command, home.path().join("dev.log"))
}

async fn stop(process: &mut Process) {
    process.signal(Signal::TERM);
    assert_eq!(process.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_claim_is_one_trace_from_its_caller_through_a_standby_or_nats_to_the_agent() {
    let home = Home::new();
    let collector = Collector::default();
    let endpoint = collector.listen().await;
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.as_str()),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=k"),
        // An hour, so that only the flush at exit sends anything.
        ("OTEL_BSP_SCHEDULE_DELAY", "3600000"),
        ("SANDFLEET_LOG", "debug"),
    ];
    let mut dev = start_dev(&home, &variables);
    let (file, leader) = dev_file(home.path(), &Value::Null).await;
    let [nats, token] = ["nats_url", "token"].map(|key| file[key].as_str().unwrap());
    let address = format!("{}:7421", private_host());
    let mut command = sandfleet(home.path());
    command
        .args(["server", "--listen", &address, "--nats", nats])
        .envs(variables)
        .env("OTEL_SERVICE_NAME", "standby");
    let mut standby_process = Process::start(command, home.path().join("standby.log"));
    let standby = Http::new(&format!("http://{address}"), token);
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;

    let forwarded = claim_under(&standby, &traceparent(1, "01")).await;
    let unsampled = claim_under(&leader, &traceparent(2, "00")).await;
    let with_bad_header = claim_under(&leader, "nonsense").await;
    let bus = Bus::connect(&nats.parse().unwrap(), Default::default(), "test").await.unwrap();
    let mut headers = HeaderMap::new();
    headers.insert("traceparent", traceparent(3, "01"));
    let asking = bus.nats.request_with_headers("sandfleet.local.api.default.claim", headers, "{}".into());
    let over_nats: Value =
        serde_json::from_slice(&soon("NATS answers", asking).await.unwrap().payload).unwrap();
    assert_eq!(leader.post("sandboxes", json!({"template": "missing"})).await.0, 400);
    assert_eq!(leader.get(&format!("tokens/{token}?note={token}")).await.0 / 100, 4);
    stop(&mut standby_process).await;
    stop(&mut dev).await;

    let spans = collector.spans();
    let over_http = [
        "sandfleet-agent: start_sandbox",
        "sandfleet-agent: order",
        "sandfleet-server: claim",
        "sandfleet-server: POST /v1/sandboxes",
    ];
    let is_under_caller = |chain: &[&Exported], trace: u8| {
        chain
            .last()
            .is_some_and(|top| top.span.trace_id == [trace; 16] && top.span.parent_span_id == CALLERS_SPAN)
    };
    let chain = ancestry(&spans, &forwarded);
    assert_eq!(names(&chain), [&over_http[..], &["standby: POST /v1/sandboxes"]].concat());
    assert!(is_under_caller(&chain, 1));
    assert_eq!(attribute(&chain[2].span.attributes, "uid"), forwarded["uid"].as_str());
    let chain = ancestry(&spans, &over_nats);
    assert_eq!(names(&chain), [&over_http[..3], &["sandfleet-server: NATS claim"]].concat());
    assert!(is_under_caller(&chain, 3));
    assert_eq!(names(&ancestry(&spans, &with_bad_header)), over_http);
    assert!(ancestry(&spans, &unsampled).is_empty());

    let has_failed =
        |span: &&Span| span.status.as_ref().is_some_and(|status| status.code() == StatusCode::Error);
    let failed = spans.iter().map(|exported| &exported.span).filter(has_failed);
    let failed_claims: Vec<_> = failed.filter(|span| span.name == "claim").collect();
    assert_eq!(failed_claims.len(), 1);
    assert_eq!(attribute(&failed_claims[0].attributes, "error.type"), Some("invalid"));
    assert!(collector.has_text("GET /v1/tokens/{id}") && !collector.has_text("/readyz"));
    assert!(!collector.has_text(token) && !collector.has_text(ENV_VALUE));
    let log = dev.log();
    assert!(log.contains("a sandbox has started") && !log.contains("start_sandbox"), "{log}");
}

#[tokio::test]
async fn a_collector_that_never_answers_costs_only_spans_and_a_warning() {
    let home = Home::new();
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", silent.local_addr().unwrap());
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.as_str()),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "200"),
        ("OTEL_BSP_SCHEDULE_DELAY", "10"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "4"),
    ];
    let mut dev = start_dev(&home, &variables);
    let (_, http) = dev_file(home.path(), &Value::Null).await;
    for _ in 0..20 {
        claim_under(&http, &traceparent(1, "01")).await;
    }
    dev.until_it_says("spans are being dropped").await;
    stop(&mut dev).await;
}
