//! What a request's path and method ask for.

use axum::http::Method;
use percent_encoding::percent_decode_str;

use crate::access::Verb;
use crate::kind::{Kind, VERSION};

const MAX_SEGMENTS: usize = 8;
pub const SCALE: &str = "scale";
pub const STATUS: &str = "status";

/// Each list is the rest of the path.
pub enum Route {
    Liveness,
    Readiness,
    Version,
    Metrics,
    OpenApi(Vec<String>),
    Core(Vec<String>),
    Discovery(Vec<String>),
    Objects(Target),
    Unknown,
}

pub struct Target {
    pub kind: Kind,
    /// None stands for all.
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub subresource: Option<&'static str>,
}

impl Route {
    pub fn of(path: &str) -> Self {
        let segments = path.trim_matches('/').split('/').take(MAX_SEGMENTS + 1);
        let decoded: Vec<_> =
            segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let segments: Vec<&str> = decoded.iter().map(|segment| &**segment).collect();
        let owned = |rest: &[&str]| rest.iter().map(|segment| (*segment).to_owned()).collect();
        match &segments[..] {
            ["healthz" | "livez"] => Self::Liveness,
            ["readyz"] => Self::Readiness,
            ["version"] => Self::Version,
            ["metrics"] => Self::Metrics,
            ["openapi", rest @ ..] => Self::OpenApi(owned(rest)),
            ["api", rest @ ..] => Self::Core(owned(rest)),
            ["apis", rest @ ..] if rest.len() <= 2 => Self::Discovery(owned(rest)),
            ["apis", group, VERSION, rest @ ..] => {
                Target::new(group, rest).map_or(Self::Unknown, Self::Objects)
            }
            _ => Self::Unknown,
        }
    }
}

impl Target {
    fn new(group: &str, path: &[&str]) -> Option<Self> {
        let (namespace, plural, rest) = match path {
            [plural] => (None, plural, &[][..]),
            ["namespaces", namespace, plural, rest @ ..] => (Some(namespace), plural, rest),
            _ => return None,
        };
        let kind = Kind::in_group(group).find(|kind| kind.plural() == *plural)?;
        let subresource = match rest {
            _ if path.contains(&"") => return None,
            [] | [_] => None,
            [_, SCALE] if kind.has_scale() => Some(SCALE),
            [_, STATUS] if kind.has_status() => Some(STATUS),
            _ => return None,
        };
        let owned = |text: &&str| (*text).to_owned();
        Some(Self { kind, namespace: namespace.map(owned), name: rest.first().map(owned), subresource })
    }

    pub fn verb(&self, method: &Method, is_watch: bool) -> Option<Verb> {
        Some(match (method.as_str(), &self.name, self.subresource) {
            ("GET", None, _) if is_watch => Verb::Watch,
            ("GET", None, _) => Verb::List,
            ("GET", Some(_), _) => Verb::Get,
            _ if self.namespace.is_none() => return None,
            ("POST", None, _) => Verb::Create,
            ("DELETE", None, _) => Verb::DeleteCollection,
            ("DELETE", Some(_), None) => Verb::Delete,
            ("PUT", Some(_), None | Some(SCALE)) => Verb::Update,
            ("PATCH", Some(_), None | Some(SCALE)) => Verb::Patch,
            _ => return None,
        })
    }
}
