//! Links and public ports, as their visitors meet them. `tests/ui` has a real browser.

use std::time::Duration;

use rustix::process::Signal;
use sandfleet_bus::Client;
use sandfleet_events::NewLink;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::harness::{Cluster, Http, TOKEN, assert_has, assert_says, json_of, refusal_of, soon, until};

/// Answers with the head of the request. After an upgrade it echoes, and `/endless` never ends.
const SERVER: &str = r#"
import re, socketserver, threading
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n"))
        head = re.sub(rb"(?m)^[\w-]+:", lambda name: name[0].lower(), head)
        if b"upgrade: echo" in head:
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
            for line in self.rfile:
                self.wfile.write(line)
        elif b"/endless" in head:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nbegun\r\n")
            threading.Event().wait()
        else:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nSet-Cookie: a=b; Domain=previews.test\r\n"
                b"Referrer-Policy: unsafe-url\r\nLocation: http://localhost:8000/next\r\n"
                b"Content-Length: %d\r\n\r\n%s" % (len(head), head))
threading.Thread(target=socketserver.ThreadingTCPServer(("127.0.0.1", 49999), Handler).serve_forever).start()
socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Handler).serve_forever()
"#;

/// `headers` are whole lines.
async fn send(server: &Http, host: &str, path: &str, headers: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
    socket
        .write_all(format!("GET {path} HTTP/1.1\r\nhost: {host}\r\n{headers}\r\n").as_bytes())
        .await
        .unwrap();
    socket
}

/// What comes until the server closes the connection.
async fn rest_of(mut socket: TcpStream) -> String {
    let mut bytes = Vec::new();
    let _ = soon("the connection is closed", socket.read_to_end(&mut bytes)).await;
    String::from_utf8(bytes).unwrap()
}

async fn read_until(socket: &mut TcpStream, words: &str) {
    let mut text = String::new();
    while !text.contains(words) {
        text.push(soon(words, socket.read_u8()).await.unwrap_or_else(|_| panic!("{text}")).into());
    }
}

/// The whole answer, with its head.
async fn visit(server: &Http, host: &str, path: &str, headers: &str) -> String {
    rest_of(send(server, host, path, &format!("connection: close\r\n{headers}")).await).await
}

async fn status_at(server: &Http, host: &str) -> u16 {
    visit(server, host, "/", "").await[9..12].parse().unwrap()
}

async fn open_echo(server: &Http, host: &str) -> TcpStream {
    let mut socket = send(server, host, "/socket", "connection: upgrade\r\nupgrade: echo\r\n").await;
    read_until(&mut socket, "\r\n\r\n").await;
    socket.write_all(b"ping\n").await.unwrap();
    read_until(&mut socket, "ping\n").await;
    socket
}

fn host_in(url: &str) -> String {
    url.split('/').nth(2).unwrap().to_owned()
}

/// To port 8000 of sandbox `web`: the link's id, and its host.
async fn link(owner: &Http, body: Value) -> (String, String) {
    let (status, link) = owner.post("sandboxes/web/ports/8000/links", body).await;
    assert_eq!(status, 201, "{link}");
    (link["id"].as_str().unwrap().to_owned(), host_in(link["url"].as_str().unwrap()))
}

