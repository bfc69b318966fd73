use fastrand::Rng;

use super::*;
use crate::schedule::{Limits, ReplicaFacts, Scheduler};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Symptom {
    /// An error, a broken connection or a silence, before any output.
    Fails,
    /// A first token, and then an error.
    Breaks,
    /// It blames every request.
    Rejects,
}

#[derive(Clone, Copy, Debug)]
struct Sickness {
    symptom: Symptom,
    rate: f64,
    /// `None` for all.
    model: Option<u64>,
}

/// A pool whose router is as bad as can be: it takes the first replica whenever that is not shunned.
struct Pool {
    detector: OutlierDetector,
    ids: Vec<ReplicaId>,
    sickness: Vec<Option<Sickness>>,
    standings: FxHashMap<ReplicaId, Standing>,
    now: Duration,
    interval: Duration,
    random: Rng,
    turn: usize,
    has_ejected: bool,
}

const ALWAYS: Sickness = Sickness { symptom: Symptom::Fails, rate: 1.0, model: None };

impl Pool {
    fn new(replicas: usize, seed: u64) -> Self {
        let mut scheduler = Scheduler::new(Limits::default());
        let mut random = Rng::with_seed(seed);
        Self {
            detector: OutlierDetector::default(),
            ids: (0..replicas)
                .map(|_| scheduler.add_replica(Duration::ZERO, ReplicaFacts::default()))
                .collect(),
            sickness: vec![None; replicas],
            standings: FxHashMap::default(),
            now: Duration::ZERO,
            interval: Duration::from_millis([1, 100, 5000][random.usize(..3)]),
            random,
            turn: 0,
            has_ejected: false,
        }
    }

    /// Serves a request as the retry loop would, and says which replica had it first.
    fn serve(&mut self, model: u64, everywhere: Option<Symptom>) -> usize {
        self.now += self.interval;
        self.detector.tick(self.now);
        let (request, mut tried) = (self.random.u64(..), Vec::new());
        let mut subjects = Vec::new();
        loop {
            let place = self.choose(model, &tried);
            let subject = Subject { replica: self.ids[place], kind: model, model, request };
            tried.push(place);
            self.observe(subject, Observation::Sent);
            let symptom = everywhere.or_else(|| self.symptom(place, model));
            let is_last = tried.len() == self.ids.len().min(3);
            let ending = match symptom {
                None => Observation::Completed,
                Some(Symptom::Breaks) => Observation::Failed { had_begun: true },
                Some(Symptom::Rejects) if is_last || !self.detector.doubts_rejection(subject) => {
                    Observation::Rejected
                }
                Some(_) => Observation::Failed { had_begun: false },
            };
            if matches!(symptom, None | Some(Symptom::Breaks)) {
                self.observe(subject, Observation::Began(Duration::ZERO));
            }
            self.observe(subject, ending);
            let is_retried = ending == Observation::Failed { had_begun: false };
            subjects.extend(is_retried.then_some(subject));
            if ending == Observation::Rejected || (is_retried && is_last) {
                for subject in subjects {
                    self.observe(subject, Observation::Excused);
                }
                return tried[0];
            }
            if !is_retried {
                return tried[0];
            }
        }
    }

    /// How many of `count` requests the first replica has first.
    fn share(&mut self, model: u64, count: usize) -> usize {
        (0..count).filter(|_| self.serve(model, None) == 0).count()
    }

    fn choose(&mut self, model: u64, tried: &[usize]) -> usize {
        self.refresh();
        self.turn += 1;
        let order = |place: usize| if place == 0 { 0 } else { 1 + (place + self.turn) % self.ids.len() };
        let untried = (0..self.ids.len()).filter(|place| !tried.contains(place));
        untried.min_by_key(|place| (self.is_shunned(*place, model), order(*place))).unwrap()
    }

    fn symptom(&mut self, place: usize, model: u64) -> Option<Symptom> {
        let sickness =
            self.sickness[place].filter(|sickness| sickness.model.is_none_or(|sick| sick == model))?;
        (self.random.f64() < sickness.rate).then_some(sickness.symptom)
    }

    fn is_shunned(&self, place: usize, model: u64) -> bool {
        let standing = self.standings.get(&self.ids[place]);
        standing.is_some_and(|standing| standing.shunned.all || standing.shunned.kinds.contains(&model))
    }

    fn observe(&mut self, subject: Subject, observation: Observation) {
        self.detector.observe(self.now, subject, observation, self.ids.len());
        self.refresh();
    }

    fn refresh(&mut self) {
        if let Some(standings) = self.detector.standings(self.now) {
            self.standings = standings;
        }
        let is_ejected =
            |standing: &Standing| standing.is_ejected_for_all || !standing.ejected_models.is_empty();
        self.has_ejected |= self.standings.values().any(is_ejected);
    }
}

