//! Workloads against the real scheduler and simulated replicas, on a virtual clock.
