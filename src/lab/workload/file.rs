//! A data file as text, however it was saved.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use flate2::bufread::MultiGzDecoder;

use crate::input::{hint, json};

/// A file is held in memory while it is parsed. One that unpacks to more than this is refused.
const MAX_BYTES: u64 = 512 << 20;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];

/// Reads a file, gzipped or not. A byte order mark decides the encoding, which is otherwise UTF-8.
pub fn read_text(path: &Path) -> anyhow::Result<String> {
    let mut file = BufReader::new(File::open(path)?);
    let mut bytes = Vec::new();
    if file.fill_buf()?.starts_with(&GZIP_MAGIC) {
        let mut unpacked = MultiGzDecoder::new(file).take(MAX_BYTES + 1);
        unpacked.read_to_end(&mut bytes).context("its gzip data is damaged or cut short")?;
    } else {
        file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    }
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it holds more than {} MiB of text", MAX_BYTES >> 20);
    let (text, _, _) = encoding_rs::UTF_8.decode(&bytes);
    // Joining files leaves byte order marks in the middle too.
    Ok(text.replace('\u{feff}', ""))
}

/// Checks that a text opens with a JSON object which names this format, in a version that can be read.
pub fn check_format(text: &str, format: &str, newest: u32) -> anyhow::Result<()> {
    ensure!(!text.trim().is_empty(), "it is empty");
    let first: serde_json::Value = json::first_object(text)?;
    let named = first["format"].as_str().with_context(|| format!("it is not a {format} file"))?;
    ensure!(named == format, "it is a {named:.40} file, not a {format} file{}", hint(named));
    let version = first["version"].as_u64().context("it has no version")?;
    ensure!(
        version <= newest.into(),
        "it has version {version} of its format, from a newer hopwise; this one reads up to version {newest}"
    );
    Ok(())
}
