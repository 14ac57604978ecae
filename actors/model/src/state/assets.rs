//! What tenants keep beside their sandboxes and templates. Each kind has a table, and this file makes every table a
//! part of snapshots, restores and the deletion of a tenant.

use std::sync::Arc;

use sandfleet_events::TenantId;
use serde::{Deserialize, Serialize};

use super::asset_table::{AssetTable, IsGone};

macro_rules! assets {
    ($($name:ident: $table:ty,)*) => {
        /// A snapshot shares each table until the fold changes it.
        #[derive(Clone, Default, Serialize, Deserialize)]
        #[serde(default)]
        pub(crate) struct Assets {
            $(pub $name: Arc<$table>,)*
        }

        impl AssetTable for Assets {
            fn is_empty(&self) -> bool {
                true $(&& self.$name.is_empty())*
            }

            fn blocks_deletion_of(&self, tenant: &TenantId) -> Option<String> {
                None $(.or_else(|| self.$name.blocks_deletion_of(tenant)))*
            }

            fn forget(&mut self, is_gone: IsGone<'_>) {
                $(Arc::make_mut(&mut self.$name).forget(is_gone);)*
            }

            fn merge(&mut self, present: &Self, is_own_past: bool) {
                $(Arc::make_mut(&mut self.$name).merge(&present.$name, is_own_past);)*
            }
        }
    };
}

assets! {
    builds: super::builds::Builds,
    links: super::links::Links,
    manifests: super::manifests::Manifests,
    secrets: super::secrets::Secrets,
    volumes: super::volumes::Volumes,
    webhooks: super::webhooks::Webhooks,
}
