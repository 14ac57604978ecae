//! The messages of expander.proto, as build.rs generates them.

include!(concat!(env!("OUT_DIR"), "/grpcplugin.rs"));
