//! The executor: it creates and deletes the machines that the planner names, and reports those that exist.
//! An executor never judges what is safe to remove. Private to the project.
//!
//! A [`ControlPlane`] gives goals, `jobs` decides what each still needs, and a [`Provider`] does it.

mod aws;
mod command;
mod control_plane;
mod decisions;
mod jobs;
mod joining;
mod kubernetes;
mod local;
mod metrics;
mod provider;
mod reconcile;

pub use aws::{AwsProvider, AwsSettings, read_ec2_answer};
pub use command::{CommandProvider, Programs};
pub use control_plane::{ControlPlane, Goal};
pub use decisions::Decisions;
pub use joining::{JOIN_TOKEN_VARIABLE, JoinToken};
pub use kubernetes::PodProvider;
pub use local::{Agents, LocalProvider};
pub use metrics::register_metrics;
pub use provider::{Provider, Refusal};
pub use reconcile::run;
