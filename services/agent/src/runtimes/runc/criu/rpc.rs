//! The messages of `criu swrk`, with only the fields that the agent uses. Their numbers are those of CRIU's `rpc.proto`.

use prost::Message;

pub(super) const DUMP: i32 = 1;
pub(super) const RESTORE: i32 = 2;
pub(super) const NOTIFY: i32 = 6;
const IGNORE_CGROUPS: i32 = 0;
const LOCK_BY_NFTABLES: i32 = 2;

#[derive(Message)]
pub(super) struct Request {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(message, optional, tag = "2")]
    pub options: Option<Options>,
    #[prost(bool, optional, tag = "3")]
    pub notify_success: Option<bool>,
}

/// The descriptors of the folders are the agent's own, and those in `inherited` are CRIU's.
#[derive(Message)]
pub(super) struct Options {
    #[prost(int32, required, tag = "1")]
    pub images_folder: i32,
    #[prost(int32, optional, tag = "2")]
    pub pid: Option<i32>,
    #[prost(bool, tag = "3")]
    pub leave_running: bool,
    #[prost(bool, tag = "5")]
    pub tcp_established: bool,
    #[prost(bool, tag = "8")]
    pub file_locks: bool,
    #[prost(string, optional, tag = "10")]
    pub log_file: Option<String>,
    #[prost(bool, tag = "12")]
    pub notify: bool,
    #[prost(string, optional, tag = "13")]
    pub root: Option<String>,
    #[prost(int32, optional, tag = "17")]
    pub work_folder: Option<i32>,
    #[prost(bool, tag = "21")]
    pub force_irmap: bool,
    #[prost(message, repeated, tag = "27")]
    pub inherited: Vec<Inherited>,
    #[prost(int32, optional, tag = "34")]
    pub cgroups_mode: Option<i32>,
    #[prost(uint32, optional, tag = "35")]
    pub ghost_limit: Option<u32>,
    #[prost(string, repeated, tag = "36")]
    pub irmap_scan_paths: Vec<String>,
    #[prost(string, repeated, tag = "37")]
    pub external: Vec<String>,
    #[prost(int32, optional, tag = "38")]
    pub empty_namespaces: Option<i32>,
    #[prost(string, optional, tag = "44")]
    pub freeze_cgroup: Option<String>,
    #[prost(bool, tag = "46")]
    pub tcp_skip_in_flight: bool,
    #[prost(int32, optional, tag = "64")]
    pub network_lock: Option<i32>,
}

impl Options {
    /// What a dump and its restore must agree on. The cgroups and the network devices are the agent's to make.
    pub fn common() -> Self {
        Self {
            tcp_established: true,
            file_locks: true,
            cgroups_mode: Some(IGNORE_CGROUPS),
            empty_namespaces: Some(libc::CLONE_NEWNET),
            network_lock: Some(LOCK_BY_NFTABLES),
            ..Self::default()
        }
    }
}

#[derive(Message)]
pub(super) struct Inherited {
    #[prost(string, required, tag = "1")]
    pub key: String,
    #[prost(int32, required, tag = "2")]
    pub descriptor: i32,
}

#[derive(Message)]
pub(super) struct Response {
    #[prost(int32, required, tag = "1")]
    pub kind: i32,
    #[prost(bool, required, tag = "2")]
    pub success: bool,
    #[prost(message, optional, tag = "5")]
    pub notice: Option<Notice>,
}

/// CRIU has reached a step, and waits for an answer.
#[derive(Message)]
pub(super) struct Notice {
    #[prost(string, tag = "1")]
    pub step: String,
    #[prost(int32, tag = "2")]
    pub pid: i32,
}
