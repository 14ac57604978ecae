//! The E2B routes, and the real SDKs.