#[test]
fn any_sickness_brings_a_replica_under_its_even_share_and_it_comes_back_when_well() {
    for seed in 0..400 {
        let mut random = Rng::with_seed(seed);
        let replicas = random.usize(2..=8);
        let symptom = [Symptom::Fails, Symptom::Breaks, Symptom::Rejects][random.usize(..3)];
        // Rejections between answers cannot be told from clients' mistakes.
        let rate = if symptom == Symptom::Rejects || random.bool() { 1.0 } else { 0.7 + 0.3 * random.f64() };
        let sickness = Sickness { symptom, rate, model: random.bool().then_some(1) };
        let case = format!("seed {seed}, {replicas} replicas, {sickness:?}");
        let mut pool = Pool::new(replicas, seed);
        pool.share(1, random.usize(..50));

        pool.sickness[0] = Some(sickness);
        pool.share(1, 20);
        let share = pool.share(1, 100);
        assert!(share * replicas < 100, "it had {share} of 100: {case}");
        if sickness.model.is_some() {
            assert_eq!(pool.share(2, 20), 20, "it is still used for the other model: {case}");
        }

        pool.sickness[0] = None;
        pool.now += Duration::from_secs(30);
        pool.share(1, 8 * replicas + 10);
        assert_eq!(pool.share(1, 20), 20, "{case}");
        assert!(pool.standings.is_empty(), "{case}");
    }
}

#[test]
fn a_request_that_is_bad_everywhere_counts_against_nobody() {
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let mut pool = Pool::new(random.usize(2..=8), seed);
        let (symptom, share) = ([Symptom::Fails, Symptom::Rejects][random.usize(..2)], random.f64());
        for _ in 0..200 {
            pool.serve(1, (random.f64() < share).then_some(symptom));
        }
        assert!(!pool.has_ejected, "seed {seed}");
        assert!(pool.share(1, 20) >= 19, "seed {seed}");
    }
}

#[test]
fn a_fault_that_all_replicas_share_takes_none_out() {
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let mut pool = Pool::new(random.usize(2..=8), seed);
        let symptom = [Symptom::Fails, Symptom::Breaks, Symptom::Rejects][random.usize(..3)];
        pool.share(1, random.usize(..50));
        pool.sickness.fill(Some(Sickness { symptom, ..ALWAYS }));
        pool.share(1, 200);
        assert!(!pool.has_ejected, "seed {seed}, {symptom:?}");
    }
}

#[test]
fn a_replica_that_fails_every_model_is_ejected_as_a_whole() {
    let mut pool = Pool::new(4, 0);
    pool.interval = Duration::from_millis(1);
    pool.sickness[0] = Some(ALWAYS);
    // No model is asked for twice, as with many adapters.
    let share = (0..200).filter(|model| pool.serve(*model, None) == 0).count();
    assert!(share < 20 && pool.standings[&pool.ids[0]].is_ejected_for_all, "{share}");
    pool.detector.forget(pool.ids[0]);
    assert_eq!(pool.serve(0, None), 0, "a restart wipes the slate");
}

#[test]
fn what_is_remembered_has_a_bound() {
    let pool = Pool::new(2, 0);
    let mut detector = OutlierDetector::default();
    for kind in 0..2 * MAX_ENTRIES as u64 {
        let subject = Subject { replica: pool.ids[0], kind, model: kind, request: kind };
        detector.observe(Duration::ZERO, subject, Observation::Began(Duration::ZERO), 2);
    }
    assert!(detector.kinds.len() <= MAX_ENTRIES / 2 + 1);
}

#[test]
fn long_calls_that_were_sent_together_do_not_confirm_each_others_silence() {
    let mut pool = Pool::new(2, 0);
    let on = |replica, request| Subject { replica, request, ..Subject::default() };
    let (slow, sibling) = (pool.ids[0], pool.ids[1]);
    let overdue = Observation::Failed { had_begun: false };
    for observation in [Observation::Sent, overdue] {
        for request in 0..4 {
            pool.observe(on(slow, request), observation);
        }
    }
    for request in 10..30 {
        pool.observe(on(sibling, request), Observation::Sent);
    }
    let is_confirmed = |pool: &Pool| pool.detector.silence(on(slow, 0), pool.now).unwrap().has_failed_trial;
    assert!(!is_confirmed(&pool));
    pool.observe(on(slow, 40), Observation::Sent);
    pool.observe(on(slow, 40), overdue);
    assert!(is_confirmed(&pool));
}

#[test]
fn a_replica_that_rejects_everything_is_not_believed_once_for_each_kind() {
    let mut pool = Pool::new(2, 0);
    let on = |replica, kind| Subject { replica, kind, ..Subject::default() };
    let (sick, sibling) = (pool.ids[0], pool.ids[1]);
    pool.observe(on(sick, 1), Observation::Rejected);
    pool.observe(on(sibling, 2), Observation::Began(Duration::ZERO));
    assert!(pool.detector.doubts_rejection(on(sick, 3)));
    pool.observe(on(sick, 4), Observation::Began(Duration::ZERO));
    assert!(!pool.detector.doubts_rejection(on(sick, 3)));
}

#[test]
fn answers_to_earlier_requests_do_not_clear_a_replica_that_now_rejects_everything() {
    let mut detector = OutlierDetector::default();
    let ids = Pool::new(2, 1).ids;
    let [sick, sound] = [0, 1].map(|at| Subject { replica: ids[at], ..Subject::default() });
    let seconds = Duration::from_secs;
    detector.observe(seconds(10), sick, Observation::Rejected, 2);
    detector.observe(seconds(11), sound, Observation::Began(seconds(1)), 2);
    detector.observe(seconds(12), sick, Observation::Began(seconds(5)), 2);
    assert!(detector.doubts_rejection(sick));
    detector.observe(seconds(13), sick, Observation::Began(seconds(1)), 2);
    assert!(!detector.doubts_rejection(sick));
}
