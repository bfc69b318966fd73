//! What is learned of each worker: its speed, its backlog, its cache and its limits.

pub mod averages;
pub mod backlog;
pub mod capacity;
pub mod pace;
pub mod prefill;
pub mod prefix_index;
pub mod profiler;
pub mod recency;
pub mod sequence_cap;
pub mod slowness;
pub mod tenants;
