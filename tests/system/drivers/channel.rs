//! The guest's channel, with streams that stall and agents that die in the middle of a frame.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Bench;
use crate::guest::client::Guest;
use crate::harness::{soon, until};

/// More than all the buffers between a test and a guest.
const FILE_BYTES: usize = 4 << 20;
const REPLACE: &str = "POST /files?path=large HTTP/1.1\r\ncontent-type: application/octet-stream\r\n";

async fn until_it_answers(bench: &Bench, script: &str) -> String {
    until("the agent answers", async || bench.cluster.http.get("sandboxes/a/usage").await.0 == 200).await;
    bench.run("a", script).await
}

/// Writes the start of the longest frame, as an agent does that dies within one.
fn cut_a_frame(folder: &Path) {
    let mut options = File::options();
    options.write(true).custom_flags(rustix::fs::OFlags::NONBLOCK.bits().cast_signed());
    options.open(folder.join("to-guest")).unwrap().write_all(b"D\0\0\0\x01\0\0\xff\xf3half").unwrap();
}

pub async fn no_stream_holds_up_another_and_a_new_agent_takes_the_channel_up(bench: &mut Bench) {
    let folder = bench.claim_as_is(json!({"id": "a", "cpu_millis": 2000})).await;
    let guest = Guest::of(&bench.cluster, "a").await;
    let before = bench.run("a", &format!("head -c {FILE_BYTES} /dev/urandom > large; cksum large")).await;

    let mut download = guest.connect().await;
    download.write_all(b"GET /files?path=large HTTP/1.1\r\n\r\n").await.unwrap();
    soon("the download begins", download.read_u8()).await.unwrap();
    let mut upload = guest.connect().await;
    upload.write_all(format!("{REPLACE}content-length: {FILE_BYTES}\r\n\r\n").as_bytes()).await.unwrap();
    soon("the upload is taken", upload.write_all(&vec![7; FILE_BYTES - 1])).await.unwrap();
    // Programs that were made for containers write their logs there.
    assert_eq!(bench.run("a", "{ echo log > /proc/1/fd/1; } 2>/dev/null; echo passes").await, "passes");
    soon("the download goes on", download.read_exact(&mut vec![0; FILE_BYTES / 2])).await.unwrap();

    // The upload lacks one byte, which nothing that the next agent sends may stand in for.
    bench.agent.kill().await;
    bench.agent.start_again();
    assert_eq!(until_it_answers(bench, "cksum large").await, before);

    bench.agent.kill().await;
    cut_a_frame(&folder);
    bench.agent.start_again();
    assert_eq!(until_it_answers(bench, "cksum large").await, before);

    // The same under an agent that lives. Its session breaks, and the server repeats the call on the next.
    cut_a_frame(&folder);
    let exec = json!({"command": ["wc", "-c"], "stdin": "x".repeat(100_000)});
    assert_eq!(bench.cluster.http.post("sandboxes/a/exec", exec).await.1["stdout"], "100000\n");
}