#[tokio::test]
async fn a_link_opens_one_port_on_every_server_until_it_expires_or_it_its_token_or_its_sandbox_ends() {
    let mut cluster = Cluster::start("[previews]\nurl = 'https://*.previews.test'").await;
    let (_agent, (_server, standby)) = (cluster.real_worker().await, cluster.another_server());
    let leader = cluster.http.clone();
    let secret = cluster.token(json!({"role": "tenant", "tenant": "acme"})).await;
    until("the standby is ready", async || standby.get("/readyz").await.0 == 200).await;
    let owner = Http::new(&standby.url, &secret);
    owner.claim(json!({"id": "web", "idle_pause_seconds": 600, "command": ["python3", "-c", SERVER]})).await;
    let (id, host) = link(&owner, json!({})).await;
    assert!(host.ends_with(".previews.test"), "{host}");
    until("the port is open", async || status_at(&leader, &host).await == 200).await;

    // Every path is the program's, which sees a local visit, and no token of sandfleet's.
    let headers = format!("origin: https://{host}\r\ncookie: a=b\r\nauthorization: Bearer {TOKEN}\r\n");
    for path in ["/v1/whoami?region=eu", "/ui/", "/healthz", "/files", "/sandboxes"] {
        let answer = visit(&standby, &host.to_uppercase(), path, &headers).await;
        let (head, echo) = answer.split_once("\r\n\r\n").unwrap();
        assert!(echo.starts_with(&format!("GET {path} ")) && !echo.contains(TOKEN), "{answer}");
        for line in ["host: localhost:8000\r", "origin: http://localhost:8000\r", "cookie: a=b\r"] {
            assert_says(echo, line);
        }
        for line in ["set-cookie: a=b\r", "referrer-policy: same-origin\r", &format!("https://{host}/next")] {
            assert_says(&head.to_lowercase(), line);
        }
    }
    assert_says(&visit(&leader, "sflink-guess.previews.test", "/v1/whoami", &headers).await, "404");
    let (_, unmasked) = link(&owner, json!({"keep_host": true})).await;
    assert_says(&visit(&leader, &unmasked, "/", "").await, &format!("host: {unmasked}\r"));
    for path in ["links", "links/a", "links/a/b"] {
        let answer = owner.send("GET", &format!("sandboxes/web/ports/8000/{path}"), &[], "").await.unwrap();
        assert!(answer.headers().contains_key("location"), "{path} is not the program's: {answer:?}");
    }

    let stranger = Http::new(&leader.url, &cluster.token(json!({"role": "tenant", "tenant": "other"})).await);
    assert_eq!(stranger.post("sandboxes/web/ports/8000/links", json!({})).await.0, 404);
    assert_eq!(stranger.delete(&format!("sandboxes/web/links/{id}")).await.0, 404);
    assert_eq!(stranger.history("type=LinkCreated").await.len(), 0);
    assert_eq!(owner.history("type=LinkCreated").await.len(), 2);
    assert_eq!(owner.post("sandboxes/web/ports/0/links", json!({})).await.0, 400);
    assert_eq!(owner.post("sandboxes/web/ports/80/links", json!({"ttl_seconds": u64::MAX})).await.0, 400);
    let closed = json_of(&mut cluster.cli("sandbox link create web 9 --ttl 5m --tenant acme")).await;
    assert_eq!(status_at(&leader, &host_in(closed["url"].as_str().unwrap())).await, 502);
    let listed = json_of(&mut cluster.cli("sandbox link list web --tenant acme")).await;
    assert_eq!(listed["items"].as_array().unwrap().len(), 3);
    let backup = cluster.home.path().join("backup");
    json_of(cluster.cli("operator snapshot save").arg(&backup)).await;
    let backup = String::from_utf8_lossy(&std::fs::read(backup).unwrap()).into_owned();
    let records = format!("{listed}{:?}{}{backup}", leader.history("").await, cluster.server.log());
    assert!(backup.contains(&id) && !records.contains(&host[7..39]));

    // A visit wakes the sandbox.
    assert_eq!(owner.post("sandboxes/web/pause", json!({})).await.0, 200);
    assert_eq!(status_at(&standby, &host).await, 200);

    let mut endless = send(&leader, &host, "/endless", "").await;
    read_until(&mut endless, "begun").await;
    let sockets = [open_echo(&leader, &host).await, open_echo(&standby, &host).await, endless];
    let mut bystander = open_echo(&standby, &unmasked).await;
    assert_eq!(owner.delete(&format!("sandboxes/web/ports/9/links/{id}")).await.0, 404);
    assert_has(&owner.delete(&format!("sandboxes/web/ports/8000/links/{id}")).await.1, json!({"id": id}));
    assert_eq!([status_at(&standby, &host).await, status_at(&leader, &host).await], [404, 404]);
    for socket in sockets {
        assert_eq!(rest_of(socket).await.trim(), "");
    }
    bystander.write_all(b"still\n").await.unwrap();
    read_until(&mut bystander, "still\n").await;

    let (_, brief) = link(&owner, json!({"ttl_seconds": 3})).await;
    rest_of(open_echo(&standby, &brief).await).await;
    assert_eq!(status_at(&standby, &brief).await, 404);

    let (_, leaked) = leader.post("tokens", json!({"role": "tenant", "tenant": "acme"})).await;
    let nats_url = cluster.nats_url_with(leaked["token"].as_str().unwrap());
    let client =
        Client::connect(&nats_url, Default::default()).await.unwrap().as_tenant("acme".parse().unwrap());
    let web = "web".parse().unwrap();
    let spare = client.create_link(&web, 1, NewLink::default()).await.unwrap().link;
    assert_eq!(spare.expires_at.since(spare.created_at), Duration::from_hours(1));
    assert!(client.links(&web).await.unwrap().items.contains(&spare));
    assert_eq!(client.revoke_link(&web, &spare.id).await.unwrap(), spare);
    let of_leaked = host_in(&client.create_link(&web, 8000, NewLink::default()).await.unwrap().url);
    let socket = open_echo(&standby, &of_leaked).await;
    leader.delete(&format!("tokens/{}", leaked["id"].as_str().unwrap())).await;
    assert_eq!(status_at(&standby, &of_leaked).await, 404);
    rest_of(socket).await;

    // Visitors use up only their tenant's rate, and not that of its revocations.
    let (flooded, flooded_host) = link(&owner, json!({})).await;
    assert_eq!(leader.put("tenants/acme", json!({"max_requests_per_second": 1})).await.0, 200);
    until("a visitor is refused", async || status_at(&leader, &flooded_host).await == 429).await;
    assert_eq!(stranger.get("whoami").await.0, 200);
    assert_eq!(
        Http::new(&leader.url, &secret).delete(&format!("sandboxes/web/links/{flooded}")).await.0,
        200
    );
    leader.put("tenants/acme", json!({"max_requests_per_second": null})).await;

    cluster.server.signal(Signal::KILL);
    cluster.server.exit_code().await;
    standby.until_leading().await;
    assert_eq!([status_at(&standby, &unmasked).await, status_at(&standby, &host).await], [200, 404]);
    owner.delete("sandboxes/web").await;
    rest_of(bystander).await;
    assert_eq!(status_at(&standby, &unmasked).await, 404);
    assert_eq!(owner.list("sandboxes/web/links?").await.len(), 0);
    assert_eq!(owner.post("sandboxes/web/ports/8000/links", json!({})).await.0, 409);
    cluster.until_worker_is_clean().await;
    cluster.check_log().await;
}

