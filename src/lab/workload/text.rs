//! Prompt text from a segment's id.

use super::Segment;

pub const BYTES_PER_TOKEN: usize = 4;

/// Common words, so that real tokenizers also make one token of every four bytes.
const WORDS: &[u8; 64 * BYTES_PER_TOKEN] =
    b" the and for are but not you all any can had her was one our out\
\x20day get has him his how man new now old see two way who boy did\
\x20its let put say she too use air art bad bag bed big box car cat\
\x20cup cut dog ear eat end eye far few fly fun hot ice job key law";

pub(super) fn write(segment: Segment, salt: u64, out: &mut Vec<u8>) {
    let (words, _) = WORDS.as_chunks::<BYTES_PER_TOKEN>();
    let seed = fastrand::Rng::with_seed(salt).u64(..) ^ segment.id;
    let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed).u64(..));
    let start = out.len();
    out.resize(start + segment.tokens as usize * BYTES_PER_TOKEN, 0);
    let (slots, _) = out[start..].as_chunks_mut::<BYTES_PER_TOKEN>();
    for group in slots.chunks_mut(8) {
        for (slot, byte) in group.iter_mut().zip(random.u64(..).to_le_bytes()) {
            *slot = words[usize::from(byte) % words.len()];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(id: u64, tokens: u32, salt: u64) -> String {
        let mut out = Vec::new();
        write(Segment { id, tokens }, salt, &mut out);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn a_token_is_a_word_of_four_bytes() {
        let text = text(1, 1001, 0);
        assert_eq!(text.len(), 4004);
        assert_eq!(text.split_whitespace().filter(|word| word.len() == 3).count(), 1001);
    }

    #[test]
    fn only_the_same_id_and_salt_share_a_prefix() {
        assert!(text(7, 100, 1).starts_with(&text(7, 33, 1)));
        assert_ne!(text(7, 8, 1), text(8, 8, 1));
        assert_ne!(text(7, 8, 1), text(7, 8, 2));
    }
}
