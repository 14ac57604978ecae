//! The guest is PID 1 of every sandbox. Private to the project.
//!
//! It runs the main command, serves further commands, files and ports on its channel, and ends the sandbox after its
//! deadline if the agent does not. When it exits, the kernel ends everything else in the sandbox.

mod answer;
mod channel;
mod descriptor;
mod env_file;
mod files;
mod guard;
mod init;
mod machine;
mod mounter;
mod own_program;
mod ports;
mod processes;
mod repeats;
mod request;
mod root;
mod service;
mod trust;
mod users;
mod writers;

pub use init::run;
