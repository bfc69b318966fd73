//! `[pools.NAME.provider]`: how to call a hosted API, which is paid for and is outside the operator's network.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::problem::Problem;
use super::{Pool, Secret};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Provider {
    /// What stands in place of `/v1`.
    pub base_path: Option<String>,
    pub query: BTreeMap<String, Secret>,
    pub headers: BTreeMap<String, Secret>,
    /// The only headers of a client that it gets.
    pub pass_headers: Vec<String>,
    /// Engines' own fields that it understands too.
    pub pass_fields: Vec<String>,
    /// Further fields that it refuses.
    pub drop_fields: Vec<String>,
}

/// The gateway writes these itself, and a second copy could change where a request ends.
#[rustfmt::skip]
const OWN_HEADERS: &[&str] = &[
    "host", "content-length", "content-type", "content-encoding", "accept-encoding", "transfer-encoding", "connection",
    "upgrade", "te", "expect",
];

const CREDENTIALS: &[&str] = &["authorization", "x-api-key", "api-key", "cookie"];

/// Authorisation, output caps and billing rest on these.
const NEEDED_FIELDS: &[&str] = &["model", "stream", "max_completion_tokens", "max_output_tokens"];

/// Checks the provider of the pool at `at`, if it has one, and puts its header names in lower case.
pub(super) fn check(at: &str, pool: &mut Pool) -> Result<(), Problem> {
    let Some(provider) = &mut pool.provider else { return Ok(()) };
    let fault = |key: &str, message: &str| Err(Problem::at(format!("{at}.{key}"), message));
    if !pool.private && pool.models.is_empty() {
        return fault(
            "provider",
            "a provider is not asked what it serves: set `models`, or `private = true`",
        );
    }
    if !pool.prefill.is_empty() || pool.engine.is_some() {
        return fault("provider", "a provider's pool has no `engine` and no `prefill`");
    }
    if let Some(path) = &mut provider.base_path {
        let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"?#{}".contains(&byte);
        if !path.starts_with('/') || !path.bytes().all(is_plain) {
            return fault("provider.base_path", r#"expected a path with no query, such as "/v1beta/openai""#);
        }
        if pool.replicas.iter().any(|url| !url.prefix.is_empty()) {
            return fault("provider.base_path", "is the whole path, so leave the path out of `replicas`");
        }
        path.truncate(path.trim_end_matches('/').len());
    }
    for (name, value) in std::mem::take(&mut provider.headers) {
        let name = name.to_ascii_lowercase();
        if !is_free_header(&name) {
            return fault("provider.headers", &format!("{name:?} is not a header that can be set"));
        }
        let has_key = pool.api_key.is_some() || pool.replicas.iter().any(|url| url.authorization.is_some());
        if name == "authorization" && has_key || provider.headers.contains_key(&name) {
            return fault("provider.headers", &format!("{name:?} would be sent twice"));
        }
        provider.headers.insert(name, value);
    }
    for name in &mut provider.pass_headers {
        name.make_ascii_lowercase();
        if !is_free_header(name)
            || CREDENTIALS.contains(&name.as_str())
            || provider.headers.contains_key(name)
        {
            return fault("provider.pass_headers", &format!("{name:?} cannot be taken from a client"));
        }
    }
    match provider.drop_fields.iter().find(|name| NEEDED_FIELDS.contains(&name.as_str())) {
        Some(name) => fault("provider.drop_fields", &format!("{name:?} must reach the provider")),
        None => Ok(()),
    }
}

fn is_free_header(name: &str) -> bool {
    http::HeaderName::try_from(name).is_ok() && !OWN_HEADERS.contains(&name)
}
