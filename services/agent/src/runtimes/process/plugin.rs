//! Makes a whole runtime of a [`Profile`].

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use futures::future::BoxFuture;

use super::folder::{ACTIVE_FOLDER, PREPARED_FOLDER};
use super::launcher::Profile;
use super::recovery;
use super::start::ProcessRuntime;
use crate::data_folder::create_private;
use crate::machine::Machine;
use crate::runtime::Runtime;
use crate::runtimes::plugin::{Found, Plugin, Scope};

impl Plugin for Profile {
    fn open(&'static self, machine: &Arc<Machine>) -> anyhow::Result<Box<dyn Runtime>> {
        for root in [ACTIVE_FOLDER, PREPARED_FOLDER].map(|name| machine.data.join(name)) {
            create_private(&root).with_context(|| format!("cannot create {}", root.display()))?;
        }
        let launcher = (self.new_launcher)(machine)?;
        Ok(Box::new(ProcessRuntime { profile: self, launcher, machine: Arc::clone(machine) }))
    }

    fn requirements(&self) -> &'static str {
        self.requirements
    }

    fn adopt<'a>(&'static self, machine: &'a Machine) -> BoxFuture<'a, anyhow::Result<Found>> {
        Box::pin(recovery::adopt(self, machine))
    }

    fn remove<'a>(&'static self, data: &'a Path, scope: Scope) -> BoxFuture<'a, anyhow::Result<()>> {
        Box::pin(async move {
            recovery::remove_all(self, &data.join(PREPARED_FOLDER)).await?;
            match scope {
                Scope::Prepared => Ok(()),
                Scope::All => recovery::remove_all(self, &data.join(ACTIVE_FOLDER)).await,
            }
        })
    }
}
