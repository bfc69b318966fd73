//! hopwise, a latency-aware reverse proxy for LLM inference.
//!
//! This library is not a public API. It exists so that the binary, the tests and the benchmarks
//! can share code, and any of it may change in any release.
//!
//! A module imports only from the layers below its own:
//!
//! | Layer | Modules |
//! |---|---|
//! | 6 | `cli` |
//! | 5 | `proxy`, `admin`, `lab` |
//! | 4 | `fleet`, `tenant`, `cache` |
//! | 3 | `observe`, `store` |
//! | 2 | `upstream`, `process`, `ledger` |
//! | 1 | `schedule`, `api`, `config` |
//! | 0 | `engine`, `input` |

// These panic when the reader of a pipe has gone. The macros of `anstream` do not.
#![warn(clippy::print_stdout, clippy::print_stderr)]

mod admin;
pub mod api;
mod cache;
pub mod cli;
pub mod config;
pub mod engine;
mod fleet;
mod input;
pub mod lab;
pub mod ledger;
pub mod observe;
pub mod process;
mod proxy;
pub mod schedule;
mod store;
mod tenant;
pub mod upstream;
