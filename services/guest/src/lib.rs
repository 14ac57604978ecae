//! The guest is PID 1 of every sandbox. Private to the project.
//!
//! It runs the main command, serves further commands on a unix socket, and ends the sandbox after its
//! deadline if the agent does not. When it exits, the kernel ends everything else in the sandbox.

pub mod handover;
mod init;
mod processes;
pub mod protocol;
mod service;
pub mod tail;

pub use init::run;
