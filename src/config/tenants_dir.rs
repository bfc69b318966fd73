//! Tenants that are defined in the files of `server.tenants_dir`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::problem::Problem;
use super::{Config, ConfigError, Tenant};

/// A file that was read, kept so that a later check can point at its line.
pub(super) struct TenantFile {
    pub path: PathBuf,
    pub text: String,
    tenants: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    #[serde(default)]
    tenants: BTreeMap<String, Tenant>,
}

/// The folder's TOML files, in order. Editors' and Kubernetes' own files are hidden, or end otherwise.
pub(super) fn list(folder: &Path) -> Result<Vec<PathBuf>, Problem> {
    let unreadable =
        |error| Problem::at("server.tenants_dir", format!("cannot read {}: {error}", folder.display()));
    let mut paths = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".toml") && !name.starts_with(['.', '#', '~']) && !entry.path().is_dir() {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

/// Adds the tenants of each file to `config`, which was read from `main`.
pub(super) fn merge(
    config: &mut Config,
    main: &Path,
    paths: Vec<PathBuf>,
) -> Result<Vec<TenantFile>, ConfigError> {
    let mut files: Vec<TenantFile> = Vec::new();
    for path in paths {
        let text = super::read(&path)?.trim_start_matches('\u{feff}').to_owned();
        let contents: Contents =
            toml::from_str(&text).map_err(|error| misread(&error, &text).locate(&text, &path))?;
        let names = contents.tenants.keys().cloned().collect();
        for (name, mut tenant) in contents.tenants {
            if config.tenants.contains_key(&name) {
                let other = files.iter().find(|file| file.tenants.contains(&name));
                let message =
                    format!("is also defined in {}", other.map_or(main, |file| &file.path).display());
                return Err(Problem::at(format!("tenants.{name}"), message).locate(&text, &path));
            }
            tenant.folder = path.parent().map(Path::to_owned);
            config.tenants.insert(name, tenant);
        }
        files.push(TenantFile { path, text, tenants: names });
    }
    Ok(files)
}

fn misread(error: &toml::de::Error, text: &str) -> Problem {
    let table = text.parse::<toml::Table>().unwrap_or_default();
    match table.keys().find(|key| *key != "tenants") {
        Some(key) => Problem::at(key, "a file in server.tenants_dir holds only [tenants.NAME] tables"),
        None => Problem::from_toml(error, text),
    }
}

/// The file that defines the tenant that `problem` is about. Names may have dots, so the longest one wins.
pub(super) fn source<'a>(files: &'a [TenantFile], problem: &Problem) -> Option<&'a TenantFile> {
    let tenants = files.iter().flat_map(|file| file.tenants.iter().map(move |name| (name, file)));
    let concerned = tenants.filter(|(name, _)| problem.is_under(&format!("tenants.{name}")));
    concerned.max_by_key(|(name, _)| name.len()).map(|(_, file)| file)
}
