//! The network `outbound`, in network namespaces that these tests make.
