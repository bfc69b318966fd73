//! Coding agents in a closed loop: each user sends a turn only after the answer to the one before.

mod builtin;
mod parse;
mod rules;
mod user;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};

use super::{Recording, Request};
pub use builtin::builtin;
pub use rules::Rules;
pub use user::{Turn, User};

/// One agent's work on one task, as it was recorded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    /// The tokens that one block id stands for. Never zero.
    block_tokens: u32,
    /// The first prompt opens with this many tokens of tool definitions, which all sessions share.
    tool_tokens: u32,
    turns: Vec<RecordedTurn>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct RecordedTurn {
    /// The time from the end of the last answer to this request.
    pause: Duration,
    prompt_tokens: u32,
    output_tokens: u32,
    /// The ids of the prompt's leading blocks. They mean nothing outside their session.
    blocks: Vec<BlockRun>,
}

/// Blocks with consecutive ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct BlockRun {
    first: u64,
    count: u32,
}

impl Session {
    /// A session of these requests, each after its pause, whose first `common_tokens` other sessions have too.
    pub(super) fn from_requests<'a>(
        turns: impl Iterator<Item = (Duration, &'a Request)>,
        common_tokens: u32,
    ) -> Self {
        const BLOCK_TOKENS: u32 = 64;
        let turn = |(pause, request): (Duration, &Request)| {
            let mut end = 0;
            let mut blocks = Vec::new();
            for segment in &request.prompt {
                let count = (end + segment.tokens) / BLOCK_TOKENS - end / BLOCK_TOKENS;
                blocks.push(BlockRun { first: segment.id, count });
                end += segment.tokens;
            }
            RecordedTurn { pause, prompt_tokens: end, output_tokens: request.output_tokens, blocks }
        };
        Self { block_tokens: BLOCK_TOKENS, tool_tokens: common_tokens, turns: turns.map(turn).collect() }
    }
}

impl RecordedTurn {
    fn block_ids(&self) -> impl Iterator<Item = u64> {
        self.blocks.iter().flat_map(|run| (0..run.count).map(|step| run.first.wrapping_add(step.into())))
    }
}

/// Reads the sessions in a file, or in every JSON file of a folder in order of name. A file holds one
/// session, a list of them, or one after another, and may be gzipped. Sub-agents are left out.
pub fn read(path: &Path) -> anyhow::Result<Vec<Session>> {
    let failed = |path: &Path| format!("cannot read {}", path.display());
    let files =
        if path.is_dir() { json_files(path).with_context(|| failed(path))? } else { vec![path.into()] };
    let mut sessions = Vec::new();
    for file in &files {
        let text = super::file::read_text(file).with_context(|| failed(file))?;
        if Recording::has_header(&text) {
            sessions.extend(Recording::parse(&text).with_context(|| failed(file))?.sessions());
        } else {
            sessions.extend(parse::sessions(&text).with_context(|| failed(file))?);
        }
    }
    sessions.retain(|session| !session.turns.is_empty());
    ensure!(!sessions.is_empty(), "{}: it has no sessions with requests", failed(path));
    Ok(sessions)
}

fn json_files(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        let name = name.trim_end_matches(".gz");
        // Archives made on macOS leave a hidden `._` file beside each real one.
        if !name.starts_with('.') && (name.ends_with(".json") || name.ends_with(".jsonl")) {
            files.push(entry.path());
        }
    }
    ensure!(!files.is_empty(), "the folder has no .json or .jsonl files");
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    const SESSION: &str =
        "{\n\"tool_tokens\": 64,\n\"requests\": [{\"in\": 130, \"out\": 5, \"hash_ids\": [1, 2]}]\n}\n";

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn files_read_the_same_however_they_were_saved() {
        let folder = tempfile::tempdir().unwrap();
        let windows = format!("\u{feff}{}", SESSION.replace('\n', "\r\n"));
        let files = [
            ("plain.json", SESSION.as_bytes().to_vec()),
            ("windows.JSON", windows.as_bytes().to_vec()),
            ("little.json", windows.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            ("big.json", windows.encode_utf16().flat_map(u16::to_be_bytes).collect()),
            ("joined.jsonl.gz", [gzip(windows.as_bytes()), gzip(windows.as_bytes())].concat()),
            ("._plain.json", vec![0, 5, 22]),
            ("LICENSE", b"Apache".to_vec()),
        ];
        for (name, bytes) in files {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        let plain = read(&folder.path().join("plain.json")).unwrap();
        assert_eq!(read(folder.path()).unwrap(), vec![plain[0].clone(); 6]);
    }

    #[test]
    fn an_error_names_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let error = || format!("{:#}", read(folder.path()).unwrap_err());
        assert!(error().contains("no .json or .jsonl files"));
        std::fs::write(folder.path().join("a.json"), "").unwrap();
        assert!(error().contains("no sessions with requests"));
        std::fs::write(folder.path().join("b.jsonl.gz"), &gzip(SESSION.as_bytes())[..30]).unwrap();
        assert!(error().contains("b.jsonl.gz: its gzip data is damaged or cut short"), "{}", error());
    }
}
