//! The blob store: S3 and its faults, moves between the two stores, and the jobs that store blobs.

mod faults;
mod jobs;
mod moves;
mod s3;
mod steps;
