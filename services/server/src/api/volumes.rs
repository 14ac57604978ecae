//! Creating and deleting volumes, and finding their files.

use sandfleet_events::{ApiError, NewVolume, TenantId, TokenId, Volume, VolumeName};
use sandfleet_model::{Caller, Control, VolumeControl};

use crate::data_plane::VolumeFiles;
use crate::state::Api;

impl Api {
    pub async fn create_volume(
        &self,
        caller: &Caller,
        tenant: TenantId,
        wanted: NewVolume,
    ) -> Result<Volume, ApiError> {
        let name = wanted.name.clone();
        let create = VolumeControl::Create { tenant: tenant.clone(), wanted };
        self.fleet(caller).await?.control(Control::Volume(create)).await?;
        self.view.volume(&tenant, &name)
    }

    /// Gives the volume as it was. The leader then has its files removed.
    pub async fn delete_volume(
        &self,
        caller: &Caller,
        tenant: TenantId,
        name: VolumeName,
    ) -> Result<Volume, ApiError> {
        let fleet = self.fleet(caller).await?;
        let volume = self.view.volume(&tenant, &name);
        fleet.control(Control::Volume(VolumeControl::Delete { tenant, name })).await?;
        volume
    }

    /// The view may be behind, so it is confirmed before a volume is called missing.
    pub async fn find_volume(
        &self,
        find: impl Fn() -> Result<Volume, ApiError> + Send,
    ) -> Result<Volume, ApiError> {
        if let Ok(volume) = find() {
            return Ok(volume);
        }
        self.data_plane.confirm_view().await?;
        find()
    }

    pub fn files_of(&self, volume: &Volume, token: TokenId) -> Result<VolumeFiles, ApiError> {
        Ok(self.data_plane.volume_files(volume.tenant.clone(), self.view.pin_of_volume(volume)?, Some(token)))
    }
}
