//! The requests of each open-loop run.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;

use super::args::{Args, Load, name};
use super::report::{Run, Settings};
use super::sender::Sender;
use super::{measure, runner};
use crate::lab::workload::{Arrivals, Request, trace};

const DEFAULT_RATE: f64 = 2.0;
const DEFAULT_DURATION: Duration = Duration::from_secs(30);
/// A run is held in memory, at under 1 KB a request. A longer one is refused.
const MAX_REQUESTS: usize = 2_000_000;

pub(super) struct Plan<'a> {
    args: &'a Args,
    load: &'a Load,
    trace: Option<Vec<Request>>,
}

impl<'a> Plan<'a> {
    pub fn new(args: &'a Args) -> anyhow::Result<Self> {
        let load = &args.load;
        let read = |path| trace::read(path, load.block_tokens);
        let plan = Self { args, load, trace: load.trace.as_deref().map(read).transpose()? };
        ensure!(
            plan.trace.is_some() || plan.arrivals() != Arrivals::Recorded,
            "recorded arrivals need --trace"
        );
        ensure!(!load.find_capacity || load.rate.len() <= 1, "--find-capacity starts from a single --rate");
        for rate in plan.rates()? {
            plan.count(rate)?;
        }
        Ok(plan)
    }

    /// The rates asked for or, failing that, the mean rate of the part of the trace that will be sent.
    pub fn rates(&self) -> anyhow::Result<Vec<f64>> {
        let load = self.load;
        match &self.trace {
            _ if !load.rate.is_empty() => Ok(load.rate.clone()),
            None => Ok(vec![DEFAULT_RATE]),
            Some(trace) => {
                let by_time = load.duration.map(|end| trace.partition_point(|request| request.arrival < end));
                let count = load.requests.map(|count| count as usize).or(by_time).unwrap_or(usize::MAX);
                let count = count.max(2).min(trace.len());
                Ok(vec![trace::pace(&trace[..count])?])
            }
        }
    }

    pub fn settings(&self) -> Settings {
        Settings { workload: self.workload_name(), arrivals: name(self.arrivals()), ..self.args.settings() }
    }

    pub async fn run(
        &self,
        sender: &Arc<Sender>,
        rate: f64,
        repeat: u32,
        title: &str,
    ) -> anyhow::Result<Run> {
        let recording = runner::run(sender, self.requests(rate, repeat)?, title).await?;
        Ok(measure::measure(&recording, rate, &sender.yardstick, self.args.output.hourly_price()))
    }

    /// Each repeat draws other requests and arrivals, but the same ones every time the command is run.
    fn requests(&self, rate: f64, repeat: u32) -> anyhow::Result<Vec<Request>> {
        let (count, seed) = (self.count(rate)?, self.load.seed.wrapping_add(repeat.into()));
        let mut requests = match &self.trace {
            Some(trace) => trace[..count].to_vec(),
            None => self.load.workload.requests(count, seed),
        };
        self.arrivals().apply(&mut requests, rate, seed);
        for request in &mut requests {
            request.output_tokens =
                request.output_tokens.min(self.load.max_output_tokens.unwrap_or(u32::MAX));
            let mut room = self.load.max_prompt_tokens.unwrap_or(u32::MAX);
            request.prompt.retain_mut(|segment| {
                segment.tokens = segment.tokens.min(room);
                room -= segment.tokens;
                segment.tokens > 0
            });
        }
        Ok(requests)
    }

    fn workload_name(&self) -> String {
        match self.load.trace.as_deref().and_then(Path::file_name) {
            Some(file) => file.to_string_lossy().into_owned(),
            None => name(self.load.workload),
        }
    }

    fn arrivals(&self) -> Arrivals {
        self.load.arrivals.unwrap_or(if self.trace.is_some() {
            Arrivals::Recorded
        } else {
            Arrivals::Poisson
        })
    }

    fn count(&self, rate: f64) -> anyhow::Result<usize> {
        let within = |duration: Duration| ((duration.as_secs_f64() * rate).round() as usize).max(1);
        let asked = self.load.requests.map(|count| count as usize).or(self.load.duration.map(within));
        let count = match &self.trace {
            Some(trace) => asked.unwrap_or(usize::MAX).min(trace.len()),
            None => asked.unwrap_or(within(DEFAULT_DURATION)),
        };
        ensure!(count <= MAX_REQUESTS, "a run may have {MAX_REQUESTS} requests, and this would have {count}");
        Ok(count)
    }
}
