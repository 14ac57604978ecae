//! What a caller asks to do, in the terms of RBAC.

use crate::kind::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    Patch,
    Delete,
    DeleteCollection,
}

impl Verb {
    pub const ALL: [Self; 8] = [
        Self::Create,
        Self::Delete,
        Self::DeleteCollection,
        Self::Get,
        Self::List,
        Self::Patch,
        Self::Update,
        Self::Watch,
    ];

    pub fn word(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::Patch => "patch",
            Self::Delete => "delete",
            Self::DeleteCollection => "deletecollection",
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Self::Get | Self::List | Self::Watch)
    }
}

#[derive(Clone, Copy)]
pub struct Action<'a> {
    pub verb: Verb,
    pub kind: Kind,
    pub subresource: Option<&'static str>,
    /// None stands for all.
    pub namespace: Option<&'a str>,
    pub name: Option<&'a str>,
}

impl Action<'_> {
    /// In the words of Kubernetes' own refusals, which people search for.
    pub(super) fn refusal(&self, who: &str) -> String {
        let Self { verb, kind, subresource, namespace, name } = *self;
        let name = name.map(|name| format!(" {name:?}")).unwrap_or_default();
        let resource = subresource.map_or(kind.plural().to_owned(), |sub| format!("{}/{sub}", kind.plural()));
        let scope =
            namespace.map_or("at the cluster scope".to_owned(), |own| format!("in the namespace {own:?}"));
        format!(
            "{}{name} is forbidden: {who} cannot {} resource {resource:?} in API group {:?} {scope}",
            kind.resource(),
            verb.word(),
            kind.group()
        )
    }
}
