//! The text of each file that `init` writes. Paths in them are relative, so that a folder can be moved.

use std::collections::BTreeMap;
use std::path::Path;

use super::hosts::Host;
use super::hub::{LINK_FILE, Link};
use super::layout::Layout;
use super::secrets::{Purpose, Secrets};

pub const ACCOUNTS: &str = include_str!("../../../../deploy/nats-accounts.conf");
pub const HUB_ACCOUNTS: &str = include_str!("../../../../deploy/nats-hub-accounts.conf");
const SCRIPT: &str = "#!/bin/sh\nset -eu\ncd \"$(dirname \"$0\")\"\n";
/// NATS stays up after a failed write, and stores nothing more until it is restarted. The patterns match only the
/// start of a message, since later parts can come from a client.
pub(super) const RESTART_AFTER_FULL_DISK: &str = r#"# After a failed write NATS stores nothing more. It is stopped once its disk has room, for a supervisor to start it again.
data=${SANDFLEET_NATS_DATA:-data}
mkdir -p "$data"
has_room() { [ $(($(stat -f -c '%a * %S' "$data"))) -ge 8388608 ]; }
has_room || { echo "NATS is not started, since the disk of $data has less than 8 MiB free: make room" >&2; exit 1; }
stop_once_there_is_room() {
    echo "NATS could not write to $data, and will be stopped once that disk has 8 MiB free"
    until has_room; do kill -0 $$ 2>/dev/null || return 0; sleep 1; done
    kill $$
}
pass_on_messages() {
    trap '' HUP INT TERM
    failed=
    while IFS= read -r line; do
        printf '%s\n' "$line" || true
        case $failed${line#*] *] } in
        "JetStream out of "*"will be DISABLED" | "Filestore ["*"] Critical write error"* | "RAFT ["*"] Critical write error"*)
            failed=yes
            stop_once_there_is_room &
        esac
    done
}
[ -p "$data/messages" ] || mkfifo "$data/messages"
pass_on_messages <"$data/messages" >&2 &
exec 2>"$data/messages"
rm "$data/messages"
"#;
/// Raft knows a node by its name. Under its old one, a node that has lost its data would vote as if it had it.
const NAME_BY_DATA: &str = r#"# The node's name goes with its data. If that is lost, it joins as a new node, which autopilot puts in the old one's place.
data=${SANDFLEET_NATS_DATA:-data}
if [ ! -d "$data/jetstream" ]; then
    mkdir -p "$data"
    od -An -N4 -tx4 /dev/urandom | tr -s ' ' - >"$data/name-suffix"
    sync "$data/name-suffix" "$data"
fi
[ ! -f "$data/name-suffix" ] || set -- --name "NAME$(cat "$data/name-suffix")" "$@"
"#;
const START_NATS: &str = r#"# A package of sandfleet brings its own nats-server.
own=$(command -v sandfleet) && PATH=$(dirname "$(realpath "$own")")/../libexec/sandfleet:$PATH
# NATS reads the value as a part of its config, hence the inner quotes.
export SANDFLEET_NATS_DATA="\"${SANDFLEET_NATS_DATA:-data}\""
exec "${SANDFLEET_NATS_SERVER:-nats-server}" --config nats.conf "$@""#;
const SYNC: &str = "  # By default NATS acknowledges a write before it is on disk, and a power cut can lose it.\n  sync_interval: always\n";
const PINGS: &str = "\n# A link that has gone silent is dropped after 15 s, and not after 6 minutes.\nping_interval: \"5s\"\n";
const TLS: &str = "cert_file: cert.pem, key_file: key.pem, ca_file: ca.pem, timeout: 5";

/// By their paths within the cluster's folder.
pub(super) type Texts = BTreeMap<String, String>;

pub(super) struct Cluster<'a> {
    pub layout: &'a Layout,
    pub secrets: &'a Secrets,
}

fn urls(start: &str, hosts: &[Host]) -> String {
    hosts.iter().map(|host| format!("{start}{host}")).collect::<Vec<_>>().join(",")
}

