//! The provider's public keys on disk, for a gateway that starts while the provider is down.

use std::io;
use std::path::Path;

use http::Uri;
use serde::{Deserialize, Serialize};

use crate::config::Jwks;

const FILE: &str = "identity-keys.json";
const VERSION: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Saved {
    version: u32,
    /// Keys from one URL say nothing about another's.
    url: String,
    jwks: String,
}

/// `None` if there are none that can be used. The next fetch then replaces the file.
pub(super) fn read(folder: &Path, url: &Uri) -> Option<Jwks> {
    let saved: Saved = serde_json::from_slice(&std::fs::read(folder.join(FILE)).ok()?).ok()?;
    Jwks::parse(&saved.jwks).ok().filter(|_| saved.version == VERSION && saved.url == url.to_string())
}

pub(super) fn write(folder: &Path, url: &Uri, jwks: String) -> io::Result<()> {
    let bytes = serde_json::to_vec(&Saved { version: VERSION, url: url.to_string(), jwks })?;
    // Two processes share the folder during an upgrade.
    let draft = folder.join(format!("{FILE}.{:x}", fastrand::u64(..)));
    std::fs::create_dir_all(folder)?;
    let written = std::fs::write(&draft, bytes).and_then(|()| std::fs::rename(&draft, folder.join(FILE)));
    if written.is_err() {
        let _ = std::fs::remove_file(&draft);
    }
    written
}
