//! Text to token ids. A text that grows keeps all of its tokens but the last.

use xxhash_rust::xxh3::xxh3_64;

#[derive(Clone, Copy, Default)]
pub enum Tokenizer {
    /// Four bytes are one token.
    #[default]
    Even,
    /// Bytes per token are four, times the tenant's factor, times one that each text's opening picks.
    Varied { tenant_factor: f64 },
    /// Four bytes of ASCII are one token, and so is each other byte.
    ByteFallback,
}

/// An id, as bytes so that a block can be hashed in place.
pub type Id = [u8; 4];

/// Ids have 17 bits, like those of a real vocabulary, so `/tokenize` answers at a realistic size.
const ID_BITS: u32 = 17;

/// The bytes of a text that pick its factor. They are split evenly, so that a text which is still
/// shorter than this keeps its tokens when it grows.
const OPENING: usize = 16;

/// How far each factor can be from 1. Together they give 2.1 to 6.5 bytes per token.
const TENANT_SPREAD: f64 = 0.25;
const CONTENT_SPREAD: f64 = 0.3;

/// Token boundaries are counted in this fraction of a byte.
const SUBDIVISIONS: usize = 256;

impl Tokenizer {
    pub fn varied(salt: Option<&str>) -> Self {
        Self::Varied { tenant_factor: salt.map_or(1.0, |salt| factor(salt.as_bytes(), TENANT_SPREAD)) }
    }

    pub fn encode(self, text: &str, out: &mut Vec<Id>) {
        match (self, text.as_bytes().split_at_checked(OPENING)) {
            (Self::Varied { tenant_factor }, Some((opening, rest))) => {
                split_evenly(opening, out);
                split(rest, 4.0 * tenant_factor * factor(opening, CONTENT_SPREAD), out);
            }
            (Self::ByteFallback, _) => {
                for run in text.as_bytes().chunk_by(|left, right| left.is_ascii() && right.is_ascii()) {
                    split_evenly(run, out);
                }
            }
            _ => split_evenly(text.as_bytes(), out),
        }
    }
}

/// The one token that opens a message.
pub fn role_id(role: &str) -> Id {
    id(xxh3_64(role.as_bytes()) as u32)
}

/// The tokens that stand for an image. The same image always has the same ones.
pub fn image_ids(image: &str, tokens: u32) -> impl Iterator<Item = Id> {
    let mut random = fastrand::Rng::with_seed(xxh3_64(image.as_bytes()));
    (0..tokens).map(move |_| id(random.u32(..)))
}

fn split_evenly(text: &[u8], out: &mut Vec<Id>) {
    let (words, rest) = text.as_chunks();
    out.extend(words.iter().map(|word| id(u32::from_le_bytes(*word))));
    if !rest.is_empty() {
        out.push(id(fold(rest)));
    }
}

fn split(text: &[u8], bytes_per_token: f64, out: &mut Vec<Id>) {
    let stride = (bytes_per_token * SUBDIVISIONS as f64) as usize;
    let tokens = (text.len() * SUBDIVISIONS).div_ceil(stride);
    let boundary = |token: usize| (token * stride / SUBDIVISIONS).min(text.len());
    out.extend((0..tokens).map(|token| id(fold(&text[boundary(token)..boundary(token + 1)]))));
}

fn fold(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |word, byte| word.rotate_left(8) ^ u32::from(*byte))
}

/// A number within `spread` of 1, always the same for the same key.
fn factor(key: &[u8], spread: f64) -> f64 {
    let share = xxh3_64(key) as f64 / u64::MAX as f64;
    1.0 + spread * (2.0 * share - 1.0)
}

fn id(word: u32) -> Id {
    (word.wrapping_mul(0x9e37_79b1) >> (32 - ID_BITS)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(tokenizer: Tokenizer, text: &str) -> Vec<Id> {
        let mut ids = Vec::new();
        tokenizer.encode(text, &mut ids);
        ids
    }

    #[test]
    fn a_growing_text_keeps_every_token_but_its_last() {
        let mut random = fastrand::Rng::with_seed(1);
        let text: String = (0..300).map(|_| random.alphanumeric()).collect();
        for tokenizer in [
            Tokenizer::Even,
            Tokenizer::ByteFallback,
            Tokenizer::varied(None),
            Tokenizer::varied(Some("tenant")),
        ] {
            let whole = encoded(tokenizer, &text);
            for length in 1..text.len() {
                let part = encoded(tokenizer, &text[..length]);
                assert!(whole.starts_with(&part[..part.len() - 1]), "at {length} bytes");
            }
        }
    }

    #[test]
    fn tenants_and_texts_each_spread_the_count() {
        let filler = "word".repeat(1000);
        let count = |salt: u32, opening: u32| {
            encoded(Tokenizer::varied(Some(&salt.to_string())), &format!("{opening}{filler}")).len()
        };
        let by_tenant: Vec<usize> = (0..30).map(|salt| count(salt, 0)).collect();
        let by_text: Vec<usize> = (0..30).map(|opening| count(0, opening)).collect();
        for counts in [by_tenant, by_text] {
            let (least, most) = (*counts.iter().min().unwrap(), *counts.iter().max().unwrap());
            assert!(least >= 615 && most <= 1905 && most * 10 > least * 14, "{least} to {most}");
        }
    }
}
