//! The layers that docs/architecture.md describes.

use std::path::{Path, PathBuf};

const LAYERS: [&[&str]; 7] = [
    &["engine", "input"],
    &["schedule", "api", "config"],
    &["upstream", "process", "ledger"],
    &["observe", "store"],
    &["fleet", "tenant", "cache"],
    &["proxy", "admin", "lab"],
    &["cli"],
];

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

#[test]
fn a_module_imports_only_from_the_layers_below_its_own() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let folders = source.read_dir().unwrap().filter(|entry| entry.as_ref().unwrap().path().is_dir());
    assert_eq!(folders.count(), LAYERS.concat().len(), "every module has a layer");
    for (height, layer) in LAYERS.iter().enumerate() {
        for module in *layer {
            let allowed = [LAYERS[..height].concat(), vec![module]].concat();
            for path in files(&source.join(module)).iter().filter(|path| path.extension().unwrap() == "rs") {
                for rest in std::fs::read_to_string(path).unwrap().split("crate::").skip(1) {
                    let names = match rest.strip_prefix('{') {
                        Some(list) => list.split('}').next().unwrap().split(',').map(str::trim).collect(),
                        None => vec![rest.split(|c: char| !c.is_alphanumeric()).next().unwrap()],
                    };
                    assert!(
                        names.iter().all(|name| allowed.contains(name)),
                        "{} imports {names:?}",
                        path.display()
                    );
                }
            }
        }
    }
}

/// The other files of `proxy` that the one at `path` names in its `use` lines.
fn imports(proxy: &Path, path: &Path) -> Vec<PathBuf> {
    let text = std::fs::read_to_string(path).unwrap();
    let code = text.split("#[cfg(test)]").next().unwrap();
    let folder = path.parent().unwrap();
    let is_folder = path.ends_with("mod.rs");
    let mut found = Vec::new();
    for line in code.split(';').filter_map(|statement| statement.rsplit_once("use ")).map(|(_, line)| line) {
        let (base, rest) = match (line.strip_prefix("crate::proxy::"), line.strip_prefix("super::")) {
            (Some(rest), _) => (proxy, rest),
            (_, Some(rest)) => (folder, rest),
            _ if is_folder => (folder, line),
            _ => continue,
        };
        let mut base = base.to_owned();
        let known = found.len();
        for name in rest.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|name| !name.is_empty()) {
            if base.join(name).is_dir() {
                base.push(name);
            } else if base.join(name).with_extension("rs").is_file() {
                found.push(base.join(name).with_extension("rs"));
            } else if base != folder && found.len() == known && name.starts_with(char::is_uppercase) {
                found.push(base.join("mod.rs"));
            }
        }
    }
    found
}

#[test]
fn the_files_of_the_request_path_import_each_other_in_no_circle() {
    let proxy = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/proxy");
    let mut left: Vec<_> = files(&proxy).into_iter().map(|path| (imports(&proxy, &path), path)).collect();
    assert!(left.iter().any(|(imports, path)| path.ends_with("pipeline.rs") && imports.len() > 5));
    // Files that import none of those left are taken away in turn. Only a circle can stop that.
    while !left.is_empty() {
        let is_left = |file: &PathBuf| left.iter().any(|(_, path)| path == file);
        let leaf = left.iter().position(|(imports, _)| !imports.iter().any(is_left));
        left.swap_remove(leaf.unwrap_or_else(|| panic!("there is a circle among {left:#?}")));
    }
}
