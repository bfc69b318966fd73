//! What a replica serves, read from its model list.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::engine::{DIALECTS, Dialect};

/// What a replica says of itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub dialect: &'static Dialect,
    /// `None` if it would not say.
    pub models: Option<Vec<Model>>,
    pub context_tokens: Option<u32>,
    pub slots: Option<u32>,
}

/// Every name of one model. The first is the one that it is listed under.
pub type Names = Arc<[Arc<str>]>;

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub names: Names,
    /// Its entry in `/v1/models`.
    pub entry: Arc<Value>,
}

/// Models of one replica beyond this are ignored.
const MAX_MODELS: usize = 4096;
const MAX_ALIASES: usize = 16;

/// The keys of a model's entry that are passed on. Others may show paths on the replica's disk.
const PUBLIC_KEYS: [&str; 6] = ["created", "owned_by", "parent", "max_model_len", "context_window", "meta"];

impl Profile {
    pub(super) fn unlisted(dialect: &'static Dialect) -> Self {
        Self { dialect, models: None, context_tokens: None, slots: None }
    }

    /// The engine that a `/v1/models` answer gives away.
    pub(super) fn recognise(list: &Value) -> Option<&'static Dialect> {
        let owner = list["data"][0]["owned_by"].as_str()?;
        DIALECTS.iter().find(|dialect| dialect.owned_by == Some(owner))
    }

    /// Reads a `/v1/models` answer. If that makes no sense, the models stay unknown.
    pub(super) fn from_list(list: &Value, dialect: &'static Dialect) -> Self {
        let entries = match list.get("data") {
            Some(Value::Array(entries)) => &entries[..entries.len().min(MAX_MODELS)],
            // Ollama's way to say that it has none.
            Some(Value::Null) if list["object"] == "list" => &[],
            _ => return Self::unlisted(dialect),
        };
        let mut taken = BTreeSet::new();
        let mut listed = Vec::new();
        for entry in entries {
            if let Some(id) = entry["id"].as_str().filter(|id| is_name(id))
                && taken.insert(Arc::<str>::from(id))
            {
                listed.push((id, entry));
            }
        }
        let mut models = Vec::new();
        for &(id, entry) in &listed {
            let others = other_names(id, entry, dialect).filter(|name| taken.insert(name.clone()));
            let names = [id.into()].into_iter().chain(others).collect();
            models.push(Model { names, entry: Arc::new(public_entry(id, entry, dialect)) });
        }
        let context_tokens = listed.iter().filter_map(|(_, entry)| context_tokens(entry)).max();
        let models = Some(models).filter(|models| entries.is_empty() || !models.is_empty());
        Self { dialect, models, context_tokens, slots: None }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().flatten().flat_map(|model| model.names.iter().map(|name| &**name))
    }

    pub fn serves(&self, model: &str) -> bool {
        self.models.is_none() || self.names().any(|name| name == model)
    }
}

fn is_name(text: &str) -> bool {
    (1..=256).contains(&text.len())
}

fn other_names<'a>(id: &'a str, entry: &'a Value, dialect: &Dialect) -> impl Iterator<Item = Arc<str>> {
    let aliases =
        entry["aliases"].as_array().into_iter().flatten().take(MAX_ALIASES).filter_map(Value::as_str);
    let untagged = dialect.default_tag.and_then(|tag| id.strip_suffix(tag));
    let joined =
        entry["parent"].as_str().filter(|_| dialect.joins_adapters).map(|base| format!("{base}:{id}"));
    aliases.chain(untagged).map(Arc::from).chain(joined.map(Arc::from)).filter(|name| is_name(name))
}

fn public_entry(id: &str, entry: &Value, dialect: &Dialect) -> Value {
    let mut public = json!({"id": id, "object": "model", "created": 0, "owned_by": dialect.name});
    for key in PUBLIC_KEYS {
        if !entry[key].is_null() && entry[key].to_string().len() < 1024 {
            public[key] = entry[key].clone();
        }
    }
    public
}

fn context_tokens(entry: &Value) -> Option<u32> {
    let lengths = [&entry["max_model_len"], &entry["meta"]["n_ctx"], &entry["context_window"]];
    u32::try_from(lengths.into_iter().find_map(Value::as_u64)?).ok().filter(|length| *length > 0)
}
