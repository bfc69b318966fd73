//! hopwise, a latency-aware reverse proxy for LLM inference.
//!
//! This library is not a public API. It exists so that the binary, the tests and the benchmarks
//! can share code, and any of it may change in any release.
//!
//! A module imports only from the layers below its own:
//!
//! | Layer | Modules |
//! |---|---|
//! | 4 | `cli` |
//! | 3 | `proxy`, `admin`, `lab` |
//! | 2 | `fleet`, `tenant`, `cache` |
//! | 1 | `observe`, `store` |
//! | 0 | `schedule`, `api`, `config` |

mod admin;
pub mod api;
mod cache;
pub mod cli;
pub mod config;
mod fleet;
pub mod lab;
pub mod observe;
mod proxy;
pub mod schedule;
mod store;
mod tenant;
