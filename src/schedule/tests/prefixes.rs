use proptest::prelude::*;

use super::*;

fn cached(rig: &mut Rig, parts: &[(u64, usize)]) -> u32 {
    rig.visit(rig.job(parts)).1.chosen.cached_tokens
}

fn with_cache(tokens: u64) -> Rig {
    Rig::with(1, Limits::default(), ReplicaFacts { cache_tokens: Some(tokens), ..ReplicaFacts::default() })
}

proptest! {
    #![proptest_config(super::property::config(64))]

    #[test]
    fn hashes_do_not_depend_on_how_the_text_is_cut(bytes in 0..20_000usize, cuts in prop::collection::vec(1..700usize, 1..8)) {
        let text: Vec<u8> = (0..bytes).map(|at| (at % 251) as u8).collect();
        let (mut whole, mut pieces, mut rest) = (PromptHasher::new(7), PromptHasher::new(7), &text[..]);
        whole.feed(&text);
        for &cut in cuts.iter().cycle() {
            let Some(piece) = rest.split_off(..cut) else { break };
            pieces.feed(piece);
        }
        pieces.feed(rest);
        let (whole, pieces) = (whole.finish(), pieces.finish());
        prop_assert_eq!((whole.blocks(), whole.bytes()), (pieces.blocks(), bytes as u64));
        prop_assert!(Prompt::from_parts(pieces.blocks().into(), pieces.bytes()).is_some());
    }
}

#[test]
fn an_image_changes_the_chain_at_a_fixed_size() {
    let [first, second] = [vec![1; 100], vec![2; 100_000]].map(|image| {
        let mut hasher = PromptHasher::new(0);
        hasher.feed_opaque(&image);
        hasher.finish()
    });
    assert_eq!(first.bytes(), second.bytes());
    assert_ne!(first.blocks()[0], second.blocks()[0]);
}

#[test]
fn a_short_chat_gets_affinity() {
    let mut rig = Rig::taught(4);
    for chat in 1..20 {
        let (home, _) = rig.visit(rig.job(&[(chat, 600)]));
        let (replica, placement) = rig.visit(rig.job(&[(chat, 600), (100, 300)]));
        assert_eq!((replica, placement.reason, placement.chosen.cached_tokens), (home, Reason::Prefix, 150));
    }
}

#[test]
fn scopes_share_nothing_and_an_empty_prompt_matches_nothing() {
    let mut rig = Rig::new(1);
    for prompt in [prompt_in(1, &[(1, K)]), prompt_in(2, &[(1, K)]), Prompt::default(), Prompt::default()] {
        assert_eq!(rig.visit(Job { prompt, ..rig.job(&[]) }).1.chosen.cached_tokens, 0);
    }
}

#[test]
fn the_least_recently_used_prefix_is_forgotten_first() {
    // With no misses to go by, a prefix is remembered for four times the reported capacity.
    let mut rig = with_cache(2500);
    for name in [1, 2, 3, 4, 1, 5, 6, 7] {
        cached(&mut rig, &[(name, 2 * K)]);
    }
    assert_eq!([cached(&mut rig, &[(1, 2 * K)]), cached(&mut rig, &[(2, 2 * K)])], [2000, 0]);
}

#[test]
fn a_restart_or_a_rejection_leaves_no_prefix() {
    let mut rig = Rig::new(1);
    let job = rig.submit(rig.job(&[(1, K)]));
    rig.finish(job, REJECTED);
    assert_eq!([cached(&mut rig, &[(1, K)]), cached(&mut rig, &[(1, K)])], [0, 1000]);
    rig.scheduler.restarted(rig.now, rig.replicas[0]);
    assert_eq!(cached(&mut rig, &[(1, K)]), 0);
}

