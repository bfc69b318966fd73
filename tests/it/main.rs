//! The gateway, tested from outside over loopback sockets. One binary, because each costs a link.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is how a test fails")]

mod support;

mod layers;
mod ops;
mod passthrough;
