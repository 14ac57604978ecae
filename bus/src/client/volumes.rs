//! Volumes. A claim mounts them, and their files are read and written over HTTP.

use std::time::Duration;

use sandfleet_events::{NewVolume, Page, Volume, VolumeName};

use super::{Client, ClientError};
use crate::verbs::{NamedVolume, VolumePage};

impl Client {
    /// A name that is taken is refused as `already_exists`.
    pub async fn create_volume(&self, wanted: NewVolume) -> Result<Volume, ClientError> {
        self.request("create_volume", &wanted, Duration::ZERO).await
    }

    pub async fn get_volume(&self, name: &VolumeName) -> Result<Volume, ClientError> {
        self.request("get_volume", &NamedVolume { name: name.clone() }, Duration::ZERO).await
    }

    /// By name. For the next page, pass the last one's `next_page_token`.
    pub async fn list_volumes(&self, page_token: Option<String>) -> Result<Page<Volume>, ClientError> {
        self.request("list_volumes", &VolumePage { page_size: None, page_token }, Duration::ZERO).await
    }

    /// Deletes its files too. It is refused as a `conflict` while a live sandbox has the volume.
    pub async fn delete_volume(&self, name: &VolumeName) -> Result<Volume, ClientError> {
        self.request("delete_volume", &NamedVolume { name: name.clone() }, Duration::ZERO).await
    }
}
