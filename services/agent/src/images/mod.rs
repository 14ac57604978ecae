//! The images that this worker has unpacked.