/// Plays an engine that holds the last 10 prompts, and returns how often the index was right at the end.
fn agreement(mut rig: Rig, reports: bool) -> usize {
    for _ in 0..3 {
        rig.teach(0, ms(30));
    }
    let (mut random, mut history, mut right) = (fastrand::Rng::with_seed(1), Vec::<u64>::new(), 0);
    for round in 0..500 {
        let age = Some(random.usize(..30)).filter(|&age| age < history.len() && random.bool());
        let name = age.map_or(round, |age| history.remove(age));
        history.insert(0, name);
        let hit = age.is_some_and(|age| age < 10);
        let cached_tokens = reports.then_some(if hit { 8000 } else { 0 });
        let finish = Finish { prompt_tokens: Some(8000), cached_tokens, ..DONE };
        let placement = rig.serve(rig.job(&[(name, 8 * K)]), ms(if hit { 10 } else { 250 }), finish);
        right += usize::from(round >= 400 && hit == (placement.chosen.cached_tokens > 0));
    }
    right
}

#[test]
fn the_real_capacity_is_learned() {
    let rights = [
        agreement(Rig::new(1), true),
        agreement(Rig::new(1), false),
        agreement(with_cache(20_000), true),
        agreement(with_cache(500_000), true),
    ];
    assert!(rights.iter().all(|&right| right >= 88), "{rights:?}");
}

#[test]
fn the_index_stays_within_its_bound_and_keeps_the_newest() {
    let limits = Limits { index_bytes: 64 << 10, ..Limits::default() };
    let mut rig = Rig::with(2, limits, ReplicaFacts::default());
    for name in 0..500 {
        assert_eq!([cached(&mut rig, &[(name, 4 * K)]), cached(&mut rig, &[(name, 4 * K)])], [0, 4000]);
        assert!(rig.snapshot().index_bytes <= 64 << 10);
    }
    rig.scheduler.set_limits(Limits { index_bytes: 0, ..Limits::default() });
    assert_eq!((cached(&mut rig, &[(499, 4 * K)]), rig.snapshot().index_bytes), (0, 0));
}

#[test]
fn a_large_index_is_swept_in_small_steps_and_keeps_the_newest() {
    let mut rig = with_cache(1 << 30);
    let (mut largest, mut largest_fall, mut before) = (0, 0, 0);
    for name in 0..6000 {
        cached(&mut rig, &[(name, K)]);
        let blocks = rig.snapshot().index_bytes / 80;
        (largest, largest_fall, before) =
            (largest.max(blocks), largest_fall.max(before - blocks.min(before)), blocks);
    }
    assert!(
        (32_768..=65_536).contains(&largest) && (1..512).contains(&largest_fall),
        "{largest}, {largest_fall}"
    );
    assert!((5000..6000).all(|name| cached(&mut rig, &[(name, K)]) == 1000));
    assert_eq!(cached(&mut rig, &[(0, K)]), 0);
}

#[test]
fn a_rejection_keeps_the_prefix_that_another_job_was_served() {
    let mut rig = Rig::new(1);
    let first = rig.submit(rig.job(&[(1, 8 * K), (2, K)]));
    let second = rig.submit(rig.job(&[(1, 8 * K), (3, K)]));
    rig.finish(second, DONE);
    rig.finish(first, REJECTED);
    assert!(rig.visit(rig.job(&[(1, 8 * K), (4, K)])).1.chosen.cached_tokens > 7000);
}

#[test]
fn jobs_that_are_all_rejected_leave_no_prefix() {
    let mut rig = Rig::new(1);
    let jobs = [2, 3].map(|ending| rig.submit(rig.job(&[(1, 8 * K), (ending, K)])));
    for job in jobs {
        rig.finish(job, REJECTED);
    }
    assert_eq!(rig.snapshot().index_bytes, 0);
    assert_eq!(rig.snapshot().replicas[0].backlog, Duration::ZERO);
}

#[test]
fn a_rejected_job_does_not_refresh_the_prefix_that_it_found() {
    let mut rig = Rig::new(1);
    let old = rig.job(&[(1, 8 * K)]);
    rig.visit(old.clone());
    rig.visit(rig.job(&[(2, 80 * K)]));
    let depth = |rig: &Rig| rig.scheduler.workers[0].index.depth(old.prompt.blocks()[0]);
    let before = depth(&rig);
    let job = rig.submit(rig.job(&[(1, 8 * K), (3, 8 * K)]));
    rig.finish(job, REJECTED);
    assert_eq!(depth(&rig), before);
    assert!(!rig.scheduler.workers[0].index.find(&old.prompt, 0).forks);
}
