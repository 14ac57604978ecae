//! Snapshots of a sandbox that is writing.

use serde_json::json;

use crate::harness::{Http, assert_has};

/// It replaces a hundred files in order, round after round, each with the number of its round.
const WRITER: &str = "
import itertools, os
os.mkdir('files')
for round in itertools.count():
    for number in range(100):
        with open('draft', 'wb') as file:
            file.write(b'%015d\\n' % round * 4096)
        os.rename('draft', f'files/{number:02}')
    open('began', 'w').close()
";

pub async fn one_without_an_image_is_of_one_instant(http: &Http) {
    http.claim(json!({"id": "writer", "cpu_millis": 2000, "command": ["python3", "-IS", "-c", WRITER]}))
        .await;
    let prepare =
        "until [ -e began ]; do sleep 0.02; done; echo kept > a; ln a b; ln -s /etc/passwd link; chmod 750 a";
    http.shell("writer", prepare).await;
    let (status, template) = http.post("sandboxes/writer/snapshot", json!({"name": "instant"})).await;
    assert!((200..300).contains(&status), "{template}");
    let goes_on = "rm began; until [ -e began ]; do sleep 0.02; done";
    assert_has(&http.shell("writer", goes_on).await, json!({"exit_code": 0}));
    http.delete("sandboxes/writer").await;

    http.claim(json!({"id": "instant", "template": "instant"})).await;
    let listing = http.shell("instant", "head -qn1 files/*").await;
    let rounds: Vec<u64> =
        listing["stdout"].as_str().unwrap().lines().map(|line| line.parse().unwrap()).collect();
    assert!(
        rounds.len() == 100 && rounds.is_sorted_by(|a, b| a >= b) && rounds[0] - rounds[99] <= 1,
        "{rounds:?}"
    );
    let details = http.shell("instant", "cat b; stat -c '%a %h' a; readlink link").await;
    assert_eq!(details["stdout"], "kept\n750 2\n/etc/passwd\n");
    http.delete("sandboxes/instant").await;
}
