//! Holding turns for cache space, against one engine whose cache has room for four sessions.

use super::*;

/// A session's context at first, in tokens. Computing it takes about a second.
const CONTEXT: u32 = 32_000;
const RESIDENTS: [u64; 4] = [1, 2, 3, 4];

struct Agents {
    rig: Rig,
    /// What the engine holds, with the latest first.
    cache: Vec<u64>,
    turns: BTreeMap<u64, u32>,
    /// Whose the sessions from 5 up are.
    newcomers: Job,
}

impl Agents {
    /// Four sessions are resident, and misses have shown where the cache ends.
    fn crowded(limits: Limits) -> Self {
        let facts = ReplicaFacts { cache_tokens: Some(140_000), ..ReplicaFacts::default() };
        let mut rig = Rig::with(1, limits, facts);
        for _ in 0..3 {
            rig.teach(0, ms(30));
        }
        let mut agents = Self { rig, cache: Vec::new(), turns: BTreeMap::new(), newcomers: Job::default() };
        for session in [1, 1, 1, 2, 3, 4, 9, 1, 2, 3, 4] {
            // Long enough for anyone to be displaced.
            agents.rig.pass(ms(10_000));
            assert!(agents.turn(session));
        }
        agents.round(&RESIDENTS);
        assert!(agents.rig.held.is_empty());
        agents
    }

    fn job(&self, session: u64) -> Job {
        let Job { priority, tenant, weight, .. } =
            if session >= 5 { self.newcomers.clone() } else { Job::default() };
        Job { priority, tenant, weight, ..self.rig.job(&[(session, 4 * self.tokens(session) as usize)]) }
    }

    fn tokens(&self, session: u64) -> u32 {
        CONTEXT + 8 * self.turns.get(&session).unwrap_or(&0)
    }

    /// Plays a turn if it goes at once, and otherwise takes it back. Says if it went.
    fn turn(&mut self, session: u64) -> bool {
        let id = self.rig.submit(self.job(session));
        let went = self.answer(id, session);
        self.rig.finish(id, Finish::default());
        went
    }

    /// Plays the engine's part, if the job has been sent to it.
    fn answer(&mut self, id: JobId, session: u64) -> bool {
        if self.rig.placement(id).is_none() {
            return false;
        }
        let (hit, tokens) = (self.cache.contains(&session), self.tokens(session));
        self.cache.retain(|&other| other != session);
        self.cache.insert(0, session);
        self.cache.truncate(4);
        *self.turns.entry(session).or_default() += 1;
        self.rig.pass(ms(if hit { 11 } else { 970 }));
        self.rig.first_token(id);
        let cached_tokens = Some(if hit { tokens - 8 } else { 0 });
        self.rig.finish(id, Finish { prompt_tokens: Some(tokens), cached_tokens, ..DONE });
        true
    }

    /// A turn of each, a tenth of a second apart. Returns how many went.
    fn round(&mut self, sessions: &[u64]) -> usize {
        let mut went = 0;
        for &session in sessions {
            self.rig.pass(ms(100));
            went += usize::from(self.turn(session));
        }
        went
    }

    /// Keeps the residents busy until a job is sent or refused, and returns how long that took.
    fn wait_for(&mut self, id: JobId) -> Duration {
        self.wait_beside(&RESIDENTS, id)
    }

    fn wait_beside(&mut self, busy: &[u64], id: JobId) -> Duration {
        let start = self.rig.now;
        for &session in busy.iter().cycle().take(10_000) {
            self.rig.pass(ms(100));
            if self.rig.placement(id).is_some() || self.rig.refused.contains_key(&id) {
                break;
            }
            assert!(self.turn(session));
        }
        self.rig.now - start
    }
}

#[test]
fn a_long_turn_is_held_while_residents_and_short_requests_pass() {
    let mut agents = Agents::crowded(Limits::default());
    let newcomer = agents.rig.submit(agents.job(5));
    assert!(agents.rig.held.contains(&newcomer));
    assert_eq!(agents.round(&RESIDENTS), 4);
    let short = agents.rig.fresh(K);
    assert_eq!(agents.rig.visit(short).1.held, None);

    let snapshot = agents.rig.snapshot();
    assert_eq!((snapshot.held, snapshot.queued), (1, 1));
    let (resident, capacity) =
        (snapshot.replicas[0].resident_tokens, snapshot.replicas[0].capacity_tokens.unwrap());
    assert!(resident <= capacity && capacity < snapshot.working_set_tokens, "{snapshot:?}");
}

#[test]
fn a_held_turn_takes_the_place_of_a_session_that_has_gone_quiet() {
    let mut agents = Agents::crowded(Limits::default());
    let newcomer = agents.rig.submit(agents.job(5));
    agents.wait_beside(&[2, 3, 4], newcomer);
    let held = agents.rig.placement(newcomer).unwrap().held.unwrap();
    assert!((ms(1000)..ms(4000)).contains(&held), "{held:?}");
    assert!(agents.answer(newcomer, 5));
    assert_eq!(agents.round(&[2, 3, 4, 5]), 4);
    assert!(!agents.turn(1));
}

