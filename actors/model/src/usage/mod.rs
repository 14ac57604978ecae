//! What tenants have used. It is part of the state, so it outlives a trim and is in every backup.
//!
//! The `ledger` keeps the room that each `span` has held in `buckets`, and what each `segment` has used in the `series`
//! of its tenant's account and of its template's and labels' `breakdown`. A `tally` sums those for one question.

pub(crate) mod accounts;
mod breakdown;
mod buckets;
pub(crate) mod ledger;
mod segment;
mod series;
pub(crate) mod span;
pub(crate) mod tally;
