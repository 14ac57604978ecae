//! Where browsers find links.

use sandfleet_events::{ApiError, excerpt};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A host name has 253 bytes, of which a link's own label takes 40.
const MAX_DOMAIN_BYTES: usize = 213;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Previews {
    /// The URL of a link, with `*` for its own name, such as `https://*.previews.example.com`. With none, only a
    /// caller on the server's own machine gets links, under `localhost`.
    pub url: Option<String>,
}

impl Previews {
    /// In lower case, and with no `/` at its end.
    pub fn pattern(&self) -> Option<String> {
        self.url.as_ref().map(|url| url.trim().trim_end_matches('/').to_ascii_lowercase())
    }

    pub(super) fn check(&self) -> Result<(), ApiError> {
        match self.pattern().filter(|pattern| !is_pattern(pattern)) {
            Some(pattern) => Err(ApiError::invalid(format!(
                "previews.url is {}: write it like https://*.previews.example.com, with a port if it needs one",
                excerpt(&pattern)
            ))),
            None => Ok(()),
        }
    }
}

fn is_pattern(pattern: &str) -> bool {
    let Some(("http" | "https", authority)) = pattern.split_once("://*.") else { return false };
    let (domain, port) = authority.split_once(':').unwrap_or((authority, "443"));
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    // A browser takes a name that ends in a number for an address.
    let is_address = domain.rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok());
    domain.len() <= MAX_DOMAIN_BYTES
        && domain.split('.').all(is_label)
        && !is_address
        && port.parse::<u16>().is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_must_give_each_link_a_host_name_of_its_own() {
        let is_taken = |url: &str| Previews { url: Some(url.to_owned()) }.check().is_ok();
        assert!(["https://*.a.example", "HTTP://*.Localhost:7420/"].into_iter().all(is_taken));
        for url in
            ["a.example", "https://a.example/*", "https://*.a.example/b", "ftp://*.a", "http://*.10.0.0.1"]
        {
            assert!(!is_taken(url), "{url}");
        }
    }
}
