//! Shells, copies and ports.
