//! Which pool a request goes to, and the way back to a stored response.

use std::cell::LazyCell;

use xxhash_rust::xxh3::Xxh3;

use crate::api::{ApiError, Code, Field, PromptSink, Scan};
use crate::fleet::{Destination, Fleet};
use crate::tenant::Tenant;

pub fn destination(
    scan: &Scan,
    model: &str,
    tenant: &Tenant,
    fleet: &Fleet,
) -> Result<Destination, ApiError> {
    let conversation = LazyCell::new(|| {
        let mut hasher = Box::new(Xxh3::with_seed(tenant.id));
        scan.opening(&mut *hasher);
        hasher.digest()
    });
    let route = fleet
        .route(model, &|| *conversation)
        .ok_or_else(|| fleet.no_route(model, tenant.config.models.as_deref()))?;
    if scan.endpoint.is_ollama() {
        return fleet.route_to_ollama(model, route, &|| *conversation);
    }
    let Some(previous) = scan.get(Field::PreviousResponse) else { return Ok(route) };
    // A replica may have been restarted with another model, and an engine may ignore the name that it is asked for.
    let serves = |owner: &Destination, model: &str| {
        owner.only.as_ref().is_some_and(|replica| replica.profile().serves(model))
    };
    match fleet.recall(&owner_key(tenant, &previous.text().unwrap_or_default())) {
        // Under a canary, the response stays on the side on which it began.
        Some(owner)
            if route.side.is_some()
                && fleet.is_side_of(model, &owner.model)
                && serves(&owner, &owner.model) =>
        {
            Ok(owner)
        }
        // A fallback made it. Going on there would be a direct call, at the price of another model.
        Some(owner) if owner.pool.settings().config.private && owner.pool.name != route.pool.name => {
            Err(unknown_response())
        }
        Some(owner) if serves(&owner, &route.model) => Ok(Destination { model: route.model, ..owner }),
        // With no tenants there is nobody to keep it from, and the engine may still know it.
        None if tenant.anonymous => Ok(route),
        _ => Err(unknown_response()),
    }
}

/// What a stored response is remembered by. Another tenant cannot form it.
pub fn owner_key(tenant: &Tenant, response_id: &str) -> [u64; 2] {
    let hash = blake3::keyed_hash(blake3::hash(tenant.name.as_bytes()).as_bytes(), response_id.as_bytes());
    let (words, _) = hash.as_bytes().as_chunks();
    [0, 1].map(|place| u64::from_le_bytes(words[place]))
}

pub fn unknown_response() -> ApiError {
    Code::NotFound
        .because("No stored response has that id, or its replica has left. Send the conversation in full.")
}

impl PromptSink for Xxh3 {
    fn text(&mut self, text: &[u8]) {
        self.update(text);
    }

    fn media(&mut self, data: &[u8]) {
        self.update(data);
    }
}
