//! The guest is PID 1 of every sandbox. Private to the project.
//!
//! It runs the main command, serves further commands, files and ports on a unix socket, and ends the sandbox after its
//! deadline if the agent does not. When it exits, the kernel ends everything else in the sandbox.

mod answer;
mod descriptor;
mod files;
pub mod handover;
mod init;
pub mod lease;
mod ports;
mod processes;
pub mod protocol;
mod repeats;
mod request;
mod service;
pub mod tail;
mod users;

pub use init::run;