#[tokio::test]
async fn ports_are_public_only_if_that_is_asked_for_and_a_link_needs_a_name_that_leads_to_the_server() {
    let cluster = Cluster::start("").await;
    let (http, _agent) = (&cluster.http, cluster.real_worker().await);
    let mut uids = Vec::new();
    for network in [json!({"allowPublicTraffic": true, "maskRequestHost": "app.test:${PORT}"}), json!({})] {
        let wanted = json!({"allow_internet_access": false, "network": network});
        let (status, made) = http.post("/sandboxes", wanted).await;
        assert!(status == 201 && made["trafficAccessToken"].is_string(), "{made}");
        let uid = made["sandboxID"].as_str().unwrap().to_owned();
        assert_has(&http.get(&format!("/sandboxes/{uid}")).await.1["network"], network);
        http.raw("PUT", &format!("sandboxes/{uid}/files?path=/tmp/server.py"), SERVER).await;
        http.shell(&uid, "setsid python3 /tmp/server.py >/dev/null 2>&1 &").await;
        let path = format!("sandboxes/{uid}/ports/8000/");
        until("the port is open", async || http.get(&path).await.0 == 200).await;
        uids.push(uid);
    }
    let [public, private] = &uids[..] else { unreachable!() };
    let host = format!("8000-{public}.sandboxes.test");
    let answer = visit(http, &host, "/v1/status", "").await;
    for words in ["GET /v1/status ", "\nhost: app.test:8000\r", &format!("x-forwarded-host: {host}"), "a=b\r"]
    {
        assert_says(&answer, words);
    }
    open_echo(http, &host).await;
    // On the dashboard's origin nothing may run.
    let by_header = format!("e2b-sandbox-id: {public}\r\ne2b-sandbox-port: 8000\r\n");
    assert_says(&visit(http, "fleet.test", "/", &by_header).await, "content-security-policy: sandbox");
    assert_eq!(status_at(http, &format!("8000-{private}.sandboxes.test")).await, 403);
    assert_eq!(status_at(http, &format!("49999-{public}.sandboxes.test")).await, 403);
    let envd = visit(http, &format!("49983-{public}.sandboxes.test"), "/files?path=/etc/passwd", "").await;
    assert_says(&envd, "401");
    let closed = visit(http, &format!("9-{public}.sandboxes.test"), "/", "").await;
    assert!(closed.contains(" 502 ") && closed.contains("port is not open"), "{closed}");
    http.delete(&format!("sandboxes/{public}")).await;
    assert_says(&visit(http, &host, "/", "").await, r#"{"code":502,"message":"The sandbox was not found""#);

    // The test's client calls the server `test`, and the CLI calls it by a loopback address.
    let (status, refusal) = http.post(&format!("sandboxes/{private}/ports/8000/links"), json!({})).await;
    assert!(status == 409 && refusal.to_string().contains("previews.url"), "{refusal}");
    let made = json_of(&mut cluster.cli(&format!("sandbox link create {private} 8000"))).await;
    let host = host_in(made["url"].as_str().unwrap());
    assert!(host.ends_with(".localhost:7420"), "{host}");
    assert_eq!(status_at(http, &host).await, 200);
    let revoke = format!("sandbox link revoke {private} {}", made["id"].as_str().unwrap());
    json_of(&mut cluster.cli(&revoke)).await;
    assert_says(&refusal_of(&mut cluster.cli(&revoke)).await, "has no link");
    http.delete("sandboxes?tenant=default").await;
    cluster.until_worker_is_clean().await;
}

#[tokio::test]
async fn an_operator_can_make_ports_public_for_the_creates_through_e2b_that_do_not_say() {
    let cluster = Cluster::start("[e2b]\npublic_traffic = true").await;
    let (http, _agent) = (&cluster.http, cluster.simulated_workers(1).await);
    for (network, is_public) in [(json!({}), true), (json!({"allowPublicTraffic": false}), false)] {
        let (_, made) = http.post("/sandboxes", json!({"network": network})).await;
        let (_, shown) = http.get(&format!("/sandboxes/{}", made["sandboxID"].as_str().unwrap())).await;
        assert_eq!(shown["network"]["allowPublicTraffic"], is_public, "{shown}");
    }
    assert_has(&http.claim(json!({})).await["spec"], json!({"ingress": null}));
}