#[test]
fn a_hold_ends_in_an_answer_within_every_limit() {
    let seconds = |seconds| Some(Duration::from_secs(seconds));
    for (max_wait, patience, limit) in [(None, None, 32), (seconds(12), None, 12), (None, seconds(8), 8)] {
        let mut agents = Agents::crowded(Limits { max_wait, ..Limits::default() });
        let newcomer = agents.rig.submit(Job { patience, ..agents.job(5) });
        let waited = agents.wait_for(newcomer).as_secs_f64();
        assert!(agents.rig.placement(newcomer).is_some());
        assert!((0.4..0.95).contains(&(waited / f64::from(limit))), "{waited} of {limit}");
    }
}

#[test]
fn a_retried_turn_keeps_its_seniority() {
    let short = Some(ms(3000));
    for (max_wait, ttft, patience) in [(Some(ms(2000)), None, None), (None, short, None), (None, None, short)]
    {
        let mut agents = Agents::crowded(Limits { max_wait, ..Limits::default() });
        let mut tries = 0;
        while tries < 100 {
            tries += 1;
            let job =
                Job { first_token_by: ttft.map(|ttft| agents.rig.now + ttft), patience, ..agents.job(5) };
            let id = agents.rig.submit(job);
            assert!(agents.wait_for(id) < ms(3100));
            if !agents.rig.refused.contains_key(&id) {
                break;
            }
        }
        assert!((5..20).contains(&tries), "{tries}");
    }
}

#[test]
fn the_oldest_held_turn_goes_first() {
    let mut agents = Agents::crowded(Limits::default());
    let first = agents.rig.submit(agents.job(5));
    agents.round(&RESIDENTS);
    let second = agents.rig.submit(agents.job(6));
    agents.wait_for(first);
    assert_eq!((agents.rig.replica_of(first), agents.rig.replica_of(second)), (Some(0), None));
}

#[test]
fn a_higher_class_takes_its_space_at_once_and_keeps_it() {
    let mut agents = Agents::crowded(Limits::default());
    agents.newcomers.priority = 1;
    assert_eq!(agents.round(&[5, 6, 7]), 3);
    for _ in 0..5 {
        assert_eq!((agents.round(&[5, 6, 7]), agents.round(&RESIDENTS)), (3, 1));
    }
}

#[test]
fn tenants_share_the_space_by_weight() {
    for (weight, share) in [(1.1, 2), (3.5, 3)] {
        let mut agents = Agents::crowded(Limits::default());
        agents.newcomers = Job { tenant: 7, weight, ..Job::default() };
        for session in 5..9 {
            agents.round(&Vec::from_iter(1..=session));
        }
        assert_eq!((agents.round(&[5, 6, 7, 8]), agents.round(&RESIDENTS)), (share, 4 - share));
    }
}

#[test]
fn held_turns_cannot_fill_the_queue_against_short_requests() {
    let mut agents = Agents::crowded(Limits { max_queue: 4, max_in_flight: Some(1), ..Limits::default() });
    let admitted = (10..20).filter(|&session| agents.rig.offer(agents.job(session)).is_ok()).count();
    assert_eq!(admitted, 4);
    let shorts = [(); 3].map(|()| agents.rig.submit_fresh(K));
    assert_eq!(agents.rig.snapshot().held, 2);
    assert!(shorts.iter().all(|short| !agents.rig.refused.contains_key(short)));
}

#[test]
fn a_held_turn_leaves_nothing_behind_however_it_ends() {
    let mut agents = Agents::crowded(Limits::default());
    let [left, stranded] = [5, 6].map(|session| agents.rig.submit(agents.job(session)));
    agents.rig.finish(left, Finish::default());
    agents.rig.scheduler.set_available(agents.rig.now, agents.rig.replicas[0], false);
    agents.rig.drain();
    assert_eq!(agents.rig.refused[&stranded].kind, RefusalKind::NoReplica);
    agents.rig.assert_clear();
}

#[test]
fn a_new_replica_takes_the_held_turns() {
    let mut agents = Agents::crowded(Limits::default());
    let newcomer = agents.rig.submit(agents.job(5));
    agents.rig.add(ReplicaFacts::default());
    agents.rig.pass(ms(300));
    assert_eq!(agents.rig.replica_of(newcomer), Some(1));
}

#[test]
fn prompts_that_never_come_back_hold_nobody() {
    let mut agents = Agents::crowded(Limits::default());
    agents.rig.pass(ms(10_000));
    let mut session = 100;
    // They look like sessions until enough of them have not come back.
    while agents.round(&[session, session + 1, session + 2, session + 3, session + 4]) < 5 {
        agents.rig.pass(ms(10_000));
        session += 5;
        assert!(session < 150);
    }
    assert_eq!(agents.round(&Vec::from_iter(200..220)), 20);
}

