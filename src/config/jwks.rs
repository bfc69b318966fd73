//! An identity provider's public keys, read from a JSON Web Key Set (RFC 7517).

use std::fmt;

use jsonwebtoken::Algorithm::{self, ES256, ES384, EdDSA, PS256, PS384, PS512, RS256, RS384, RS512};
use jsonwebtoken::DecodingKey;
use serde_json::Value;

#[derive(Default)]
pub struct Jwks {
    keys: Vec<PublicKey>,
    /// Tells one set from another.
    pub digest: [u8; 32],
}

struct PublicKey {
    id: Option<String>,
    /// The key decides these, never the token. None of them takes a shared secret.
    algorithms: Vec<Algorithm>,
    key: DecodingKey,
}

/// The most keys that one token is tried against, if it names none or several share its id.
const MAX_TRIED: usize = 8;

impl Jwks {
    /// Keys of other kinds and for other uses are passed over, but one at least must be left.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let set: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
        let listed = set["keys"].as_array().ok_or(r#"it is not a JSON Web Key Set, {"keys": […]}"#)?;
        let keys: Vec<_> = listed.iter().filter_map(PublicKey::read).collect();
        if keys.is_empty() {
            return Err("it has no RSA, P-256, P-384 or Ed25519 key for signatures");
        }
        Ok(Self { keys, digest: blake3::hash(text.as_bytes()).into() })
    }

    /// The keys that may have signed a token with this header.
    pub fn candidates(&self, id: Option<&str>, algorithm: Algorithm) -> impl Iterator<Item = &DecodingKey> {
        let fits = move |key: &&PublicKey| {
            key.algorithms.contains(&algorithm) && id.zip(key.id.as_deref()).is_none_or(|(a, b)| a == b)
        };
        self.keys.iter().filter(fits).map(|key| &key.key).take(MAX_TRIED)
    }
}

impl fmt::Debug for Jwks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.keys.iter().map(|key| &key.id)).finish()
    }
}

impl PublicKey {
    fn read(jwk: &Value) -> Option<Self> {
        let text = |name: &str| jwk[name].as_str();
        // Some providers pad their numbers, which the format does not.
        let number = |name: &str| text(name).map(|digits| digits.trim_end_matches('='));
        if text("use").is_some_and(|purpose| purpose != "sig") {
            return None;
        }
        let (key, mut algorithms) = match (text("kty")?, text("crv")) {
            ("RSA", _) => (
                DecodingKey::from_rsa_components(number("n")?, number("e")?),
                vec![RS256, RS384, RS512, PS256, PS384, PS512],
            ),
            ("EC", Some("P-256")) => {
                (DecodingKey::from_ec_components(number("x")?, number("y")?), vec![ES256])
            }
            ("EC", Some("P-384")) => {
                (DecodingKey::from_ec_components(number("x")?, number("y")?), vec![ES384])
            }
            ("OKP", Some("Ed25519")) => (DecodingKey::from_ed_components(number("x")?), vec![EdDSA]),
            _ => return None,
        };
        if let Some(name) = text("alg") {
            algorithms = vec![name.parse().ok().filter(|named| algorithms.contains(named))?];
        }
        Some(Self { id: text("kid").map(str::to_owned), algorithms, key: key.ok()? })
    }
}
