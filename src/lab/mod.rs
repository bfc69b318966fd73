//! Tools that stand beside the gateway: simulated replicas, a load generator and a probe.

pub mod bench;
pub mod client;
pub mod outputs;
pub mod plan;
pub mod probe;
pub mod replay;
pub mod sim;
pub mod workload;
