//! The query string that goes on to a replica.

use crate::engine::ADAPTER_FIELDS;
use crate::tenant::Tenant;

/// With its `?`, or empty. Go's servers read a form's fields from the query first, so a tenant's loses the pairs
/// that could name other weights than were authorised. Their names are added to `removed`.
pub fn forwarded(query: Option<&str>, tenant: &Tenant, removed: &mut Vec<String>) -> String {
    let Some(query) = query else { return String::new() };
    let adapters = if tenant.config.models.is_some() { ADAPTER_FIELDS } else { &[] };
    let mut kept = Vec::new();
    for pair in query.split('&') {
        let mut forbidden = ["model"].iter().filter(|_| !tenant.anonymous).chain(adapters);
        match forbidden.find(|name| sets(pair, name)) {
            Some(name) => removed.push((*name).to_owned()),
            None => kept.push(pair),
        }
    }
    if kept.is_empty() { String::new() } else { format!("?{}", kept.join("&")) }
}

/// Older parsers split at `;` as well.
fn sets(pair: &str, name: &str) -> bool {
    pair.split(';').any(|pair| {
        let key = pair.split('=').next().unwrap_or_default();
        percent_encoding::percent_decode_str(key).decode_utf8_lossy().eq_ignore_ascii_case(name)
    })
}
