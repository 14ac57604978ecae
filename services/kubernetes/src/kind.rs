//! The four kinds of kubernetes-sigs/agent-sandbox, and their names in the API.

pub const VERSION: &str = "v1beta1";
pub const CORE_GROUP: &str = "agents.x-k8s.io";
pub const EXTENSIONS_GROUP: &str = "extensions.agents.x-k8s.io";
pub const GROUPS: [&str; 2] = [CORE_GROUP, EXTENSIONS_GROUP];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Sandbox,
    Claim,
    Template,
    WarmPool,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Sandbox, Self::Claim, Self::Template, Self::WarmPool];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sandbox => "Sandbox",
            Self::Claim => "SandboxClaim",
            Self::Template => "SandboxTemplate",
            Self::WarmPool => "SandboxWarmPool",
        }
    }

    pub fn plural(self) -> &'static str {
        match self {
            Self::Sandbox => "sandboxes",
            Self::Claim => "sandboxclaims",
            Self::Template => "sandboxtemplates",
            Self::WarmPool => "sandboxwarmpools",
        }
    }

    pub fn group(self) -> &'static str {
        if self == Self::Sandbox { CORE_GROUP } else { EXTENSIONS_GROUP }
    }

    /// Such as `agents.x-k8s.io/v1beta1`.
    pub fn api_version(self) -> String {
        format!("{}/{VERSION}", self.group())
    }

    /// Such as `sandboxes.agents.x-k8s.io`, as Kubernetes' messages have it.
    pub fn resource(self) -> String {
        format!("{}.{}", self.plural(), self.group())
    }

    pub fn has_status(self) -> bool {
        self != Self::Template
    }

    pub fn has_scale(self) -> bool {
        self == Self::WarmPool
    }

    pub fn in_group(group: &str) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |kind| kind.group() == group)
    }
}
