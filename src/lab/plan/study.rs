//! The searches that make up a plan, run side by side.

use anstream::eprintln;
use anyhow::Context;

use super::change::{Change, Resource};
use super::planner::Planner;
use super::report::{Capacity, Choice, Estimate, FORMAT, Fleet, Limit, Point, Report, Settings, VERSION};
use super::search::{Task, run_all};
use crate::lab::replay::Trial;

/// The plots' points, as shares of the needed fleet and of its planned load.
const FLEET_SHARES: [f64; 7] = [0.25, 0.5, 0.7, 0.85, 1.0, 1.2, 1.5];
const LOAD_SHARES: [f64; 7] = [0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5];

pub(super) struct Study {
    pub planner: Planner,
    /// The hardware and the targets, with the first seed.
    pub base: Trial,
    pub settings: Settings,
    /// A fleet whose capacity is asked for.
    pub fleet: Option<u32>,
    /// Leaves out the limit and the alternatives.
    pub quick: bool,
    pub threads: usize,
    pub warnings: Vec<String>,
}

impl Study {
    pub fn run(self) -> anyhow::Result<Report> {
        let (replicas, needed) = self.replicas()?;
        let asked = self.fleet.unwrap_or(needed.replicas);
        let (study, planner) = (&self, &self.planner);

        let mut loads: Vec<_> = self.variations().into_iter().map(|trial| (trial, None)).collect();
        let mut options = vec![Choice { change: Change::None, fleet: None }];
        let mut relaxed = Vec::new();
        if !self.quick {
            options.extend(Change::ALL.map(|change| Choice { change, fleet: None }));
            relaxed.extend(Resource::ALL.map(|resource| (resource, None)));
        }
        let (mut by_replicas, mut by_load) = self.points(needed.replicas);

        let mut tasks: Vec<Task> = Vec::new();
        for option in &mut options {
            tasks.push(Box::new(move || option.fleet = study.fleet_with(option.change, needed)));
        }
        for (resource, factor) in &mut relaxed {
            tasks.push(Box::new(move || {
                *factor = planner.capacity(resource.doubled(needed), planner.growth * 1.3);
            }));
        }
        let guess = planner.growth * f64::from(asked) / replicas.value;
        for (trial, load) in &mut loads {
            tasks.push(Box::new(move || *load = study.load(Trial { replicas: asked, ..*trial }, guess)));
        }
        for point in by_replicas.iter_mut().chain(&mut by_load) {
            let (trial, factor) =
                (Trial { replicas: point.replicas, ..needed }, point.load / planner.demand.load());
            tasks.push(Box::new(move || point.score = planner.play(trial, factor)));
        }
        self.run_stage("Finding what they carry", tasks);
        planner.progress.finish_and_clear();

        let present = options[0].fleet.as_ref().and_then(|fleet| fleet.capacity);
        let limit = |(resource, factor): (Resource, Option<f64>)| Limit {
            resource,
            gain: factor.zip(present).map(|(factor, present)| planner.demand.load_at(factor) / present - 1.0),
        };
        let limits: Vec<_> = relaxed.into_iter().map(limit).collect();
        let loads: Vec<_> = loads.into_iter().map(|(_, load)| load).collect();
        let (seeds, doubted) = loads.split_at(self.settings.seeds as usize);
        Ok(Report {
            format: FORMAT,
            version: VERSION,
            settings: self.settings,
            replicas,
            capacity: Capacity {
                replicas: asked,
                load: Estimate::of(seeds, doubted, asked >= needed.replicas),
            },
            limit: Limit::tightest(&limits),
            limits,
            options,
            by_replicas,
            by_load,
            warnings: self.warnings,
        })
    }

