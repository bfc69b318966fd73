//! Traffic, recorded as a trace.

mod format;

pub use format::{Header, Line};
