//! Carries what the outlier detector finds over to the replicas' health.

use std::sync::Weak;
use std::time::Duration;

use super::outlier::{Observation, Subject};
use super::scheduler_driver::State;
use super::{Pool, Replica, Role, model_key};

const TICK: Duration = Duration::from_millis(500);

impl Pool {
    /// Takes back a failure, because the request has failed wherever else it went.
    pub fn excuse(&self, role: Role, subject: Subject) {
        self.judge(role, |state, now| state.observe(now, subject, Observation::Excused));
    }

    /// Whether a replica's results keep requests of this kind away from it.
    pub fn is_shunned(&self, replica: &Replica, kind: u64) -> bool {
        self.scheduler(replica.role).with(|state, _| {
            let standing = state.standings.get(&replica.id);
            standing.is_some_and(|standing| standing.shunned.all || standing.shunned.kinds.contains(&kind))
        })
    }

    /// The models for which a replica is ejected, whether or not it still serves others.
    pub fn ejected_models(&self, replica: &Replica) -> Vec<String> {
        let standing =
            self.scheduler(replica.role).with(|state, _| state.standings.get(&replica.id).cloned());
        let Some(standing) = standing.filter(|standing| !standing.ejected_models.is_empty()) else {
            return Vec::new();
        };
        let profile = replica.profile();
        profile
            .names()
            .filter(|name| standing.ejected_models.contains(&model_key(name)))
            .map(Into::into)
            .collect()
    }

    /// Tells a scheduler's driver something that may get a replica ejected or let back.
    pub(super) fn judge<T>(&self, role: Role, tell: impl FnOnce(&mut State, Duration) -> T) -> T {
        let (result, has_new_ejections) = self.scheduler(role).with(|state, now| {
            let result = tell(state, now);
            state.apply_standings(now);
            (result, std::mem::take(&mut state.has_new_ejections))
        });
        if has_new_ejections {
            self.update_ejections(role);
        }
        result
    }

    /// A replica is ejected as a whole only if it fails more than one model, or all that its only one is asked.
    fn update_ejections(&self, role: Role) {
        let standings = self.scheduler(role).with(|state, _| state.standings.clone());
        for replica in self.replicas().iter().filter(|replica| replica.role == role) {
            let has_one_model =
                || replica.profile().models.as_ref().is_none_or(|list| list.models.len() == 1);
            let is_ejected = standings.get(&replica.id).is_some_and(|standing| {
                standing.is_ejected_for_all
                    || (!standing.ejected_models.is_empty() && standing.answers_nothing && has_one_model())
            });
            self.update_health(replica, |health| health.set_ejected(is_ejected));
        }
    }
}

/// Ends rests and trials that have lasted long enough, until the pool is dropped.
pub(super) async fn run(pool: Weak<Pool>) {
    while let Some(pool) = pool.upgrade() {
        for role in [Role::Main, Role::Prefill] {
            pool.scheduler(role).with(|state, now| state.outliers.tick(now));
            pool.update_ejections(role);
        }
        drop(pool);
        tokio::time::sleep(TICK).await;
    }
}
