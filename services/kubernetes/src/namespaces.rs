//! Which namespaces are served, and the tenant that each one is.

use sandfleet_events::{Build, TenantId};

/// Where a restore puts sandboxes whose owner it cannot tell.
const LOST_AND_FOUND: &str = "lost-and-found";

#[derive(Clone, Debug, Default)]
pub struct Namespaces {
    /// Names, or their beginnings with a `*`. With none, all.
    patterns: Vec<String>,
}

/// A label of RFC 1123, as a namespace's name is.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= 63 && is_dns_part(text)
}

pub fn is_dns_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_part)
}

fn is_dns_part(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !text.is_empty() && text.bytes().all(is_plain) && !text.starts_with('-') && !text.ends_with('-')
}

impl Namespaces {
    pub fn new(patterns: &[String]) -> anyhow::Result<Self> {
        let patterns: Vec<_> = patterns.iter().map(|pattern| pattern.trim().to_owned()).collect();
        for pattern in &patterns {
            let example =
                pattern.strip_suffix('*').map_or_else(|| pattern.clone(), |start| format!("{start}a"));
            anyhow::ensure!(
                is_dns_label(&example),
                "--namespaces: {pattern:?} matches no namespace: write a name, or its beginning and a *"
            );
        }
        Ok(Self { patterns })
    }

    /// Else why it has none.
    pub fn tenant_of(&self, namespace: &str) -> Result<TenantId, &'static str> {
        let matches = |pattern: &String| {
            pattern.strip_suffix('*').map_or(pattern == namespace, |start| namespace.starts_with(start))
        };
        let tenant = namespace.parse::<TenantId>().ok().filter(|_| is_dns_label(namespace));
        let tenant =
            tenant.ok_or("it is not a valid name: use up to 63 lower-case letters, digits and '-'")?;
        if tenant == Build::shared_tenant() || namespace == LOST_AND_FOUND {
            return Err("sandfleet keeps the tenant of that name for itself: use another namespace");
        }
        if !self.patterns.is_empty() && !self.patterns.iter().any(matches) {
            return Err("it is not among the --namespaces of `sandfleet kubernetes`: use one that is");
        }
        Ok(tenant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_pattern_reaches_a_reserved_tenant_or_a_name_that_is_no_namespace() {
        for patterns in [vec![], vec!["*".to_owned()]] {
            let namespaces = Namespaces::new(&patterns).unwrap();
            assert!(namespaces.tenant_of("team-a").is_ok());
            for name in ["sandfleet-builds", "lost-and-found", " lost-and-found", "A", "a_b", "a-", ""] {
                assert!(namespaces.tenant_of(name).is_err(), "{name:?}");
            }
        }
        let some = Namespaces::new(&["ci".to_owned(), " team-*".to_owned()]).unwrap();
        assert_eq!(
            ["ci", "cid", "team-a", "a"].map(|name| some.tenant_of(name).is_ok()),
            [true, false, true, false]
        );
        assert!(Namespaces::new(&["*-a".to_owned()]).is_err());
    }
}
