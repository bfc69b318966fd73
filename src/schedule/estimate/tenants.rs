//! What is learned of each tenant's requests for each model, so that one tenant's text or answers say
//! nothing of another's.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::averages::{Ratio, believable_text_tokens};
use super::prefill::PrefillModel;
use crate::schedule::tuning::*;
use crate::schedule::{Job, Prompt, blend};

#[derive(Debug, Default)]
pub(in crate::schedule) struct TenantEstimates {
    /// By tenant and model. At most [`MAX_ENTRIES`]; the half that was used longest ago makes room.
    entries: FxHashMap<(u64, u64), TenantEstimate>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(in crate::schedule) struct TenantEstimate {
    /// Bytes of text to their tokens, and the other tokens to the parts that are not text.
    text: Ratio,
    media: Ratio,
    /// Some request with media has been answered.
    pub knows_media: bool,
    /// For each sequence.
    output_tokens: f64,
    /// From its own first tokens alone, on all workers. It is kept only while others teach the pool too.
    pub prefill: PrefillModel,
    used_at: f64,
}

/// About 2 MiB.
const MAX_ENTRIES: usize = 4096;

impl TenantEstimates {
    pub fn get(&self, job: &Job) -> Option<&TenantEstimate> {
        self.entries.get(&(job.tenant, job.model))
    }

    /// `usual` is the pool's bytes per token.
    pub fn entry(&mut self, now: f64, job: &Job, usual: f64) -> &mut TenantEstimate {
        if self.entries.len() >= MAX_ENTRIES && self.get(job).is_none() {
            let mut times: Vec<_> = self.entries.values().map(|entry| entry.used_at).collect();
            let (_, &mut median, _) = times.select_nth_unstable_by(MAX_ENTRIES / 2, f64::total_cmp);
            self.entries.retain(|_, entry| entry.used_at > median);
        }
        let entry = self.entries.entry((job.tenant, job.model)).or_insert_with(|| TenantEstimate::new(usual));
        entry.used_at = now;
        entry
    }

    /// By tenant and model.
    pub fn save(&self) -> Vec<((u64, u64), TenantEstimate)> {
        self.entries.iter().map(|(key, entry)| (*key, entry.clone())).collect()
    }

    /// `shift` takes a saved time to this process's clock.
    pub fn restore(&mut self, saved: Vec<((u64, u64), TenantEstimate)>, shift: f64) {
        for (key, mut entry) in saved.into_iter().take(MAX_ENTRIES.saturating_sub(self.entries.len())) {
            entry.used_at += shift;
            entry.prefill.sampled_at += shift;
            self.entries.insert(key, entry);
        }
    }

    pub fn expected_output(&self, job: &Job) -> f64 {
        let usual = self.get(job).map_or(FIRST_OUTPUT_TOKENS, |entry| entry.output_tokens);
        job.max_output.map_or(usual, |most| usual.min(f64::from(most))) * f64::from(job.sequences())
    }
}

impl TenantEstimate {
    /// Others' denser text must not get a newcomer refused, so only so much of it is presumed.
    fn new(usual: f64) -> Self {
        Self {
            text: Ratio::presuming(TELLING_BYTES, usual.max(LEAST_PRESUMED_BYTES_PER_TOKEN)),
            media: Ratio::presuming(1.0, FIRST_MEDIA_TOKENS),
            knows_media: false,
            output_tokens: FIRST_OUTPUT_TOKENS,
            prefill: PrefillModel::default(),
            used_at: 0.0,
        }
    }

    /// Tells a prompt how many tokens it is likely to have.
    pub fn measure(&self, prompt: &mut Prompt) {
        prompt.set_tokens(self.text.value(), self.media.value());
    }

    pub fn learn_prompt(&mut self, prompt: &Prompt, tokens: f64) {
        if prompt.media() > 0 {
            let beyond_text = tokens - prompt.text_bytes() as f64 / self.text.value();
            self.media.add(beyond_text.max(0.0), f64::from(prompt.media()));
        } else if believable_text_tokens(prompt, tokens) {
            self.text.add(prompt.bytes() as f64, tokens);
        }
    }

    pub fn learn_output(&mut self, tokens: f64) {
        blend(&mut self.output_tokens, tokens, USUAL_MEMORY);
    }
}

/// Who has lately taught one worker its speed. While several tenants do, each gets its turn to surprise it.
#[derive(Debug, Default)]
pub(in crate::schedule) struct Teachers {
    /// The latest [`MAX_TEACHERS`].
    recent: Vec<Teacher>,
}

#[derive(Debug)]
struct Teacher {
    tenant: u64,
    at: f64,
    /// The surprises that it may still bring.
    credit: f64,
}

const MAX_TEACHERS: usize = 8;

impl Teachers {
    /// Whether any other tenant's requests are in what the worker has learned lately.
    pub fn has_other(&self, tenant: u64) -> bool {
        self.recent.iter().any(|teacher| teacher.tenant != tenant)
    }

    /// Whether no few tenants can have skewed it.
    pub fn are_many(&self) -> bool {
        self.recent.len() >= MAX_TEACHERS / 2
    }

    /// Notes a sample, and says whether to learn from it. A replica that has really changed surprises everyone.
    pub fn accept(&mut self, now: f64, tenant: u64, is_surprise: bool) -> bool {
        let own = self.recent.iter().position(|teacher| teacher.tenant == tenant);
        let mut credit = own.map_or(1.0, |at| self.recent.remove(at).credit);
        self.recent.retain(|teacher| now - teacher.at < TENANT_ACTIVE_FOR);
        self.recent.truncate(MAX_TEACHERS - 1);
        // After a surprise, more of the same would be none, so nothing of the tenant's counts until its next turn.
        let is_accepted = credit >= 1.0 || self.recent.is_empty();
        let others = self.recent.len() as f64;
        for other in &mut self.recent {
            other.credit = (other.credit + 1.0 / others).min(1.0);
        }
        if is_surprise && is_accepted {
            credit = 0.0;
        }
        self.recent.insert(0, Teacher { tenant, at: now, credit });
        is_accepted
    }
}
