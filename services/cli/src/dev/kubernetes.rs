//! What `dev` gives kubectl: the Sandbox API, and a kubeconfig for it.

use std::net::SocketAddr;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rcgen::CertifiedKey;
use sandfleet_bus::Security;
use serde_json::json;
use tokio::process::Command;

use super::child::Child;
use super::folder::Folder;
use super::options::reachable;
use crate::daemons::KubernetesIsUp;
use crate::private_file::write_private;
use crate::target::pass_on;

const NAME: &str = "sandfleet-dev";

pub(super) struct LocalKubernetes {
    pub child: Child,
    pub kubeconfig: PathBuf,
    pub address: SocketAddr,
}

impl LocalKubernetes {
    /// Returns when it listens. `url` is the fleet's.
    pub async fn start(
        listen: SocketAddr,
        url: &str,
        folder: &Folder,
        security: &Security,
    ) -> anyhow::Result<Self> {
        let home = folder.subfolder("kubernetes")?;
        let names = [reachable(listen).ip().to_string(), "localhost".to_owned()];
        let CertifiedKey { cert, signing_key } = rcgen::generate_simple_self_signed(names)?;
        write_private(&home.join("cert.pem"), &cert.pem())?;
        write_private(&home.join("key.pem"), &signing_key.serialize_pem())?;

        let token = &folder.secrets.token;
        let command = |listen: SocketAddr| {
            let mut command = Command::new(std::env::current_exe()?);
            command.args(["kubernetes", "--json", "--listen", &listen.to_string()]);
            command.arg("--tls-cert").arg(home.join("cert.pem")).arg("--tls-key").arg(home.join("key.pem"));
            command.env("SANDFLEET_URL", url).env("SANDFLEET_TOKEN", token);
            for variable in ["SANDFLEET_NATS", "SANDFLEET_REGION", "SANDFLEET_METRICS_LISTEN"] {
                command.env_remove(variable);
            }
            pass_on(security, &mut command);
            anyhow::Ok(command)
        };
        let mut child = Child::spawn("the Kubernetes API", command(listen)?)?;
        let KubernetesIsUp { listen, .. } = child.announcement().await?;
        child.restart_with(command(listen)?);

        let address = reachable(listen);
        let authority = BASE64_STANDARD.encode(cert.pem());
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{
                "name": NAME,
                "cluster": {"server": format!("https://{address}"), "certificate-authority-data": authority},
            }],
            "users": [{"name": NAME, "user": {"token": token}}],
            "contexts": [{"name": NAME, "context": {"cluster": NAME, "user": NAME, "namespace": "default"}}],
            "current-context": NAME,
        });
        let kubeconfig = folder.path.join("kubeconfig");
        write_private(&kubeconfig, &serde_json::to_string_pretty(&config)?)?;
        Ok(Self { child, kubeconfig, address })
    }
}
