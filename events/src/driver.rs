//! The drivers that isolate sandboxes.

use crate::words::words;

/// The one list of real drivers: each one's variant of [`Driver`], and its folder in the agent's `runtimes`. An agent
/// prefers them in this order. The list is passed to the macro `$then`.
#[doc(hidden)]
#[macro_export]
macro_rules! for_each_driver {
    ($then:ident) => {
        $then! { Bubblewrap bubblewrap, Runc runc, Runsc runsc }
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
    /// A worker has this label, as `true`, if it offers the driver.
    pub fn label(self) -> String {
        format!("sandfleet/driver.{self}")
    }
}
