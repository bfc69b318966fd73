//! The `[identity]` table: whose bearer tokens are accepted, and which tenant each stands for.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use http::Uri;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde::{Deserialize, Deserializer, de};

use super::problem::Problem;
use super::resolve::{Files, require};
use super::{Config, Jwks, Time};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub issuer: String,
    /// A token must be meant for one of these.
    #[serde(deserialize_with = "one_or_more")]
    pub audience: Vec<String>,
    pub tenant_claim: String,
    #[serde(default, deserialize_with = "url")]
    pub jwks_url: Option<Uri>,
    jwks_file: Option<PathBuf>,
    /// What `jwks_file` holds.
    #[serde(skip)]
    pub jwks: Arc<Jwks>,
    pub ca_file: Option<PathBuf>,
    #[serde(default = "Identity::default_refresh")]
    pub refresh: Time,
}

impl Identity {
    fn default_refresh() -> Time {
        Time::seconds(300)
    }

    pub(super) fn warning(&self) -> Option<String> {
        let url = self.jwks_url.as_ref().filter(|url| url.scheme_str() == Some("http"))?;
        let host = url.host()?.trim_matches(['[', ']']);
        let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
        (!is_local).then(|| {
            "identity.jwks_url is not https, so anyone on the way to it can have their own tokens accepted".into()
        })
    }
}

pub(super) fn resolve(config: &mut Config, files: &mut Files<'_>) -> Result<(), Problem> {
    let mut owners = HashMap::new();
    for (name, tenant) in &config.tenants {
        let at = format!("tenants.{name}.claim_values");
        require(tenant.claim_values.is_none() || config.identity.is_some(), &at, "needs [identity]")?;
        for value in tenant.claimed_by(name) {
            if let Some(other) = owners.insert(value, name).filter(|other| *other != name) {
                return Err(Problem::at(at, format!("{value:?} also stands for the tenant `{other}`")));
            }
        }
    }
    let Some(identity) = &mut config.identity else { return Ok(()) };
    require(!identity.issuer.is_empty(), "identity.issuer", "is empty")?;
    require(!identity.tenant_claim.is_empty(), "identity.tenant_claim", "is empty")?;
    let has_audience = !identity.audience.is_empty() && !identity.audience.contains(&String::new());
    require(has_audience, "identity.audience", "is empty")?;
    let has_one_source = identity.jwks_url.is_some() != identity.jwks_file.is_some();
    require(has_one_source, "identity", "needs either `jwks_url` or `jwks_file`")?;
    require(identity.refresh.0.as_secs() >= 2, "identity.refresh", "must be 2s or more")?;
    if let Some(path) = &mut identity.jwks_file {
        let at = "identity.jwks_file";
        identity.jwks = Jwks::parse(&files.text(path, at)?).map_err(|why| Problem::at(at, why))?.into();
    }
    if let Some(path) = &mut identity.ca_file {
        let is_pem = CertificateDer::from_pem_slice(files.text(path, "identity.ca_file")?.as_bytes()).is_ok();
        require(is_pem, "identity.ca_file", "holds no PEM certificate")?;
    }
    Ok(())
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(one) => Ok(vec![one]),
        more => more.try_into().map_err(|_| de::Error::custom("expected a string, or a list of strings")),
    }
}

fn url<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Uri>, D::Error> {
    let is_usable = |url: &Uri| {
        let has_host = url.authority().is_some_and(|at| !at.host().is_empty() && !at.as_str().contains('@'));
        has_host && matches!(url.scheme_str(), Some("http" | "https"))
    };
    let url = String::deserialize(deserializer)?.parse().ok().filter(is_usable);
    url.map(Some).ok_or_else(|| de::Error::custom("expected an https or http URL, with no password in it"))
}
