//! The files that a long command will write, checked before it starts.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

/// Fails if an output cannot be written, or would replace an input or another output. No file is changed.
pub fn check<'a>(
    outputs: impl IntoIterator<Item = &'a PathBuf>,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> anyhow::Result<()> {
    let mut taken: Vec<_> = inputs.into_iter().filter_map(|path| path.canonicalize().ok()).collect();
    for path in outputs {
        let real = writable(path).with_context(|| format!("cannot write {}", path.display()))?;
        // A device or a pipe loses nothing.
        let is_file = real.is_file() || !real.exists();
        ensure!(!is_file || !taken.contains(&real), "{} is named twice; choose another file", path.display());
        taken.push(real);
    }
    Ok(())
}

/// The one name of a file, whatever links lead to it.
fn writable(path: &Path) -> std::io::Result<PathBuf> {
    let existed = path.symlink_metadata().is_ok();
    std::fs::File::options().append(true).create(true).open(path)?;
    let real = path.canonicalize().unwrap_or_else(|_| path.into());
    if !existed {
        std::fs::remove_file(path)?;
    }
    Ok(real)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_output_replaces_an_input_or_another_under_any_name() {
        let folder = tempfile::tempdir().unwrap();
        let [input, link, new, dotted] = ["in", "link", "new", "./new"].map(|name| folder.path().join(name));
        std::fs::write(&input, "kept").unwrap();
        std::os::unix::fs::symlink(&input, &link).unwrap();
        assert!(check([&link], [&input]).is_err() && check([&new, &dotted], []).is_err());
        assert!(check([&new, &"/dev/null".into(), &"/dev/null".into()], [&input]).is_ok());
        assert!(!new.exists() && std::fs::read(input).unwrap() == b"kept");
    }
}