#[test]
fn a_turn_that_finds_the_queue_full_keeps_its_seniority() {
    let mut agents = Agents::crowded(Limits { max_queue: 0, ..Limits::default() });
    let tries =
        (0..100).take_while(|_| agents.round(&RESIDENTS) == 4 && agents.rig.offer(agents.job(5)).is_err());
    assert!((30..80).contains(&tries.count()));
}

#[test]
fn seniority_lapses_when_no_retry_comes() {
    let mut agents = Agents::crowded(Limits::default());
    assert!(!agents.turn(5));
    agents.rig.pass(ms(200_000));
    assert_eq!(agents.round(&RESIDENTS), 4);
    assert!(!agents.turn(5));
}

#[test]
fn a_turn_that_never_ran_displaces_nobody_and_does_not_move_in() {
    let mut agents = Agents::crowded(Limits::default());
    let before = agents.rig.snapshot();
    let urgent = agents.rig.submit(Job { priority: 1, ..agents.job(9) });
    assert!(agents.rig.placement(urgent).is_some());
    agents.rig.finish(urgent, REJECTED);
    let after = agents.rig.snapshot();
    assert_eq!(after.working_set_tokens, before.working_set_tokens);
    assert_eq!(after.replicas[0].resident_tokens, before.replicas[0].resident_tokens);
    assert_eq!(after.replicas[0].indexed_tokens, before.replicas[0].indexed_tokens);
    assert!(agents.rig.scheduler.sessions.iter().all(|session| !session.displaced));
    assert_eq!(agents.round(&RESIDENTS), 4);
}

#[test]
fn running_sessions_stay_resident_when_they_overfill_the_cache() {
    let mut agents = Agents::crowded(Limits::default());
    let newcomer = agents.rig.submit(agents.job(5));
    for session in RESIDENTS {
        let id = agents.rig.submit(agents.job(session));
        agents.rig.pass(ms(11));
        agents.rig.first_token(id);
    }
    let load = EngineLoad { kv_usage: Some(0.5), ..EngineLoad::default() };
    for _ in 0..32 {
        agents.rig.scheduler.report_load(agents.rig.now, agents.rig.replicas[0], &[load]);
        agents.rig.pass(ms(1000));
    }
    assert_eq!(agents.rig.replica_of(newcomer), Some(0));
    assert!(agents.rig.snapshot().replicas[0].resident_tokens >= 4 * u64::from(CONTEXT));
}

#[test]
fn a_lower_class_that_waits_for_time_keeps_no_higher_one_held() {
    let mut agents = Agents::crowded(Limits { max_in_flight: Some(1), ..Limits::default() });
    let low = agents.rig.submit(Job { priority: -1, ..agents.job(5) });
    let blocker = agents.rig.submit_fresh(K);
    let high = agents.rig.submit(agents.job(6));
    agents.rig.pass(ms(10_000));
    assert_eq!(agents.rig.snapshot().held, 0);
    agents.rig.finish(blocker, DONE);
    assert_eq!((agents.rig.replica_of(high), agents.rig.replica_of(low)), (Some(0), None));
}

#[test]
fn slots_that_thrash_from_the_start_get_a_resident_set() {
    let facts = ReplicaFacts { slots: Some(4), context_tokens: Some(200_000), ..ReplicaFacts::default() };
    let rig = Rig::with(1, Limits::default(), facts);
    let mut agents = Agents { rig, cache: Vec::new(), turns: BTreeMap::new(), newcomers: Job::default() };
    for _ in 0..3 {
        assert_eq!(agents.round(&[1, 2, 3, 4, 5, 6, 7, 8]), 8);
    }
    assert_eq!(agents.rig.snapshot().replicas[0].hit_rate, Some(0.0));
    // All have their next turns ready at once, as they do when each turn takes so long.
    let turns = [5, 6, 7, 8, 1, 2, 3, 4].map(|session| agents.rig.submit(agents.job(session)));
    assert_eq!(agents.rig.held, BTreeSet::from_iter(turns[4..].iter().copied()));
}

#[test]
fn residents_keep_their_space_in_a_later_process() {
    let mut agents = Agents::crowded(Limits::default());
    let before = agents.rig.snapshot();
    agents.rig = agents.rig.successor(Duration::ZERO);
    let after = agents.rig.snapshot();
    assert_eq!(after.working_set_tokens, before.working_set_tokens);
    assert_eq!(after.replicas[0].capacity_tokens, before.replicas[0].capacity_tokens);
    assert!(!agents.turn(5), "a newcomer must not push a resident out");
    assert_eq!(agents.round(&RESIDENTS), 4);
}
