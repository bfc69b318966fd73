//! A replica's `/v1/models` answer, read once and shared by all replicas that list the same.

use std::borrow::Cow;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};
use xxhash_rust::xxh3::{Xxh3, xxh3_128_with_seed};

use super::model_key;
use crate::api::json::{Json, Reader};
use crate::engine::Dialect;
use crate::schedule::Models;

#[derive(Debug)]
pub struct ModelList {
    pub models: Vec<Model>,
    pub context_tokens: Option<u32>,
    /// As the scheduler knows them.
    pub(super) keys: Models,
    names: FxHashSet<Arc<str>>,
}

/// Every name of one model. The first is the one that it is listed under.
pub type Names = Arc<[Arc<str>]>;

#[derive(Clone, Debug)]
pub struct Model {
    pub names: Names,
    /// What of its entry is passed on, as a JSON object.
    details: Arc<str>,
}

/// The lists of one pool's replicas.
#[derive(Default)]
pub(super) struct ModelLists {
    /// By a hash of the answer's bytes. It is emptied at [`MAX_ANSWERS`].
    by_answer: Mutex<FxHashMap<u128, Weak<ModelList>>>,
    /// By a hash of what is read from them, since engines put the time of the answer into every entry.
    by_content: Mutex<FxHashMap<u128, Weak<ModelList>>>,
}

/// One entry of an answer.
#[derive(Default)]
pub(super) struct Entry<'a> {
    pub id: Option<Cow<'a, str>>,
    aliases: Option<Json<'a>>,
    /// For each of [`PUBLIC_KEYS`].
    public: [Option<Json<'a>>; 6],
}

/// Models of one replica beyond this are ignored.
const MAX_MODELS: usize = 4096;
const MAX_ALIASES: usize = 16;
const MAX_DETAIL_BYTES: usize = 1024;

/// About 100 KB.
const MAX_ANSWERS: usize = 4096;

/// The keys of a model's entry that are passed on. Others may show paths on the replica's disk.
const PUBLIC_KEYS: [&str; 6] = ["created", "owned_by", "parent", "max_model_len", "context_window", "meta"];

impl ModelLists {
    /// `None` if the answer makes no sense. Equal lists are the same list for as long as one is held.
    pub fn read(&self, answer: &[u8], dialect: &Dialect) -> Option<Arc<ModelList>> {
        let seed = model_key(dialect.name);
        let answer_hash = xxh3_128_with_seed(answer, seed);
        if let Some(list) = self.by_answer.lock().get(&answer_hash).and_then(Weak::upgrade) {
            return Some(list);
        }
        let entries = read_entries(answer)?;
        let content_hash = hash(&entries, seed);
        let known = self.by_content.lock().get(&content_hash).and_then(Weak::upgrade);
        let list = known.unwrap_or_else(|| {
            let built = Arc::new(ModelList::new(&entries, dialect));
            let mut by_content = self.by_content.lock();
            by_content.retain(|_, list| list.strong_count() > 0);
            // Another replica's may have been built meanwhile.
            by_content.entry(content_hash).or_insert(Arc::downgrade(&built)).upgrade().unwrap_or(built)
        });
        if list.models.is_empty() && !entries.is_empty() {
            return None;
        }
        let mut by_answer = self.by_answer.lock();
        if by_answer.len() >= MAX_ANSWERS {
            by_answer.clear();
        }
        by_answer.insert(answer_hash, Arc::downgrade(&list));
        Some(list)
    }
}

impl ModelList {
    pub(super) fn empty() -> Self {
        Self::new(&[], &crate::engine::GENERIC)
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.models.iter().flat_map(|model| model.names.iter())
    }

    fn new(entries: &[Entry], dialect: &Dialect) -> Self {
        let mut names = FxHashSet::default();
        let mut listed = Vec::new();
        for entry in entries {
            if let Some(id) = entry.id.as_deref().filter(|id| is_name(id)).map(Arc::<str>::from)
                && names.insert(id.clone())
            {
                listed.push((id, entry));
            }
        }
        let mut models = Vec::new();
        for (id, entry) in &listed {
            let others = entry.other_names(id, dialect).into_iter().filter(|name| names.insert(name.clone()));
            let names = [id.clone()].into_iter().chain(others).collect();
            models.push(Model { names, details: entry.details(dialect).into() });
        }
        let mut keys: Vec<_> =
            models.iter().flat_map(|model| model.names.iter()).map(|name| model_key(name)).collect();
        if keys.is_empty() {
            // To the scheduler, no keys mean any model.
            keys.push(0);
        }
        let context_tokens = listed.iter().filter_map(|(_, entry)| entry.context_tokens()).max();
        Self { models, context_tokens, keys: keys.into(), names }
    }
}

impl Model {
    /// One that only the config tells of.
    pub(super) fn named(name: &str) -> Self {
        Self { names: [name.into()].into(), details: r#"{"owned_by":"hopwise"}"#.into() }
    }

    /// Its entry in the gateway's `/v1/models`, under the name `id`.
    pub(super) fn entry(&self, id: &str) -> Value {
        let mut entry = json!({"id": id, "object": "model", "created": 0});
        if let (Some(entry), Ok(Value::Object(details))) =
            (entry.as_object_mut(), serde_json::from_str(&self.details))
        {
            entry.extend(details);
        }
        entry
    }
}

impl<'a> Entry<'a> {
    /// The first entry of an answer, at a cost that does not grow with the list.
    pub fn first(answer: &'a [u8]) -> Self {
        let mut first = Self::default();
        let _stopped = Reader::new(answer).object(|reader, key| {
            if key != b"data" {
                return reader.span().map(drop);
            }
            reader.array(|reader| {
                first = Self::read(reader)?;
                reader.error("only one entry is wanted")
            })
        });
        first
    }

