//! The layers that docs/architecture.md describes.

use std::path::{Path, PathBuf};

const LAYERS: [&[&str]; 7] = [
    &["engine"],
    &["schedule", "api", "config"],
    &["upstream", "process"],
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
    assert_eq!(folders.count(), LAYERS.concat().len() - 1, "every module has a layer");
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
