//! What `dev` gives E2B's SDKs.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::Path;

use hyper::Method;
use sandfleet_events::{ErrorCode, IssuedToken, TokenId, e2b_key_of};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::client::{Call, Client, has_code};
use crate::private_file::write_private;

const TOKEN_FILE: &str = "e2b-token";
const TENANT: &str = "tenants/default";

/// A token of tenant `default`, whose sandboxes the other commands see with no option. The token is kept in `home`, and made
/// anew if it has been revoked.
pub(super) async fn tenant_token(client: &Client, home: &Path) -> anyhow::Result<String> {
    let exists = async |path: String| match client.call::<IgnoredAny>(&Call::get(path)).await {
        Err(error) if has_code(&error, ErrorCode::NotFound) => Ok(false),
        outcome => outcome.map(|_| true),
    };
    let kept = std::fs::read_to_string(home.join(TOKEN_FILE)).unwrap_or_default();
    if let Some(id) = TokenId::in_secret(&kept)
        && exists(format!("tokens/{id}")).await?
    {
        return Ok(kept.trim().to_owned());
    }
    // The token would create the tenant, with a limit that the admin's claims in its name have not had.
    if !exists(TENANT.to_owned()).await? {
        client
            .call::<IgnoredAny>(&Call::new(Method::PUT, TENANT).json(&json!({"max_waiting": null})))
            .await?;
    }
    let wanted = json!({"role": "tenant", "tenant": "default", "name": "e2b"});
    let IssuedToken { token, .. } = client.call(&Call::post("tokens", &wanted)).await?;
    write_private(&home.join(TOKEN_FILE), &token)?;
    Ok(token)
}

/// SDKs before 2.3.4 know no `E2B_API_URL`, and send the key to `api.` and the domain, which by default is E2B's own.
pub(super) fn variables(server: SocketAddr, token: &str) -> BTreeMap<String, String> {
    let variables = [
        ("E2B_API_URL", format!("http://{server}")),
        ("E2B_SANDBOX_URL", format!("http://{server}")),
        ("E2B_VOLUME_API_URL", format!("http://{server}")),
        ("E2B_API_KEY", e2b_key_of(token)),
        ("E2B_DOMAIN", format!("localhost:{}", server.port())),
    ];
    variables.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
