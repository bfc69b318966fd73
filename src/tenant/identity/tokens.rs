//! Bearer tokens (RFC 7519) from the identity provider.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use jsonwebtoken::Algorithm;
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::Value;

use super::provider::{Provider, ProviderStatus};
use super::{Caller, Denied};
use crate::config::{Identity, Jwks, Secret};
use crate::tenant::Tenant;

pub(super) struct Tokens {
    settings: Identity,
    pub provider: Provider,
    /// By the value of the tenant claim.
    tenants: HashMap<String, Arc<Tenant>>,
    /// By the token's digest. At most `MAX_VERIFIED`, about 2 MB; one that is pushed out is verified again.
    verified: Mutex<LruCache<[u8; 32], Verified>>,
    /// Stands for every token in logs and usage, because subjects have no bound.
    label: Arc<str>,
}

#[derive(Clone)]
struct Verified {
    tenant: Arc<Tenant>,
    /// In seconds since 1970.
    expires: f64,
    /// The digest of the keys that it was checked against. When those change, it is checked again.
    jwks: [u8; 32],
}

const MAX_VERIFIED: NonZeroUsize = NonZeroUsize::new(16_384).unwrap();

/// How far, in seconds, the provider's clock may be ahead. A token is often used the moment it is made.
const CLOCK_SKEW: f64 = 60.0;

/// Three parts, of which the first is a JSON object in base64.
pub(super) fn looks_like_one(text: &str) -> bool {
    text.starts_with('e') && text.split('.').count() == 3
}

impl Tokens {
    pub fn new(
        settings: &Identity,
        state_dir: Option<&Path>,
        all: &[Arc<Tenant>],
        old: Option<&Self>,
    ) -> Self {
        let mut tenants = HashMap::new();
        for tenant in all {
            for value in tenant.config.claimed_by(&tenant.name) {
                tenants.insert(value.to_owned(), tenant.clone());
            }
        }
        let same_source = old.filter(|old| old.settings.jwks_url == settings.jwks_url);
        Self {
            settings: settings.clone(),
            provider: Provider::start(settings, state_dir, same_source.map(|old| &old.provider)),
            tenants,
            verified: Mutex::new(LruCache::new(MAX_VERIFIED)),
            label: "token".into(),
        }
    }

    pub async fn check(&self, text: &str) -> Result<Caller, Denied> {
        let now = Timestamp::now().as_duration().as_secs_f64();
        let (digest, jwks) = (Secret::digest(text.as_bytes()), self.provider.keys().digest);
        let known = self.verified.lock().get(&digest).cloned();
        let verified = match known.filter(|known| known.jwks == jwks && now < known.expires) {
            Some(known) => known,
            None => {
                let verified = self.verify(text, now).await.map_err(Denied::Token)?;
                self.verified.lock().put(digest, verified.clone());
                verified
            }
        };
        Ok(Caller { tenant: verified.tenant, key: Some(self.label.clone()) })
    }

    async fn verify(&self, text: &str, now: f64) -> Result<Verified, &'static str> {
        let token = Token::parse(text)?;
        // Before the signature, so that a token that could never pass does not cause a fetch.
        let expires = check_claims(&token.claims, &self.settings, now)?;
        let mut jwks = self.provider.keys();
        if !token.is_signed_by(&jwks) {
            // A provider may also change a key and keep its id.
            jwks = self.provider.newer_keys().await;
            if !token.is_signed_by(&jwks) {
                return Err(match self.provider.status() {
                    Some(ProviderStatus { error: Some(_) }) => {
                        "no known key has signed it, and the identity provider's keys cannot be fetched now"
                    }
                    _ => "none of the identity provider's keys has signed it",
                });
            }
        }
        let named = claim(&token.claims, &self.settings.tenant_claim);
        if named.is_null() {
            return Err("it lacks the claim that names a tenant");
        }
        let tenant = strings(named).find_map(|value| self.tenants.get(value));
        let tenant = tenant.ok_or("it names no tenant of this gateway")?.clone();
        Ok(Verified { tenant, expires, jwks: jwks.digest })
    }
}

/// A token whose signature is yet to be checked.
struct Token<'a> {
    algorithm: Algorithm,
    header: Value,
    claims: Value,
    signed: &'a str,
    signature: &'a str,
}

impl<'a> Token<'a> {
    fn parse(text: &'a str) -> Result<Self, &'static str> {
        const MALFORMED: &str = "it is not a well-formed JSON Web Token";
        let json = |part: &str| serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(part).ok()?).ok();
        let (signed, signature) = text.rsplit_once('.').ok_or(MALFORMED)?;
        let (header, claims) = signed.split_once('.').ok_or(MALFORMED)?;
        let (header, claims) = json(header).zip(json(claims)).ok_or(MALFORMED)?;
        if !header["crit"].is_null() {
            return Err("it depends on an extension that the gateway does not know");
        }
        let algorithm = header["alg"].as_str().filter(|name| !name.starts_with("HS"));
        let algorithm = algorithm.and_then(|name| name.parse().ok());
        let algorithm = algorithm.ok_or("it is not signed with RSA, ECDSA or Ed25519")?;
        Ok(Self { algorithm, header, claims, signed, signature })
    }

    fn is_signed_by(&self, jwks: &Jwks) -> bool {
        jwks.candidates(self.header["kid"].as_str(), self.algorithm).any(|key| {
            jsonwebtoken::crypto::verify(self.signature, self.signed.as_bytes(), key, self.algorithm)
                .unwrap_or(false)
        })
    }
}

/// Returns when the token expires.
fn check_claims(claims: &Value, settings: &Identity, now: f64) -> Result<f64, &'static str> {
    if claims["iss"] != settings.issuer {
        return Err("it is from another issuer");
    }
    if !strings(&claims["aud"]).any(|audience| settings.audience.iter().any(|ours| ours == audience)) {
        return Err("it is meant for another audience");
    }
    let expires = claims["exp"].as_f64().ok_or("it does not say when it expires")?;
    if expires <= now {
        return Err("it has expired");
    }
    if claims.get("nbf").is_some_and(|start| start.as_f64().is_none_or(|start| start > now + CLOCK_SKEW)) {
        return Err("it is not valid yet");
    }
    Ok(expires)
}

/// The claim with this very name, or else the one at this path. Names may have dots, as `kubernetes.io` does.
fn claim<'a>(claims: &'a Value, path: &str) -> &'a Value {
    let nested = || {
        let mut splits = path.match_indices('.').map(|(at, _)| (&path[..at], &path[at + 1..]));
        splits.find_map(|(name, rest)| Some(claim(claims.get(name)?, rest)).filter(|found| !found.is_null()))
    };
    claims.get(path).or_else(nested).unwrap_or(&Value::Null)
}

/// A string, or the strings of a list.
fn strings(value: &Value) -> impl Iterator<Item = &str> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter_map(Value::as_str)
}
