//! The invariants. The checks go by the log's events and by what the models really did,
//! and never by the actors' own state.

mod effects;
mod egress;
mod frames;
mod leases;
mod lives;
mod parts;
mod places;
mod restores;
mod tenants;