fn exports(variables: &[(&str, &str)]) -> String {
    variables
        .iter()
        .map(|(name, value)| format!("export SANDFLEET_{name}='{}'\n", value.replace('\'', r"'\''")))
        .collect()
}

impl Cluster<'_> {
    /// NATS's nodes, and then the servers.
    pub fn hosts(&self) -> impl Iterator<Item = (&Host, Purpose)> {
        let nodes = self.layout.nodes.iter().map(|node| (node, Purpose::Nats));
        nodes.chain(self.layout.servers.iter().map(|server| (server, Purpose::Server)))
    }

    /// Every file but the hosts' certificates and keys.
    pub fn texts(&self, root: &Path) -> anyhow::Result<Texts> {
        let authority = ("ca.pem", self.secrets.certificate.clone());
        let mut texts = Texts::new();
        let mut add = |path: String, text: String| texts.insert(path, format!("{}\n", text.trim_end()));
        for (host, purpose) in self.hosts() {
            let files =
                if purpose == Purpose::Nats { self.node_files(host)? } else { self.server_files(host) };
            for (name, text) in files.into_iter().chain([authority.clone()]) {
                add(format!("{}/{name}", host.label(purpose.name())), text);
            }
        }
        let shared = if self.layout.is_hub() { self.hub_files(root)? } else { self.client_files(root) };
        for (name, text) in shared.into_iter().chain([authority]) {
            add(name.to_owned(), text);
        }
        Ok(texts)
    }

    fn node_files(&self, node: &Host) -> anyhow::Result<Vec<(&'static str, String)>> {
        let name = node.label(Purpose::Nats.name());
        let listen = node.listen();
        let tags =
            node.zone.as_ref().map(|zone| format!("server_tags: [\"zone:{zone}\"]\n")).unwrap_or_default();
        let is_joined = self.layout.is_hub() || self.layout.hub.is_some();
        let domain =
            if is_joined { format!("  domain: \"{}\"\n", self.layout.region) } else { String::new() };
        // A hub holds only copies, and fetches again what a power cut takes.
        let sync = if self.layout.is_hub() { "" } else { SYNC };
        let mut config = format!(
            "server_name: \"{name}\"\n{tags}listen: \"{listen}\"\nclient_advertise: \"{node}\"\ntls {{ {TLS} }}\n\n\
             jetstream {{\n  store_dir: $SANDFLEET_NATS_DATA\n{domain}{sync}}}\n\ninclude nats-accounts.conf\n"
        );
        if self.layout.nodes.len() > 1 {
            let route = node.route()?;
            let password = &self.secrets.route_password;
            let others = self
                .layout
                .nodes
                .iter()
                .map(|other| Ok(format!("    \"nats://route:{password}@{}\"\n", other.route()?)));
            config += &format!(
                "\ncluster {{\n  name: \"sandfleet-{}\"\n  listen: \"{}\"\n  advertise: \"{route}\"\n  tls {{ {TLS} }}\n  \
                 authorization {{ user: route, password: \"{password}\" }}\n  routes: [\n{}  ]\n}}\n",
                self.layout.region,
                route.listen(),
                others.collect::<anyhow::Result<String>>()?
            );
        }
        config += &self.leaf_nodes(node)?;
        let Secrets { nats_password, nats_system_password, issuer_key, link_password, .. } = self.secrets;
        let accounts = [
            ("NATS_PASSWORD", nats_password),
            ("NATS_SYSTEM_PASSWORD", nats_system_password),
            ("NATS_ISSUER_KEY", issuer_key),
            ("HUB_PASSWORD", link_password),
        ]
        .iter()
        .fold(
            if self.layout.is_hub() { HUB_ACCOUNTS } else { ACCOUNTS }.to_owned(),
            |text, (name, value)| text.replace(&format!("$SANDFLEET_{name}"), &format!("\"{value}\"")),
        );
        // A hub has no autopilot, and only copies to lose.
        let has_votes = self.layout.nodes.len() > 1 && !self.layout.is_hub();
        let naming = if has_votes { NAME_BY_DATA.replace("NAME", &name) } else { String::new() };
        let mut files = vec![
            ("nats.conf", config),
            ("nats-accounts.conf", accounts),
            ("start", format!("{SCRIPT}{RESTART_AFTER_FULL_DISK}{naming}{START_NATS}")),
        ];
        files.extend(self.layout.hub.as_ref().map(|hub| ("hub-ca.pem", hub.certificate.clone())));
        Ok(files)
    }

    fn leaf_nodes(&self, node: &Host) -> anyhow::Result<String> {
        let inner = match &self.layout.hub {
            Some(Link { addresses, password, .. }) => {
                let urls: String = addresses
                    .iter()
                    .map(|address| format!("      \"tls://region:{password}@{address}\"\n"))
                    .collect();
                format!(
                    "  remotes: [{{\n    account: SANDFLEET\n    tls {{ ca_file: hub-ca.pem, timeout: 5 }}\n    urls: [\n{urls}    ]\n  }}]\n"
                )
            }
            None if self.layout.is_hub() => {
                format!("  listen: \"{}\"\n  no_advertise: true\n  tls {{ {TLS} }}\n", node.link()?.listen())
            }
            None => return Ok(String::new()),
        };
        Ok(format!("{PINGS}leafnodes {{\n{inner}}}\n"))
    }

    /// For regions to join, and for auditors and executors that follow them from the hub.
    fn hub_files(&self, folder: &Path) -> anyhow::Result<[(&'static str, String); 2]> {
        let Secrets { nats_password, link_password, certificate, admin_token, .. } = self.secrets;
        let link = Link {
            addresses: self
                .layout
                .nodes
                .iter()
                .map(|node| Ok(node.link()?.to_string()))
                .collect::<anyhow::Result<_>>()?,
            password: link_password.clone(),
            certificate: certificate.clone(),
            admin_token: admin_token.clone(),
        };
        let variables = exports(&[
            ("CA_FILE", &folder.join("ca.pem").to_string_lossy()),
            ("NATS", &urls(&format!("tls://sandfleet:{nats_password}@"), &self.layout.nodes)),
        ]);
        Ok([(LINK_FILE, serde_json::to_string_pretty(&link)?), ("hub.env", variables)])
    }

    fn server_files(&self, server: &Host) -> Vec<(&'static str, String)> {
        let Secrets { admin_token, nats_password, nats_system_password, issuer_seed, .. } = self.secrets;
        let variables = exports(&[
            ("REGION", self.layout.region.as_str()),
            ("CA_FILE", "ca.pem"),
            ("NATS", &urls(&format!("tls://sandfleet:{nats_password}@"), &self.layout.nodes)),
            ("NATS_SYSTEM", &urls(&format!("tls://system:{nats_system_password}@"), &self.layout.nodes)),
            ("NATS_ISSUER", issuer_seed),
            ("ADMIN_TOKEN", admin_token),
        ]);
        let start = format!(
            "{SCRIPT}. ./server.env\nexec sandfleet server --name {} --listen '{}' --tls-cert cert.pem --tls-key key.pem \"$@\"",
            server.label(Purpose::Server.name()),
            server.listen()
        );
        vec![("server.env", variables), ("start", start)]
    }

    fn client_files(&self, folder: &Path) -> [(&'static str, String); 2] {
        let authority = folder.join("ca.pem");
        let common =
            exports(&[("REGION", self.layout.region.as_str()), ("CA_FILE", &authority.to_string_lossy())]);
        let admin = exports(&[
            ("URL", &urls("https://", &self.layout.servers)),
            ("TOKEN", &self.secrets.admin_token),
        ]);
        [
            ("admin.env", common.clone() + &admin),
            ("worker.env", common + &exports(&[("NATS", &urls("tls://", &self.layout.nodes))])),
        ]
    }
}
