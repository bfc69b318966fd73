//! What a later process makes of a scheduler's saved state.

use super::*;

fn stored<T: serde::Serialize + serde::de::DeserializeOwned>(saved: T) -> T {
    serde_json::from_slice(&serde_json::to_vec(&saved).unwrap()).unwrap()
}

impl Rig {
    /// A new scheduler with the same replicas, on a clock of its own, `age` after this one was saved.
    pub(super) fn successor(&self, age: Duration) -> Self {
        self.successor_with(age, |_| ())
    }

    fn successor_with(&self, age: Duration, change: impl Fn(&mut SavedWorker)) -> Self {
        let facts = self.scheduler.workers[0].facts.clone();
        let mut next = Self::with(self.replicas.len(), Limits::default(), facts);
        next.texts = self.texts;
        next.scheduler.restore_pool(next.now, age, stored(self.scheduler.save_pool(self.now)));
        for (old, new) in self.replicas.iter().zip(&next.replicas) {
            let mut saved = self.save(*old);
            change(&mut saved);
            next.scheduler.restore_worker(next.now, age, *new, 0, stored(saved));
        }
        next
    }

    fn save(&self, replica: ReplicaId) -> SavedWorker {
        let mut saved = self.scheduler.save_worker(self.now, replica, 0).unwrap();
        for part in 0..SavedWorker::PARTS {
            self.scheduler.save_part(replica, 0, part, &mut saved);
        }
        saved
    }

    /// Where a text goes, and how many of its tokens are believed to be there.
    fn home_of(&mut self, text: u64) -> (usize, u32) {
        let (replica, placement) = self.visit(self.job(&[(text, 8 * K)]));
        (replica, placement.chosen.cached_tokens)
    }

    fn leave_on(&mut self, replica: usize, text: u64) -> JobId {
        self.submit(Job { only: Some(self.replicas[replica]), ..self.job(&[(text, 8 * K)]) })
    }
}

#[test]
fn speeds_and_prefixes_pass_on_including_those_of_running_jobs() {
    let mut rig = Rig::new(3);
    for (replica, each) in [30, 40, 50].into_iter().enumerate() {
        rig.teach(replica, ms(each));
    }
    let ended = rig.leave_on(2, 7);
    rig.finish(ended, Finish::default());
    rig.pass(ms(5000));
    rig.leave_on(1, 8);

    let mut next = rig.successor(ms(3000));
    next.assert_clear();
    for (before, after) in rig.snapshot().replicas.iter().zip(&next.snapshot().replicas) {
        let ratio = after.prefill_tokens_per_second.unwrap() / before.prefill_tokens_per_second.unwrap();
        assert!((ratio - 1.0).abs() < 1e-9);
        assert_eq!((after.samples, after.indexed_tokens), (before.samples, before.indexed_tokens));
    }
    for (text, home) in [(7, 2), (8, 1)] {
        let (replica, cached) = next.home_of(text);
        assert!(replica == home && cached > 7000, "{replica} has {cached}");
    }
    next.assert_clear();
}

#[test]
fn a_trimmed_index_keeps_its_newest_prefixes() {
    let mut rig = Rig::taught(1);
    for text in 1..=4 {
        rig.home_of(text);
    }
    let blocks = rig.job(&[(1, 8 * K)]).prompt.blocks().len();
    let mut next = rig.successor_with(Duration::ZERO, |saved| saved.trim(2 * blocks));
    assert_eq!([4, 3, 2, 1].map(|text| next.home_of(text).1 > 7000), [true, true, false, false]);
}

#[test]
fn a_job_that_runs_while_the_state_is_restored_ends_cleanly() {
    let mut rig = Rig::taught(1);
    rig.home_of(1);
    rig.home_of(2);
    let mut next = Rig::new(1);
    let running = next.leave_on(0, 1);
    let saved = rig.save(rig.replicas[0]);
    next.scheduler.restore_worker(next.now, Duration::ZERO, next.replicas[0], 0, saved);
    next.finish(running, Finish::default());
    next.assert_clear();
    assert_eq!([1, 2, 3].map(|text| next.home_of(text).1 > 7000), [true, true, false]);
}
