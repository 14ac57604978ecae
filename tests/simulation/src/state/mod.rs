//! The data of the world. The files above change it.

pub mod blobs;
pub mod calls;
pub mod clocks;
pub mod history;
pub mod hosts;
pub mod life;
pub mod plant;
pub mod rules;
pub mod scenario;
pub mod servers;
pub mod store;
pub mod wishes;
