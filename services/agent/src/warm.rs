//! Sandboxes that are started ahead of their claims.
