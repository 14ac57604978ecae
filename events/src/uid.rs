//! A type for each kind of [`Uid`], so that one cannot stand in for another. All are written alike.
//!
//! The public messages keep the plain [`Uid`], which programs already use. Convert where they are read or built.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::{ApiError, SandboxId, Uid};

macro_rules! uid {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Uid);

        impl $name {
            pub const MIN: Self = Self::new(u64::MIN);
            pub const MAX: Self = Self::new(u64::MAX);

            pub const fn new(number: u64) -> Self {
                Self(Uid(number))
            }

            /// As a public message has it.
            pub const fn plain(self) -> Uid {
                self.0
            }
        }

        impl From<Uid> for $name {
            fn from(uid: Uid) -> Self {
                Self(uid)
            }
        }

        impl FromStr for $name {
            type Err = ApiError;

            fn from_str(text: &str) -> Result<Self, ApiError> {
                text.parse().map(Self)
            }
        }

        impl PartialSchema for $name {
            fn schema() -> RefOr<Schema> {
                Uid::schema()
            }
        }

        impl ToSchema for $name {
            fn name() -> Cow<'static, str> {
                Uid::name()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

uid!(
    /// One sandbox, among all that have had its id.
    SandboxUid
);
uid!(
    /// One registration of a worker, among all that have had its id.
    WorkerUid
);
uid!(
    /// One log. A region gets another when its NATS is replaced.
    LogId
);
uid!(
    /// Shows that a token was revoked, and can be known only from the leader that revoked it.
    RevocationProof
);

/// The id of a sandbox that was claimed without one.
impl From<SandboxUid> for SandboxId {
    fn from(uid: SandboxUid) -> Self {
        uid.plain().into()
    }
}
uid!(
    /// One build of a template.
    BuildId
);
uid!(
    /// One upload or snapshot, from its start to its end.
    JobId
);
uid!(
    /// The chunks that one save has stored. A snapshot's part has the id of its job.
    PartId
);
