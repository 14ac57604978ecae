//! The Kubernetes Sandbox API, as an adapter over a fleet.
