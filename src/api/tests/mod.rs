//! Seeded property tests and examples. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn them into a fuzzer.

mod request;
mod stream;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub fn seeded() -> ProptestConfig {
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    let rng_seed = if config.rng_seed == RngSeed::Random { RngSeed::Fixed(1) } else { config.rng_seed };
    ProptestConfig { rng_seed, ..config }
}

/// `text` with a few bytes replaced, inserted or removed, mostly by ones that mean something in JSON or SSE.
pub fn damaged(text: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![4 => prop::sample::select(&b"\"\\{}[],:0-.eEu \n\r\tntf"[..]), 1 => any::<u8>()];
    (text, prop::collection::vec((any::<prop::sample::Index>(), 0..3u8, byte), 0..4)).prop_map(
        |(mut text, edits)| {
            for (at, kind, byte) in edits {
                let at = at.index(text.len() + 1);
                let removed = if kind == 0 { 0 } else { 1.min(text.len() - at) };
                text.splice(at..at + removed, (kind < 2).then_some(byte));
            }
            text
        },
    )
}
