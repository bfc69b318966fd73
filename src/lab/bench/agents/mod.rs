//! `hopwise bench --users`: coding agents in a closed loop.

mod measure;
mod runner;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::args::Args;
use super::report::{Run, Settings};
use super::sender::Sender;
use crate::lab::workload::sessions::{self, Rules, Session, User};

/// Keeps every time that `--speed` stretches from overflowing.
const LONGEST_RUN: Duration = Duration::from_secs(30 * 24 * 3600);

/// The sessions, and the rules by which every run plays them.
pub(super) struct Plan<'a> {
    args: &'a Args,
    sessions: Arc<[Session]>,
    rules: Rules,
}

impl<'a> Plan<'a> {
    pub fn new(args: &'a Args) -> anyhow::Result<Self> {
        let rules = rules(args)?;
        let sessions = match &args.agents.sessions {
            Some(path) => sessions::read(path)?,
            None => sessions::builtin(args.load.seed),
        };
        rules
            .check(&sessions)
            .context("raise --max-prompt-tokens, or shorten the prompts with --length-scale")?;
        Ok(Self { args, sessions: sessions.into(), rules })
    }

    pub fn settings(&self) -> Settings {
        let file = self.args.agents.sessions.as_deref().and_then(Path::file_name);
        Settings {
            workload: file.map_or("sessions".into(), |name| name.to_string_lossy().into_owned()),
            arrivals: "closed-loop".into(),
            duration_s: Some(self.rules.duration.as_secs_f64()),
            patience: None,
            warm_up: self.rules.warm_up.div_duration_f64(self.rules.duration),
            length_scale: Some(self.rules.scale),
            max_pause_s: Some(self.rules.max_pause.as_secs_f64()),
            ..self.args.settings()
        }
    }

    /// Each repeat draws other sessions, but the same ones every time the command is run.
    pub async fn run(
        &self,
        sender: &Arc<Sender>,
        users: u32,
        repeat: u32,
        title: &str,
    ) -> anyhow::Result<Run> {
        let seed = self.args.load.seed.wrapping_add(repeat.into());
        let count = users as usize;
        let users = (0..count).map(|index| User::new(self.sessions.clone(), index, count, seed, &self.rules));
        let recording = runner::run(sender, users, &self.rules, sender.speed, title).await?;
        Ok(measure::measure(&recording, &self.rules, &sender.yardstick, self.args.output.hourly_price()))
    }
}

fn rules(args: &Args) -> anyhow::Result<Rules> {
    let mut rules = Rules::default();
    if let Some(duration) = args.load.duration {
        ensure!(
            !duration.is_zero() && duration <= LONGEST_RUN,
            "--duration must be above zero and at most 30 days"
        );
        rules = rules.lasting(duration);
    }
    if let Some(share) = args.targets.warm_up {
        rules = rules.warming_up_for(rules.duration.mul_f64(share));
    }
    rules.max_pause = args.agents.max_pause.unwrap_or(rules.max_pause);
    rules.scale = args.agents.length_scale.unwrap_or(rules.scale);
    // The flags limit what is sent, and the rules limit what was recorded.
    let recorded = |sent: u32| (f64::from(sent) / rules.scale) as u32;
    Ok(Rules {
        max_prompt_tokens: args.load.max_prompt_tokens.map_or(rules.max_prompt_tokens, recorded),
        max_output_tokens: args.load.max_output_tokens.map_or(rules.max_output_tokens, recorded),
        ..rules
    })
}
