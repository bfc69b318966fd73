//! Who is calling, and whether they may use the model that they name.

use std::sync::Arc;

use http::HeaderMap;

use crate::api::{self, ApiError, Code, Field, Scan};
use crate::fleet::Fleet;
use crate::tenant::{Caller, Denied, Tenant, Tenants};

const MAX_MODEL_NAME: usize = 256;

pub async fn identify(headers: &HeaderMap, tenants: &Tenants) -> Result<Caller, Denied> {
    let bearer = headers.get(http::header::AUTHORIZATION).and_then(api::bearer);
    let api_key = headers.get("x-api-key").map(api::credential);
    tenants.authenticate(&[bearer.as_deref(), api_key.as_deref()]).await
}

/// The model that a request names, if its tenant may use it.
pub fn authorize_model(scan: &Scan, tenant: &Tenant, fleet: &Fleet) -> Result<Arc<str>, ApiError> {
    let name: Arc<str> = match scan.get(Field::Model) {
        // Engines that serve one model let it be left out. Without tenants, the engine may judge an empty name.
        None => sole_model(tenant, fleet),
        Some(value) if value.0 == b"\"\"" => {
            sole_model(tenant, fleet).or(tenant.anonymous.then(|| "".into()))
        }
        Some(value) => value.text().filter(|name| name.len() <= MAX_MODEL_NAME).map(Into::into),
    }
    .ok_or_else(|| {
        Code::InvalidRequest.because("`model` must be the name of a model. GET /v1/models lists them.")
    })?;
    if !may_use(fleet, tenant, &name) {
        let message = format!(
            "Tenant {} may not use the model {name:?}. GET /v1/models lists those that it may.",
            tenant.name
        );
        return Err(Code::NotAllowed.because(message));
    }
    Ok(name)
}

/// The only model that the tenant can mean.
fn sole_model(tenant: &Tenant, fleet: &Fleet) -> Option<Arc<str>> {
    let allowed = tenant.config.models.as_deref();
    let mut served = fleet.model_names(allowed, 2);
    match allowed {
        // No replica lists it now, or none says what it serves.
        Some([name]) if served.is_empty() && !name.contains('*') => Some(name.as_str().into()),
        _ => served.pop_first().filter(|_| served.is_empty()),
    }
}

/// Whether the tenant may use the model under any of its names.
pub fn may_use(fleet: &Fleet, tenant: &Tenant, model: &str) -> bool {
    tenant.may_use_model(model) || fleet.names_of(model).iter().any(|name| tenant.may_use_model(name))
}
