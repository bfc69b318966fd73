//! The gateway, tested from outside over loopback sockets. One binary, because each costs a link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

mod support;

mod apis;
mod authorised;
mod bad_input;
mod billing;
mod cache;
mod clients;
mod closed_pipes;
mod commands;
mod diagnosis;
mod dialects;
mod disaggregated;
mod endings;
mod failover;
mod fallback;
mod headers;
mod health;
mod holding;
mod identity;
mod isolation;
mod layers;
mod limits;
mod logs;
mod membership;
mod models;
mod neighbours;
mod ollama;
mod ops;
mod passthrough;
mod patterns;
mod prefixes;
mod queue;
mod ranks;
mod recording;
mod released;
mod replicas_wanted;
mod resume;
mod rollouts;
mod routes;
mod routing;
mod scaling_down;
mod shares;
mod sickness;
mod sign_on;
mod single_flight;
mod streaming;
mod uploads;
mod usage;
mod verdicts;
mod versions;
