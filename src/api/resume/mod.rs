//! Continuing a broken answer from its text. No I/O.
//!
//! A [`Transcript`] notes what a client has been sent, [`continuation`] makes the request that asks another
//! replica for the rest, and the transcript then rewrites that replica's events so that they carry on the first's.

mod chunks;
mod messages;
mod request;
mod responses;
#[cfg(test)]
mod tests;
mod text;
mod transcript;

pub use request::{can_continue, continuation, max_tokens};
pub use text::{Diverged, Prefix};
pub use transcript::Transcript;
