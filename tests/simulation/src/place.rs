//! An agent's way into the world, for as long as that run of it lives.

use crate::world::{Shared, World};

/// One run of one host's agent.
#[derive(Clone)]
pub struct Place {
    pub shared: Shared,
    pub host: usize,
    pub run: u64,
}

impl Place {
    /// None once that agent has been killed.
    pub fn if_alive<T>(&self, work: impl FnOnce(&mut World) -> T) -> Option<T> {
        self.shared.with(|world| (world.hosts[self.host].run == self.run).then(|| work(world)))
    }

    /// It never returns to an agent that has been killed.
    pub async fn call<T>(&self, work: impl FnOnce(&mut World) -> T) -> T {
        let Some(result) = self.if_alive(work) else { return std::future::pending().await };
        result
    }
}
