//! What is wrong with a file or a body that someone gave us, in their words and not in Rust's.

mod characters;
pub mod json;
mod words;

pub use characters::{hint, hint_around};
pub use words::{closest, plain};

/// The line, counted from 1, that holds the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}
