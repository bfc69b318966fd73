//! What a load test sends, and when.
//!
//! Nothing here opens a socket or reads a clock, and one seed always gives one workload, so the same
//! requests can go over sockets or through a virtual clock.

mod arrivals;
mod builtin;
pub mod file;
mod recording;
pub mod sessions;
mod text;
pub mod trace;
mod yardstick;

use std::time::Duration;

pub use arrivals::Arrivals;
pub use builtin::Builtin;
pub use recording::{Demand, Recording};
pub use text::BYTES_PER_TOKEN;
pub use yardstick::Yardstick;

/// One request of a workload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// When to send it, counted from the start of the run.
    pub arrival: Duration,
    /// Two prompts share a prefix for as long as their leading segments are equal.
    pub prompt: Vec<Segment>,
    pub output_tokens: u32,
    /// Which caller sends it, counted from 0.
    pub tenant: u32,
}

/// A stretch of prompt. Its id decides its text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub id: u64,
    pub tokens: u32,
}

impl Request {
    pub fn prompt_tokens(&self) -> u32 {
        self.prompt.iter().fold(0, |sum, segment| sum.saturating_add(segment.tokens))
    }

    /// Appends the prompt, which needs no escaping in JSON. Runs with different salts share no prefix,
    /// so a repeat finds nothing that the run before left in an engine's cache.
    pub fn write_prompt(&self, salt: u64, out: &mut Vec<u8>) {
        out.reserve(self.prompt_tokens() as usize * BYTES_PER_TOKEN);
        for segment in &self.prompt {
            text::write(*segment, salt, out);
        }
    }
}

/// Interleaves workloads by arrival, giving the first to tenant 0, the second to tenant 1, and so on.
/// As behind a gateway, tenants share no prefix.
pub fn as_tenants(workloads: impl IntoIterator<Item = Vec<Request>>) -> Vec<Request> {
    let mut all = Vec::new();
    for (tenant, requests) in (0..).zip(workloads) {
        let scope = u64::from(tenant).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for mut request in requests {
            for segment in &mut request.prompt {
                segment.id ^= scope;
            }
            all.push(Request { tenant, ..request });
        }
    }
    all.sort_by_key(|request| request.arrival);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_are_interleaved_by_arrival_and_share_no_prefix() {
        let at = |seconds| Request {
            arrival: Duration::from_secs(seconds),
            prompt: vec![Segment { id: 1, tokens: 100 }],
            output_tokens: 1,
            tenant: 0,
        };
        let all = as_tenants([vec![at(1), at(3)], vec![at(2)]]);
        assert_eq!(all.iter().map(|request| request.tenant).collect::<Vec<_>>(), [0, 1, 0]);
        assert!(all[0].prompt == all[2].prompt && all[0].prompt != all[1].prompt);
    }
}
