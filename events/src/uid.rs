//! A type for each kind of [`Uid`], so that one cannot stand in for another. All are written alike.
//!
//! The public messages keep the plain [`Uid`], which programs already use. Convert where they are read or built.

use std::fmt;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Uid;

macro_rules! uid {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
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
    /// A region key or a data key.
    KeyId
);
uid!(
    /// Shows that a token was revoked, and can be known only from the leader that revoked it.
    RevocationProof
);
