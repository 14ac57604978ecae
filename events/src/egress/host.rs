//! Host names in a sandbox's lists, and the entries of those lists, which are names or addresses.

use std::fmt;
use std::str::FromStr;

use smol_str::SmolStr;
use utoipa::openapi::{ObjectBuilder, RefOr, Schema, Type};
use utoipa::{PartialSchema, ToSchema};

use super::range::AddressRange;
use super::text::as_text;
use crate::{ApiError, excerpt};

const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// Such as `pypi.org`. `*.github.com` is every name below `github.com`, at any depth, but not `github.com` itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct HostPattern(SmolStr);

impl HostPattern {
    /// In lower case, with no final dot.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Letter case and a final dot make no difference.
    pub fn matches(&self, name: &str) -> bool {
        let name = name.strip_suffix('.').unwrap_or(name).as_bytes();
        match self.0.strip_prefix('*').map(str::as_bytes) {
            Some(suffix) => {
                name.len() > suffix.len() && name[name.len() - suffix.len()..].eq_ignore_ascii_case(suffix)
            }
            None => name.eq_ignore_ascii_case(self.0.as_bytes()),
        }
    }

    /// Of two patterns that match one name, the higher is the narrower.
    #[doc(hidden)]
    pub fn narrowness(&self) -> (bool, usize) {
        (!self.0.starts_with('*'), self.0.len())
    }
}

impl FromStr for HostPattern {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let pattern = text.trim();
        let pattern = pattern.strip_suffix('.').unwrap_or(pattern);
        let name = pattern.strip_prefix("*.").unwrap_or(pattern);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
        };
        // Programs read such a name as an address.
        let is_numeric =
            name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
        if pattern.len() <= MAX_NAME_BYTES && name.split('.').all(is_label) && !is_numeric {
            return Ok(Self(pattern.to_ascii_lowercase().into()));
        }
        let fix = match text.is_ascii() {
            true => "write one such as pypi.org or *.github.com, with no scheme, port or path",
            false => "write it in its ASCII form, which starts with xn--",
        };
        Err(ApiError::invalid(format!("{} is not a host name: {fix}", excerpt(text))))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

as_text!(HostPattern, "a host name");

/// One entry of `allow` or `deny`: `203.0.113.0/24`, one address, `pypi.org` or `*.github.com`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    Range(AddressRange),
    Host(HostPattern),
}

impl PartialSchema for Destination {
    fn schema() -> RefOr<Schema> {
        let about =
            "Such as `203.0.113.0/24`, one address, `pypi.org`, or `*.github.com` for every name below that.";
        ObjectBuilder::new().schema_type(Type::String).description(Some(about)).into()
    }
}

impl ToSchema for Destination {}

impl FromStr for Destination {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        match (text.parse(), text.parse()) {
            (Ok(range), _) => Ok(Self::Range(range)),
            (_, Ok(host)) => Ok(Self::Host(host)),
            (Err(_), Err(not_a_name)) if !text.is_ascii() => Err(not_a_name),
            (Err(_), Err(_)) => Err(ApiError::invalid(format!(
                "{} is neither an address range nor a host name: write one such as 203.0.113.0/24, pypi.org or \
                 *.github.com, with no scheme, port or path",
                excerpt(text)
            ))),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Host(host) => host.fmt(f),
        }
    }
}

as_text!(Destination, "an address range or a host name");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_matches_whole_labels_below_its_name_and_nothing_else() {
        for (pattern, matching, others) in [
            (" PyPI.org.", "pypi.org PYPI.ORG.", "a.pypi.org xpypi.org pypi.org.evil.test pypi.org.."),
            ("*.github.com", "api.github.com a.b.GitHub.com.", "github.com .github.com xgithub.com é"),
        ] {
            let pattern: HostPattern = pattern.parse().unwrap();
            assert!(matching.split(' ').all(|name| pattern.matches(name)), "{pattern}");
            assert_eq!(others.split(' ').find(|name| pattern.matches(name)), None);
        }
    }

    #[test]
    fn what_is_neither_a_name_nor_a_range_is_refused() {
        let long = ["a"; 128].join(".");
        let odd = "* *. *.* a.*.com *a.com a..com .a.com a.com:443 https://a.com a.com/b 1.1.1.1/33 999.1.1.1 1.1 é.fr";
        for text in odd.split(' ').chain(["", "a b.com", "a.com\r\nb.com", &long, &"a".repeat(64)]) {
            assert!(text.parse::<Destination>().is_err(), "{text:?} was accepted");
        }
        assert!(matches!("1.1.1.1".parse(), Ok(Destination::Range(_))));
        assert!(matches!("1password.com".parse(), Ok(Destination::Host(_))));
    }
}
