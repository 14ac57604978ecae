//! The drivers that isolate sandboxes.

use crate::words::words;

/// The one list of real drivers: each one's variant of [`Driver`], and its folder in the agent's `runtimes`. An agent
/// prefers them in this order. The list is passed to the macro `$then`.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_driver {
    ($then:ident) => {
        $then! { Bubblewrap bubblewrap, Runc runc, Runsc runsc, Qemu qemu }
    };
}

macro_rules! driver {
    ($($driver:ident $folder:ident),*) => {
        words! {
            /// What isolates a sandbox.
            Driver { $($driver),* }
        }
    };
}

for_each_driver!(driver);

impl Driver {
    /// The first revision of the log that can name the driver.
    #[doc(hidden)]
    pub fn first_revision(self) -> u32 {
        if self == Self::Qemu { 2 } else { 1 }
    }

    /// Whether a sandbox's system calls stay off the host's kernel.
    #[doc(hidden)]
    pub fn has_own_kernel(self) -> bool {
        matches!(self, Self::Runsc | Self::Qemu)
    }

    /// Whether an agent that is given no `--driver` offers it, where it works.
    #[doc(hidden)]
    pub fn is_offered_by_default(self) -> bool {
        self != Self::Qemu
    }

    /// A worker has this label, as `true`, if it offers the driver.
    pub fn label(self) -> String {
        format!("sandfleet/driver.{self}")
    }
}
