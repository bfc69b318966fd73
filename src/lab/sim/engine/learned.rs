//! A hardware profile that a gateway has learned, as an engine to simulate.

use std::ffi::OsStr;
use std::path::Path;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, TypedValueParser};
use clap::error::ErrorKind;

use super::{Cost, Profile, Spec};
use crate::input::json;
use crate::lab::workload::file::{check_format, read_text};
use crate::schedule::{HardwareProfile, ProfileFile};

/// No real step takes this many seconds, and sums of longer ones could overflow a clock.
const LONGEST_COST: f64 = 600.0;

impl Profile {
    /// Reads a learned profile, however its file was saved. An error names the file.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let profile = read_text(path).and_then(|text| Self::parse(&text));
        profile.with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        check_format(text, ProfileFile::FORMAT, ProfileFile::VERSION)?;
        // Not as a `ProfileFile`, whose flattening would lose the key and the line of an error.
        let profile: HardwareProfile = json::object(text)?;
        let HardwareProfile { prefill, decode, .. } = profile;
        for (name, seconds) in [
            ("prefill.step", prefill.step),
            ("prefill.token", prefill.token),
            ("prefill.position", prefill.position),
            ("decode.step", decode.step),
            ("decode.sequence", decode.sequence),
            ("decode.context_token", decode.context_token),
            ("decode.batch_doubling", decode.batch_doubling),
        ] {
            ensure!(
                (0.0..=LONGEST_COST).contains(&seconds),
                "{name} must be from 0 to {LONGEST_COST} seconds, not {seconds}"
            );
        }
        ensure!(prefill.samples > 0, "it rests on no prefill samples; send the gateway some traffic first");
        ensure!(decode.samples > 0, "it rests on no decode samples; send the gateway some streams first");
        ensure!(prefill.chunk_tokens > 0, "prefill.chunk_tokens must be at least 1");
        ensure!(profile.cache_tokens != Some(0), "cache_tokens must be at least 1, or null");
        ensure!(profile.sequence_cap != Some(0), "sequence_cap must be at least 1, or null");
        Ok(Self::Learned(profile))
    }
}

/// What the profile does not know is as on the reference engine.
pub(super) fn spec(profile: &HardwareProfile) -> Spec {
    let HardwareProfile { prefill, decode, .. } = profile;
    let usual = Spec::default();
    let cost = Cost {
        step: decode.step,
        prefill_step: prefill.step,
        batch_doubling: decode.batch_doubling,
        sequence: decode.sequence,
        context_token: decode.context_token,
        prefill_token: prefill.token,
        prefill_position: prefill.position,
        ..usual.cost
    };
    let seen_tokens = u32::try_from(decode.largest_context_tokens).unwrap_or(u32::MAX);
    let sequences = profile.sequence_cap.map(|cap| cap as usize);
    Spec {
        cost,
        chunk_tokens: prefill.chunk_tokens,
        cache_tokens: profile.cache_tokens.unwrap_or(usual.cache_tokens.max(seen_tokens)),
        host_tokens: profile.host_tokens.unwrap_or(0),
        max_sequences: sequences.unwrap_or(usual.max_sequences.max(decode.largest_batch as usize)),
        ..usual
    }
}

/// Parses `--profile`: a built-in name, or else a file.
#[derive(Clone)]
pub struct NameOrFile;

impl TypedValueParser for NameOrFile {
    type Value = Profile;

    fn parse_ref(
        &self,
        command: &clap::Command,
        arg: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Profile, clap::Error> {
        let named = clap::builder::EnumValueParser::new().parse_ref(command, arg, value);
        let path = Path::new(value);
        let looks_like_file = path.is_file() || value.to_string_lossy().contains(['.', '/']);
        if named.is_ok() || !looks_like_file {
            return named;
        }
        Profile::read(path).map_err(|error| {
            clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).with_cmd(command)
        })
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(Profile::value_variants().iter().filter_map(Profile::to_possible_value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROFILE: &str = r#"{"format": "hopwise-profile", "version": 1, "replicas": 2, "ranks": 1,
        "prefill": {"step": 0.01, "token": 1e-4, "position": 0, "chunk_tokens": 1000, "samples": 9, "longest_prompt_tokens": 9},
        "decode": {"step": 0.02, "sequence": 0, "context_token": 0, "samples": 7, "largest_batch": 300, "largest_context_tokens": 9},
        "cache_tokens": 5000, "sequence_cap": null}"#;

    #[test]
    fn a_file_from_windows_becomes_an_engine() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("\u{feff}{}", PROFILE.replace('\n', "\r\n"))).unwrap();
        let spec =
            NameOrFile.parse_ref(&clap::Command::new("x"), None, file.path().as_os_str()).unwrap().spec();
        assert_eq!((spec.cache_tokens, spec.max_sequences, spec.cost.step), (5000, 300, 0.02));
        assert!((spec.cold_prefill(2000).as_secs_f64() - 0.22).abs() < 1e-6);
    }

    #[test]
    fn a_bad_profile_says_what_is_wrong() {
        for (from, to, problem) in [
            (r#""version": 1"#, r#""version": 2"#, "newer hopwise"),
            ("hopwise-profile", "hopwise-trace", "not a hopwise-profile"),
            ("1e-4", "-1", "prefill.token must be"),
            (r#""samples": 7"#, r#""samples": 0"#, "no decode samples"),
            (r#""token": 1e-4,"#, "", "line 2: prefill: missing key `token`"),
            ("300", "-3", "line 3: decode.largest_batch: expected a whole number from 0 to 4294967295"),
        ] {
            let error = Profile::parse(&PROFILE.replace(from, to)).unwrap_err().to_string();
            assert!(error.contains(problem), "{error}");
        }
    }
}