    pub fn owner(&self) -> Option<Cow<'a, str>> {
        self.get("owned_by")?.text()
    }

    fn read(reader: &mut Reader<'a>) -> crate::api::json::Result<Self> {
        let mut entry = Self::default();
        if reader.peek() != Some(b'{') {
            return reader.span().map(|_| entry);
        }
        reader.object(|reader, key| {
            let value = reader.value()?.present();
            if key == b"id" {
                entry.id = value.and_then(Json::text);
            } else if key == b"aliases" {
                entry.aliases = value;
            } else if let Some(place) = PUBLIC_KEYS.iter().position(|known| known.as_bytes() == key) {
                entry.public[place] = value;
            }
            Ok(())
        })?;
        Ok(entry)
    }

    fn get(&self, key: &str) -> Option<Json<'a>> {
        self.public[PUBLIC_KEYS.iter().position(|known| *known == key)?]
    }

    fn other_names(&self, id: &str, dialect: &Dialect) -> Vec<Arc<str>> {
        let mut names = Vec::new();
        if let Some(aliases) = self.aliases {
            aliases.items(|alias| names.extend(alias.text().map(Arc::from)));
            names.truncate(MAX_ALIASES);
        }
        names.extend(dialect.default_tag.and_then(|tag| id.strip_suffix(tag)).map(Arc::from));
        if dialect.joins_adapters {
            names.extend(self.get("parent").and_then(Json::text).map(|base| format!("{base}:{id}").into()));
        }
        names.retain(|name| is_name(name));
        names
    }

    fn details(&self, dialect: &Dialect) -> String {
        // A later copy of a key replaces this one.
        let mut details = format!(r#"{{"owned_by":"{}""#, dialect.name);
        for (key, value) in PUBLIC_KEYS.into_iter().zip(self.public) {
            if let Some(value) = value.filter(|value| value.0.len() < MAX_DETAIL_BYTES) {
                details.extend([",\"", key, "\":", &String::from_utf8_lossy(value.0)]);
            }
        }
        details + "}"
    }

    fn context_tokens(&self) -> Option<u32> {
        let in_meta = self.get("meta").and_then(|meta| meta.get("n_ctx"));
        let mut lengths =
            [self.get("max_model_len"), in_meta, self.get("context_window")].into_iter().flatten();
        let length = lengths.find_map(|length| std::str::from_utf8(length.0).ok()?.parse::<u64>().ok())?;
        u32::try_from(length).ok().filter(|length| *length > 0)
    }
}

fn read_entries(answer: &[u8]) -> Option<Vec<Entry<'_>>> {
    let (mut entries, mut is_null, mut is_list) = (None, false, false);
    let read = Reader::new(answer).object(|reader, key| {
        if key == b"data" && reader.peek() == Some(b'[') {
            let entries = entries.insert(Vec::new());
            return reader.array(|reader| {
                entries.extend(Some(Entry::read(reader)?).filter(|_| entries.len() < MAX_MODELS));
                Ok(())
            });
        }
        let value = reader.value()?;
        is_null |= key == b"data" && value.present().is_none();
        is_list |= key == b"object" && value.0 == b"\"list\"";
        Ok(())
    });
    read.ok()?;
    // Ollama's way to say that it has none.
    entries.or((is_null && is_list).then(Vec::new))
}

/// Of all that a list is built from, but for the times of creation.
fn hash(entries: &[Entry], seed: u64) -> u128 {
    let mut hasher = Box::new(Xxh3::with_seed(seed));
    for entry in entries {
        let id = entry.id.as_deref().map(|id| Json(id.as_bytes()));
        for value in [id, entry.aliases].iter().chain(&entry.public[1..]) {
            let bytes = value.map_or(&[][..], |value| value.0);
            hasher.update(&bytes.len().to_le_bytes());
            hasher.update(bytes);
        }
    }
    hasher.digest128()
}

fn is_name(text: &str) -> bool {
    (1..=256).contains(&text.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::GENERIC;

    #[test]
    fn lists_that_differ_only_in_their_times_are_one_list() {
        let lists = ModelLists::default();
        let read = |id: &str, created: u32| {
            let answer = json!({"data": [{"id": id, "created": created, "permission": [{"id": created}]}]});
            lists.read(answer.to_string().as_bytes(), &GENERIC).unwrap()
        };
        let first = read("a", 1);
        assert!(Arc::ptr_eq(&first, &read("a", 1)) && Arc::ptr_eq(&first, &read("a", 2)));
        assert!(read("b", 1).has("b") && !first.has("b"));
        for created in 0..2 * MAX_ANSWERS as u32 {
            read(&created.to_string(), created);
        }
        assert!(lists.by_answer.lock().len() <= MAX_ANSWERS && lists.by_content.lock().len() <= 2);
    }
}
