//! The parts of the interface that have no schema, as the real code tells of them.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use sandfleet_bus::internal::{Bus, EventLog};
use sandfleet_events::Encoding;
use sandfleet_executor::{AwsSettings, Programs};
use sandfleet_model::Settings;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Map, Value, json};

use crate::harness::{Cluster, outcome, repository, soon};

const VERBS: [&str; 9] = ["claim", "get", "list", "renew", "pause", "resume", "release", "exec", "logs"];
/// No field has this name, and it is a valid id.
const ANY: &str = "NAME";

/// The fields that the refusal of [`ANY`] lists.
fn known_fields(refusal: &str) -> Option<Vec<&str>> {
    let (_, known) = refusal.split_once(&format!("unknown field `{ANY}`"))?;
    Some(known.split('`').skip(1).step_by(2).collect())
}

fn keys_under<T: DeserializeOwned>(path: &[&str]) -> Vec<String> {
    let probe = path.iter().chain(&[ANY]).rev().fold(json!(0), |inner, name| json!({*name: inner}));
    let refusal = serde_json::from_value::<T>(probe).err().map(|error| error.to_string()).unwrap_or_default();
    let is_map_of_tables = refusal.contains("expected struct").then(|| vec![ANY]);
    match known_fields(&refusal).or(is_map_of_tables) {
        Some(names) => names.iter().flat_map(|name| keys_under::<T>(&[path, &[name]].concat())).collect(),
        None => vec![path.join(".")],
    }
}

pub fn config_keys() -> Value {
    json!({"server": keys_under::<Settings>(&[]), "executor": keys_under::<Programs>(&[]),
           "aws": keys_under::<AwsSettings>(&[])})
}

/// The lines of each of its messages and services.
pub fn expander() -> Value {
    let text = std::fs::read_to_string(repository().join("services/expander/expander.proto")).unwrap();
    let (mut blocks, mut block) = (BTreeMap::<_, Vec<_>>::new(), "file");
    for line in text.lines().filter_map(|line| line.split("//").next()).map(str::trim) {
        match line.strip_suffix(" {") {
            Some(name) => block = name,
            None if line.len() > 1 => blocks.entry(block).or_default().push(line),
            None => {}
        }
    }
    json!(blocks)
}

fn field_names(message: &[u8]) -> Vec<String> {
    Encoding::of(message).decode::<BTreeMap<String, IgnoredAny>>(message).unwrap().into_keys().collect()
}

async fn fields_on(bus: &Bus, subject: String) -> Vec<String> {
    let mut messages = bus.nats.subscribe(subject).await.unwrap();
    field_names(&soon("a server speaks", messages.next()).await.unwrap().payload)
}

pub async fn bus(cluster: &Cluster) -> Value {
    #[derive(Deserialize)]
    struct Envelope {
        format: u32,
        body: Bytes,
    }
    let bus = cluster.bus().await;
    let subjects = &bus.subjects;
    let mut verbs = Map::new();
    for verb in VERBS {
        let answer =
            bus.nats.request(subjects.api("default", verb), json!({ANY: 0}).to_string().into()).await;
        let answer: Value = serde_json::from_slice(&answer.unwrap().payload).unwrap();
        verbs.insert(
            verb.to_owned(),
            json!(known_fields(answer["error"]["message"].as_str().unwrap()).expect(verb)),
        );
    }
    let streams = bus.jetstream().streams().map_ok(|stream| (stream.config.name, stream.config.subjects));
    let streams: BTreeMap<_, _> = streams.try_collect().await.unwrap();
    let frame = EventLog::open(&bus).await.unwrap().entry(1).await.unwrap().unwrap().bytes;
    let Envelope { format, body } = Encoding::MessagePack.decode(&frame).unwrap();
    json!({
        "subjects": [
            subjects.api("TENANT", "VERB"), subjects.claims("TENANT"), subjects.heartbeats("WORKER"),
            subjects.epochs("WORKER"), subjects.orders("WORKER"), subjects.reports("WORKER"),
            subjects.pieces("WORKER"), subjects.join("TOKEN"), subjects.machines("POOL"),
            subjects.executors("POOL"), subjects.decisions("POOL", "KIND"), subjects.log(), subjects.leader(),
            subjects.beacons(), subjects.presence(), subjects.resignations(), subjects.keys(),
            subjects.tunnel_to_agent("WORKER", "INSTANCE", "TUNNEL"), subjects.tunnel_to_server("WORKER", "TUNNEL"),
        ],
        "streams": streams,
        "verbs": verbs,
        "frame": {"format": format, "envelope": field_names(&frame), "body": field_names(&body)},
        "beacon": fields_on(&bus, subjects.beacons()).await,
        "presence": fields_on(&bus, subjects.presence()).await,
    })
}

/// The entries of each section of a help text, each on one line.
pub fn entries(help: &str) -> Vec<(&str, String)> {
    let (mut entries, mut section) = (Vec::<(&str, String)>::new(), "");
    for line in help.lines().filter(|line| !line.is_empty()) {
        match (line.len() - line.trim_start().len(), entries.last_mut()) {
            (0, _) => section = line,
            (..=6, _) | (_, None) => entries.push((section, line.trim().to_owned())),
            (_, Some((_, entry))) => *entry += &format!("  {}", line.trim()),
        }
    }
    entries
}

/// An option's names, its variable, its choices, and its default unless that is prose.
fn describe(entry: &str) -> (String, Value) {
    let names = entry.split("  ").next().unwrap();
    let entry = entry.split_whitespace().collect::<Vec<_>>().join(" ");
    let note = |name| Some(entry.split_once(&format!("[{name}: "))?.1.split_once(']')?.0);
    let mut about = Map::new();
    about.extend(note("env").map(|variable| ("env".into(), variable.split('=').next().into())));
    about.extend(
        note("default").filter(|text| !text.contains(' ')).map(|text| ("default".into(), text.into())),
    );
    about.extend(note("possible values").map(|words| ("values".into(), words.split(", ").collect())));
    (names.to_owned(), about.into())
}

pub async fn commands(cluster: &Cluster) -> Value {
    let (mut commands, mut unread) = (BTreeMap::new(), vec![String::new()]);
    while let Some(words) = unread.pop() {
        let (code, help, stderr) = outcome(&mut cluster.cli(&format!("{words} -h"))).await;
        assert_eq!(code, 0, "{stderr}");
        let mut options = Map::new();
        for (section, entry) in entries(&help) {
            let first = entry.split(' ').next().unwrap();
            if section == "Commands:" {
                unread.extend((first != "help").then(|| format!("{words} {first}")));
            } else if entry.starts_with(['-', '<', '[']) && (section != "Global options:" || words.is_empty())
            {
                let (names, mut about) = describe(&entry);
                if !entry.starts_with('-') {
                    about["position"] = options.len().into();
                }
                options.insert(names, about);
            }
        }
        commands.insert(format!("sandfleet{words}"), options);
    }
    json!(commands)
}
