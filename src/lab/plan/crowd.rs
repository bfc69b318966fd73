//! Traffic with more or fewer users.
//!
//! Playing a trace faster would shorten every pause and keep the same few conversations in the caches.
//! Real growth brings new conversations, which share only what the present ones share.

use std::collections::hash_map::Entry;
use std::time::Duration;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::lab::replay::Targets;
use crate::lab::workload::Request;

/// A prefix that goes on in this many ways belongs to everyone, as a system prompt or a popular document
/// does. One conversation branches less: only where a turn ends inside a block, or is tried again.
const COMMON_BRANCHES: u32 = 5;
/// A copy of a conversation is put off by up to this, so that copies do not arrive together and a peak
/// stays a peak.
const LONGEST_SHIFT: Duration = Duration::from_secs(120);

pub(super) struct Crowd {
    members: Vec<Member>,
    span: Duration,
}

struct Member {
    request: Request,
    targets: Targets,
    /// How many of its leading segments belong to everyone.
    common: usize,
    /// The same for all turns of a conversation.
    user: u64,
}

impl Crowd {
    /// `requests` are in order of arrival, from zero.
    pub fn new(requests: Vec<(Request, Targets)>) -> Self {
        let mut branches = FxHashMap::<u64, u32>::default();
        for (request, _) in &requests {
            let mut parent = None;
            for prefix in prefixes(request) {
                if let Entry::Vacant(new) = branches.entry(prefix) {
                    new.insert(0);
                    if let Some(parent) = parent {
                        *branches.entry(parent).or_default() += 1;
                    }
                }
                parent = Some(prefix);
            }
        }
        let span = requests.last().map_or(Duration::ZERO, |(last, _)| last.arrival);
        let member = |(index, (request, targets)): (u64, (Request, Targets))| {
            let prefixes: Vec<_> = prefixes(&request).collect();
            let last_common = prefixes.iter().rposition(|prefix| branches[prefix] >= COMMON_BRANCHES);
            let common = last_common.map_or(0, |last| last + 1);
            Member { user: prefixes.get(common).copied().unwrap_or(index), common, request, targets }
        };
        Self { members: (0..).zip(requests).map(member).collect(), span }
    }

    pub fn count(&self) -> usize {
        self.members.len()
    }

    /// The traffic of `factor` times as many users over the same time, in order of arrival.
    pub fn grown(&self, factor: f64, seed: u64) -> (Vec<Request>, Vec<Targets>) {
        let longest_shift = LONGEST_SHIFT.min(self.span / 5);
        let mut grown = Vec::new();
        for copy in 0..factor.ceil() as u64 {
            for Member { request, targets, common, user } in &self.members {
                let mut random = fastrand::Rng::with_seed(mix(*user, mix(copy, seed)));
                if random.f64() >= factor - copy as f64 {
                    continue;
                }
                let mut request = request.clone();
                if copy > 0 {
                    let mut scope = random.u64(..);
                    request.arrival += longest_shift.mul_f64(random.f64());
                    // What falls off the end is another user, who was already under way at the start.
                    if request.arrival > self.span {
                        request.arrival -= self.span;
                        scope = !scope;
                    }
                    for segment in &mut request.prompt[*common..] {
                        segment.id = mix(segment.id, scope);
                    }
                }
                grown.push((request, *targets));
            }
        }
        grown.sort_by_key(|(request, _)| request.arrival);
        grown.into_iter().unzip()
    }
}

/// A hash for each segment, of everything up to its end.
fn prefixes(request: &Request) -> impl Iterator<Item = u64> {
    request.prompt.iter().scan(u64::from(request.tenant), |chain, segment| {
        *chain = mix(segment.id, *chain);
        Some(*chain)
    })
}

fn mix(value: u64, seed: u64) -> u64 {
    xxh3_64_with_seed(&value.to_le_bytes(), seed)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::lab::workload::{Arrivals, Builtin};

    fn chat() -> Vec<Request> {
        let mut requests = Builtin::Chat.requests(3000, 1);
        Arrivals::Poisson.apply(&mut requests, 5.0, 1);
        requests
    }

    fn distinct(requests: &[Request], segments: usize) -> f64 {
        requests.iter().map(|request| &request.prompt[..segments]).collect::<HashSet<_>>().len() as f64
    }

    #[test]
    fn growth_adds_conversations_that_share_the_system_prompts() {
        let (before, crowd) =
            (chat(), Crowd::new(chat().into_iter().map(|request| (request, Targets::default())).collect()));
        assert_eq!(crowd.grown(1.0, 7).0, before);
        for factor in [0.5, 2.5] {
            let after = crowd.grown(factor, 7).0;
            assert!((after.len() as f64 / 3000.0 / factor - 1.0).abs() < 0.1);
            assert!((distinct(&after, 2) / distinct(&before, 2) / factor - 1.0).abs() < 0.2);
            assert_eq!(distinct(&after, 1), distinct(&before, 1));
            assert!(after.is_sorted_by_key(|request| request.arrival));
            assert!(after[after.len() - 1].arrival <= before[2999].arrival);
        }
    }
}
