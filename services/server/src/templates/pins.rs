//! Stores and reads the pins of backups.
//!
//! Pins are not in the log, since any server takes backups, also while none leads. They are pages beside the blobs. A
//! backup writes new pages with its own pins and all that still hold, and only then deletes the pages that it has
//! read. So a name is stored about once however many backups pin it, and two backups at once lose none.

use std::collections::HashMap;
use std::sync::Arc;

use sandfleet_events::{ApiError, Encoding, Timestamp, Uid};
use serde::{Deserialize, Serialize};

use crate::errors::try_again;
use crate::state::{Api, Pin, Pinned, Pins};

/// A page of the longest pins fits one message of NATS.
const PINS_PER_PAGE: usize = 4096;

#[derive(Serialize, Deserialize)]
struct Page {
    pins: Vec<Pin>,
}

impl Api {
    /// Has the pins of every backup that was finished before the call.
    pub async fn pins(&self) -> Result<Arc<Pins>, ApiError> {
        let bus = &self.link()?.bulk;
        let mut known = self.blobs.pins.lock().await;
        let pages = bus.pin_pages().await.map_err(try_again)?;
        if pages == known.pages {
            return Ok(Arc::clone(&known));
        }
        let mut pins = Pins::new(self.blobs.config()?.limits.keep_pinned);
        for &page in &pages {
            let bytes = bus.read_pin_page(page).await.map_err(try_again)?;
            let bytes = bytes.ok_or_else(|| try_again("another backup has just changed the pins"))?;
            // No pin is worth stopping all collection for, and the next backup replaces the page.
            match Encoding::MessagePack.decode::<Page>(&bytes) {
                Ok(read) => read.pins.into_iter().for_each(|pin| pins.add(pin)),
                Err(error) => tracing::warn!("some pins of backups are damaged, and keep nothing: {error}"),
            }
        }
        pins.pages = pages;
        *known = Arc::new(pins);
        Ok(Arc::clone(&known))
    }

    /// Parts come with their sizes. Gives when the pins end. Safe to repeat, and to cancel.
    pub async fn pin(&self, names: &HashMap<Pinned, Option<u64>>) -> Result<Timestamp, ApiError> {
        let bus = &self.link()?.bulk;
        let earlier = self.pins().await?;
        // By a wrong wall clock, every earlier pin could seem to have ended.
        let now =
            crate::clock::known().ok_or_else(|| try_again("this server has not heard the log's time"))?;
        let own = names.iter().map(|(&what, &bytes)| Pin { what, since: now, bytes });
        let all: Vec<_> =
            earlier.in_force().filter(|pin| !names.contains_key(&pin.what)).chain(own).collect();
        for pins in all.chunks(PINS_PER_PAGE) {
            let page = Encoding::MessagePack.encode(&Page { pins: pins.to_vec() }).into();
            bus.add_pin_page(Uid(rand::random()), page).await.map_err(try_again)?;
        }
        self.delete_pins(&earlier).await?;
        Ok(now + self.blobs.config()?.limits.keep_pinned)
    }

    /// Deletes the pages that these pins were read from.
    pub async fn delete_pins(&self, pins: &Pins) -> Result<(), ApiError> {
        for &page in &pins.pages {
            self.link()?.bulk.delete_pin_page(page).await.map_err(try_again)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sandfleet_events::{Digest, MAX_MESSAGE_BYTES};

    use super::*;

    #[test]
    fn a_full_page_of_the_longest_pins_fits_a_message_and_reads_back() {
        let pin = Pin {
            what: Pinned::Image(Digest::of(&[b"an image"])),
            since: Timestamp::from_millis(1),
            bytes: None,
        };
        let bytes = Encoding::MessagePack.encode(&Page { pins: vec![pin; PINS_PER_PAGE] });
        assert!(bytes.len() < MAX_MESSAGE_BYTES - 4096);
        assert_eq!(Encoding::MessagePack.decode::<Page>(&bytes).unwrap().pins.len(), PINS_PER_PAGE);
    }
}
