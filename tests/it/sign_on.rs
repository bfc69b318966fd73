//! Labels and expiry of keys, a folder of tenants, and tokens from an identity provider.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ring::signature::{Ed25519KeyPair, KeyPair};

use crate::support::*;

fn pair(id: u8) -> Ed25519KeyPair {
    Ed25519KeyPair::from_seed_unchecked(&[id; 32]).unwrap()
}

fn published(id: u8) -> Script {
    let x = BASE64.encode(pair(id).public_key());
    Script::json(200, json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "kid": id.to_string(), "x": x}]}))
}

/// A good token from key `id`, but for `changes` to its claims.
fn signed(id: u8, algorithm: &str, changes: Value) -> String {
    let mut claims = json!({"iss": "idp", "aud": ["gw"], "exp": 1u64 << 34, "org": {"teams": ["x", "a"]}});
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let parts = [json!({"alg": algorithm, "kid": id.to_string()}), claims];
    let text = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    format!("{text}.{}", BASE64.encode(pair(id).sign(text.as_bytes())))
}

async fn ask(gateway: &Endpoints, key: &str) -> Response {
    gateway.send(&Request::chat("Hi").key(key)).await
}

#[tokio::test]
async fn tokens_are_checked_and_outlast_a_rotation_an_outage_and_a_restart() {
    let ([replica, provider], state) = (Mock::several(), tempfile::tempdir().unwrap());
    provider.page("/keys", published(1));
    let config = format!(
        "server.state_dir = {:?}\ntenants.a = {{}}\n[identity]\nissuer = 'idp'\naudience = 'gw'
         tenant_claim = 'org.teams'\njwks_url = '{}/keys'",
        state.path(),
        provider.url()
    );
    let gateway = Gateway::start(&[&replica], &config).await;
    let [old, new] = [1, 2].map(|id| signed(id, "EdDSA", json!({})));
    ask(&gateway, &old).await.ok();
    for (algorithm, changes, words) in [
        ("none", json!({}), "not signed"),
        ("HS256", json!({}), "not signed"),
        ("EdDSA", json!({"exp": 1000}), "has expired"),
        ("EdDSA", json!({"exp": null}), "when it expires"),
        ("EdDSA", json!({"nbf": 1u64 << 33}), "not valid yet"),
        ("EdDSA", json!({"iss": "other"}), "another issuer"),
        ("EdDSA", json!({"aud": "other"}), "another audience"),
        ("EdDSA", json!({"org": {"teams": "b"}}), "no tenant"),
    ] {
        let message = ask(&gateway, &signed(1, algorithm, changes)).await.error(401, "invalid_api_key");
        assert!(message.contains(words), "{message}");
    }
    provider.page("/keys", published(2));
    ask(&gateway, &new).await.ok();
    ask(&gateway, &old).await.error(401, "invalid_api_key");

    provider.kill().await;
    drop(gateway);
    let gateway = Gateway::start(&[&replica], &config).await;
    eventually("the outage to show", async || gateway.api("/api/status").await["identity_error"].is_string())
        .await;
    ask(&gateway, &new).await.ok();
}

#[tokio::test]
async fn rsa_and_ecdsa_tokens_are_checked_against_a_file_of_keys() {
    // Signed by Node's crypto module, with keys that were then thrown away.
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/recorded/signed-tokens.json");
    let recorded: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    let config = format!(
        "tenants.a.claim_values = ['8f2c']\n[identity]\nissuer = 'idp'\naudience = 'gw'
         tenant_claim = 'group'\njwks_file = {file:?}"
    );
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &config).await;
    for token in recorded["tokens"].as_array().unwrap().iter().map(|token| token.as_str().unwrap()) {
        ask(&gateway, token).await.ok();
        let (signed, signature) = token.rsplit_once('.').unwrap();
        let forged = format!("{signed}.{}{}", &signature[4..8], signature.replacen(&signature[4..8], "", 1));
        ask(&gateway, &forged).await.error(401, "invalid_api_key");
    }
}

#[tokio::test]
async fn keys_have_labels_and_expire_and_secrets_may_have_accents() {
    let config = "server.admin_token = 'sésame'
        tenants.a.keys = [{ key = 'clé', label = 'ci', expires = '2999-01-01' }, { key = 'b', expires = 2020-01-01 }]";
    let replica = Mock::start();
    let gateway = Gateway::from_toml(&(pool("main", &[&replica]) + config)).await;
    gateway.send(&Request::get("/v1/models").key("clé")).await.ok();
    assert_eq!(gateway.log(1).await[0]["key"], "ci");
    assert!(
        ask(&gateway, "b").await.error(401, "invalid_api_key").contains("expired at 2020-01-01T00:00:00Z")
    );
    gateway.admin(&Request::get("/api/status").key("sésame")).await.ok();
}

#[tokio::test]
async fn a_new_file_onboards_a_tenant_and_a_bad_one_names_itself() {
    let (replica, folder) = (Mock::start(), tempfile::tempdir().unwrap());
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write(".#a.toml", "junk");
    let gateway =
        Served::start(&format!("{}server.tenants_dir = {:?}", pool("main", &[&replica]), folder.path()))
            .await;
    gateway.await_all_up().await;
    let made = Process::run(&["keygen", "a.b", "--json", "--label", "c \"i\""]).await.1.stdout();
    let made: Value = serde_json::from_str(&made).unwrap();
    let key = made["key"].as_str().unwrap();
    ask(&gateway, key).await.error(401, "invalid_api_key");
    write("a.toml", &format!("\u{feff}{}", made["config"].as_str().unwrap().replace('\n', "\r\n")));
    eventually("the new key to work", async || ask(&gateway, key).await.status == 200).await;

    write("b.toml", "[tenants.b]\nkeys = ['b']\nweight = 0");
    let error = async || gateway.api("/api/status").await["reload_error"].to_string();
    eventually("the bad file to be named", async || error().await.contains("b.toml:3: tenants.b.weight"))
        .await;
    ask(&gateway, key).await.ok();
}
