//! Gets the images of sandboxes that are about to move here, so that no move stalls for one.

use std::collections::BTreeSet;
use std::sync::Arc;

use sandfleet_events::{Digest, Pin, Resources};
use tokio::task::JoinSet;

use crate::driver::Driver;
use crate::runtime::BootSpec;

/// An order beyond these is dropped, and comes again.
const MAX_PREFETCHES: usize = 64;

#[derive(Default)]
pub(crate) struct Prefetches {
    under_way: BTreeSet<Digest>,
    tasks: JoinSet<Digest>,
}

impl Prefetches {
    pub fn begin<D: Driver>(&mut self, driver: &Arc<D>, pin: Pin) {
        if self.under_way.len() >= MAX_PREFETCHES || !self.under_way.insert(pin.image) {
            return;
        }
        let driver = Arc::clone(driver);
        self.tasks.spawn(async move {
            // The restore tries again, and its failure reaches the server.
            if let Err(error) = driver.fetch(&BootSpec::new(Some(pin), Resources::default())).await {
                tracing::warn!("cannot prefetch an image: {error:#}");
            }
            pin.image
        });
    }

    /// An image that is ready, or has been given up. Safe to cancel.
    pub async fn next_ready(&mut self) -> Digest {
        while let Some(joined) = self.tasks.join_next().await {
            if let Ok(image) = joined {
                self.under_way.remove(&image);
                return image;
            }
        }
        std::future::pending().await
    }
}
