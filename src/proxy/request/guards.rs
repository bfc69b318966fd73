//! The edits that hold a request to its tenant's limits, however it spells its fields.

use crate::api::{ApiError, Code, Edits, Endpoint, Field, Scan, ollama};
use crate::config::Config;
use crate::engine::{ADAPTER_FIELDS, CONTROL_FIELDS};
use crate::tenant::Tenant;

/// The names of the fields that it takes out are added to `removed`.
pub fn edits(
    scan: &Scan,
    tenant: &Tenant,
    config: &Config,
    removed: &mut Vec<String>,
) -> Result<Edits, ApiError> {
    let mut edits = Edits::default();
    if let Some(cap) = tenant.config.max_output_tokens {
        edits.cap_output(scan, cap.get());
        // Engines refuse a minimum above the maximum.
        if scan.get(Field::MinTokens).and_then(|least| least.count()).is_some_and(|least| least > cap.get()) {
            edits.set(Field::MinTokens, cap.to_string());
        }
    }
    if scan.endpoint.is_ollama() {
        let cap = tenant.config.max_output_tokens.map(u32::from);
        let names = ollama::edits(scan, cap, &config.server.allow_fields, &mut edits)?;
        removed.extend(names.into_iter().map(str::to_owned));
    }
    for name in scan.controls() {
        // It is the maximum of llama.cpp's own routes, whose answers would run on without it.
        let is_own_limit = scan.endpoint == Endpoint::Extra && name == "n_predict";
        let is_allowed = is_own_limit || config.server.allow_fields.iter().any(|allowed| allowed == name);
        let picks_model = tenant.config.models.is_some() && ADAPTER_FIELDS.contains(&name);
        let picks_count = !tenant.anonymous && name == "n_cmpl";
        if picks_model || picks_count || !is_allowed && CONTROL_FIELDS.contains(&name) {
            edits.remove(Field::Control(name));
            removed.push(name.to_owned());
        }
    }
    // Some engines take "true" or 1 for true and others for false, and a stream is charged by its usage event.
    if scan.streamed() && scan.get(Field::Stream).is_some_and(|stream| !stream.is_true()) {
        edits.set(Field::Stream, "true");
    }
    if !tenant.anonymous {
        for (field, name) in [(Field::Choices, "n"), (Field::BestOf, "best_of")] {
            // Python reads "6_4" as 64, for one.
            if scan.get(field).is_some_and(|value| value.count().is_none()) {
                return Err(
                    Code::InvalidRequest.because(format!("`{name}` must be a whole number, such as 1."))
                );
            }
        }
    }
    Ok(edits)
}