    /// With the fleet and the seed that gave the median.
    fn replicas(&self) -> anyhow::Result<(Estimate, Trial)> {
        let variations = self.variations();
        let mut found = vec![None; variations.len()];
        let mut tasks: Vec<Task> = Vec::new();
        for (trial, found) in variations.into_iter().zip(&mut found) {
            tasks.push(Box::new(move || *found = self.planner.needed(trial).map(f64::from)));
        }
        self.run_stage("Finding the fewest replicas", tasks);
        let (seeds, doubted) = found.split_at(self.settings.seeds as usize);
        let estimate = Estimate::of(seeds, doubted, true).with_context(|| {
            self.planner.progress.finish_and_clear();
            format!(
                "no fleet of up to {} keeps the objective; raise --max-replicas, or loosen --ttft, --tpot or --objective",
                self.planner.max_replicas
            )
        })?;
        let median = seeds.iter().position(|found| *found == Some(estimate.value)).unwrap_or(0);
        Ok((
            estimate,
            Trial { replicas: estimate.value as u32, seed: self.base.seed + median as u64, ..self.base },
        ))
    }

    /// One for each seed, then the fastest and the slowest that the profile may stand for.
    fn variations(&self) -> Vec<Trial> {
        let seeds = (0..self.settings.seeds.into()).map(|step: u64| self.base.seed + step);
        let mut trials: Vec<_> = seeds.map(|seed| Trial { seed, ..self.base }).collect();
        let doubt = self.settings.profile_doubt;
        if doubt > 0.0 {
            for factor in [1.0 / (1.0 + doubt), 1.0 + doubt] {
                let mut trial = self.base;
                trial.spec.cost = trial.spec.cost.slowed(factor);
                trials.push(trial);
            }
        }
        trials
    }

    fn fleet_with(&self, change: Change, needed: Trial) -> Option<Fleet> {
        let planner = &self.planner;
        let changed = change.applied(needed);
        let trial = match change {
            Change::None => needed,
            Change::Split => planner.needed_when_split(needed)?,
            _ => Trial { replicas: planner.needed(changed)?, ..changed },
        };
        let score = planner.play(trial, planner.growth);
        let price = self.settings.replica_hour_price.filter(|_| score.on_time_per_second > 0.0);
        Some(Fleet {
            replicas: trial.replicas,
            prefill_replicas: trial.prefill,
            score,
            capacity: self.load(trial, planner.growth),
            cost_per_request: price
                .map(|price| price * f64::from(trial.replicas) / (3600.0 * score.on_time_per_second)),
        })
    }

    fn load(&self, trial: Trial, guess: f64) -> Option<f64> {
        self.planner.capacity(trial, guess).map(|factor| self.planner.demand.load_at(factor))
    }

    /// The points of the two curves, not yet scored.
    fn points(&self, needed: u32) -> (Vec<Point>, Vec<Point>) {
        let Planner { demand, growth, .. } = &self.planner;
        let point = |replicas, factor| Point { replicas, load: demand.load_at(factor), ..Point::default() };
        let sizes = FLEET_SHARES.iter().map(|share| (f64::from(needed) * share).round().max(1.0) as u32);
        let mut by_replicas: Vec<_> = sizes.map(|replicas| point(replicas, *growth)).collect();
        by_replicas.dedup_by_key(|point| point.replicas);
        let factors = LOAD_SHARES.iter().map(|share| growth * share);
        let mut by_load: Vec<_> = factors
            .filter(|factor| *factor <= demand.most_growth())
            .map(|factor| point(needed, factor))
            .collect();
        by_load.dedup_by_key(|point| point.load);
        (by_replicas, by_load)
    }

    fn run_stage(&self, title: &'static str, tasks: Vec<Task>) {
        let progress = &self.planner.progress;
        // A log has no bar, so it gets a line for each stage.
        if progress.is_hidden() {
            eprintln!("{title}");
        }
        progress.set_prefix(title);
        progress.set_position(0);
        progress.set_length(tasks.len() as u64);
        let mut counted: Vec<Task> = Vec::new();
        for task in tasks {
            counted.push(Box::new(move || {
                task();
                progress.inc(1);
            }));
        }
        run_all(counted, self.threads);
    }
}
