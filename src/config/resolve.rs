//! What comes after parsing: reading secrets and files, and checking keys against each other.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use super::problem::Problem;
use super::{Config, Pool, ReplicaUrl, Secret, Tenant, Time, VERSION};

type Checked = Result<(), Problem>;

/// Bounds the attempts of one request.
const MAX_FALLBACKS: usize = 8;

pub(super) fn finish(mut config: Config, folder: &Path) -> Result<Config, Problem> {
    let known = config.version.is_none_or(|version| (1..=VERSION).contains(&version));
    require(known, "version", &format!("this release reads version {VERSION}"))?;
    require(
        !config.pools.is_empty(),
        "pools",
        r#"no pool; add [pools.main] with replicas = ["http://127.0.0.1:8000"]"#,
    )?;
    let mut files = Files { folder, read: Vec::new() };
    process(&mut config, &mut files)?;
    config.kubernetes.check(folder)?;
    for (name, pool) in &mut config.pools {
        check_pool(&named("pools", name)?, pool, &mut files)?;
    }
    let mut owners = HashMap::new();
    for (name, tenant) in &mut config.tenants {
        let at = named("tenants", name)?;
        let own_folder = tenant.folder.clone();
        let mut own_files = Files { folder: own_folder.as_deref().unwrap_or(folder), read: Vec::new() };
        check_tenant(&at, tenant, &mut own_files)?;
        files.read.append(&mut own_files.read);
        require(
            !tenant.known_keys.is_empty() || config.identity.is_some(),
            format!("{at}.keys"),
            "a tenant needs a key; `hopwise keygen` makes one",
        )?;
        for key in &tenant.known_keys {
            if let Some(other) = owners.insert(key.digest, name).filter(|other| *other != name) {
                return Err(Problem::at(
                    format!("{at}.keys"),
                    format!("one of these keys also belongs to `{other}`"),
                ));
            }
        }
        for class in tenant.classes.iter().flatten() {
            refers(Some(class), &config.classes, format!("{at}.classes"))?;
        }
        refers(tenant.default_class.as_ref(), &config.classes, format!("{at}.default_class"))?;
    }
    super::identity::resolve(&mut config, &mut files)?;
    routing(&config)?;
    config.patterns = super::pattern::resolve(&config)?;
    super::budget::check(&config)?;
    config.files = files.read;
    Ok(config)
}

fn process(config: &mut Config, files: &mut Files<'_>) -> Checked {
    let server = &mut config.server;
    files.header_secret(server.admin_token.as_mut(), "server.admin_token")?;
    files.secret(server.secret.as_mut(), "server.secret")?;
    let is_token =
        is_name(&server.name) && server.name.starts_with(|first: char| first.is_ascii_alphabetic());
    require(
        is_token,
        "server.name",
        "must start with a letter, and have only letters, digits, '-', '_' and '.'",
    )?;
    require(
        server.max_body.0 <= server.max_body_memory.0,
        "server.max_body",
        "must not exceed max_body_memory",
    )?;
    require(
        server.state_dir.as_ref().is_none_or(|path| !path.as_os_str().is_empty()),
        "server.state_dir",
        "must name a folder",
    )?;
    server.state_dir = server.state_dir.take().map(|path| files.folder.join(path));
    require(
        server.usage_retention_days >= 31,
        "server.usage_retention_days",
        "must be at least 31, so that a month's budget can be rebuilt from the ledger",
    )?;
    if !["stdout", "off"].contains(&server.access_log.as_str()) {
        server.access_log = files.folder.join(&server.access_log).display().to_string();
    }
    let is_origin =
        |origin: &String| origin == "*" || (origin.contains("://") && origin.matches('/').count() == 2);
    require(
        server.cors_origins.iter().all(is_origin),
        "server.cors_origins",
        r#"expected "*" or "https://host", with no path"#,
    )?;
    server.extra_routes.iter().try_for_each(|path| check_route(path))?;
    server.allow_headers.iter_mut().for_each(|name| name.make_ascii_lowercase());
    above_zero(
        "server",
        &[
            ("idle_timeout", Some(server.idle_timeout)),
            ("header_timeout", Some(server.header_timeout)),
            ("body_timeout", Some(server.body_timeout)),
            ("write_timeout", Some(server.write_timeout)),
            ("keepalive_after", Some(server.keepalive_after)),
        ],
    )?;
    if let Some(tls) = &mut config.tls {
        require(
            !tls.certificates.is_empty(),
            "tls.certificates",
            "needs at least one { cert = …, key = … }",
        )?;
        for pair in &mut tls.certificates {
            files.text(&mut pair.cert, "tls.certificates.cert")?;
            files.text(&mut pair.key, "tls.certificates.key")?;
        }
        tls.client_ca.as_mut().map(|path| files.text(path, "tls.client_ca")).transpose()?;
    }
    if let Some(store) = &mut config.store {
        files.secret(Some(&mut store.url), "store.url")?;
        for (valkey, redis) in [("valkey://", "redis://"), ("valkeys://", "rediss://")] {
            if let Some(rest) = store.url.0.strip_prefix(valkey) {
                store.url.0 = format!("{redis}{rest}");
            }
        }
        let valid = redis::Client::open(store.url.expose()).is_ok();
        require(
            valid,
            "store.url",
            "expected redis://[user:password@]host[:port][/db], the same with rediss:// for TLS, or unix:///path",
        )?;
        let is_tls = store.url.0.starts_with("rediss://");
        require(
            !(is_tls && store.url.0.ends_with("#insecure")),
            "store.url",
            "the store's certificate is always checked; name its issuer in `ca_file`",
        )?;
        if let Some(path) = &mut store.ca_file {
            require(is_tls, "store.ca_file", "needs a rediss:// URL")?;
            let has_certificate = files.text(path, "store.ca_file")?.contains("BEGIN CERTIFICATE");
            require(has_certificate, "store.ca_file", "holds no PEM certificate")?;
        }
    }
    if let Some(tracing) = &mut config.tracing {
        let valid = tracing
            .endpoint
            .parse::<http::Uri>()
            .is_ok_and(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        require(valid, "tracing.endpoint", "expected an OTLP/HTTP URL, such as http://127.0.0.1:4318")?;
        share(tracing.sample, "tracing.sample")?;
        tracing
            .headers
            .values_mut()
            .try_for_each(|value| files.header_secret(Some(value), "tracing.headers"))?;
    }
    Ok(())
}

fn check_route(path: &str) -> Checked {
    let at = "server.extra_routes";
    require(
        !crate::engine::is_admin_route(path),
        at,
        &format!("{path:?} manages an engine or shows its state, and must never be exposed"),
    )?;
    // Stored responses are served only to their owners, which a listed route would not check.
    let is_stored = path.to_lowercase().ends_with("/cancel") && path.to_lowercase().contains("/responses/");
    require(
        crate::engine::Endpoint::at(path).is_none() && !is_stored,
        at,
        &format!("{path:?} is served already, so take it off the list"),
    )?;
    // Any other spelling might be read as another path by the engine, or by a proxy in front of it.
    let is_segment = |segment: &str| is_name(segment) && !segment.ends_with('.');
    require(
        path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_segment)),
        at,
        &format!(
            "{path:?} is not an exact path such as \"/infill\", with only letters, digits, '-', '_' and '.' in its parts"
        ),
    )
}

fn check_pool(at: &str, pool: &mut Pool, files: &mut Files<'_>) -> Checked {
    let has_source = !pool.replicas.is_empty() || pool.replicas_file.is_some();
    require(
        has_source || pool.scales_to_zero(),
        format!("{at}.replicas"),
        "a pool needs `replicas` or `replicas_file`",
    )?;
    let mut seen = BTreeSet::new();
    if let Some(twice) = pool
        .replicas
        .iter()
        .chain(&pool.prefill)
        .map(ReplicaUrl::name)
        .find(|name| !seen.insert(name.clone()))
    {
        return Err(Problem::at(format!("{at}.replicas"), format!("{twice} is listed twice")));
    }
    require(
        pool.protocol.is_none() || !pool.prefill.is_empty(),
        format!("{at}.protocol"),
        "needs `prefill` replicas",
    )?;
    above_zero(
        at,
        &[
            ("connect_timeout", Some(pool.connect_timeout)),
            ("first_token_timeout", Some(pool.first_token_timeout)),
            ("stall_timeout", pool.stall_timeout),
            ("replica_startup", Some(pool.replica_startup)),
        ],
    )?;
    pool.replicas_file = pool.replicas_file.take().map(|path| files.folder.join(path));
    pool.ca_file.as_mut().map(|path| files.text(path, &format!("{at}.ca_file"))).transpose()?;
    for exporter in &mut pool.dcgm {
        exporter.check(at)?;
    }
    super::provider::check(at, pool)?;
    if let Some(provider) = &mut pool.provider {
        for (table, values) in [("headers", &mut provider.headers), ("query", &mut provider.query)] {
            for (name, value) in values {
                files.header_secret(Some(value), &format!("{at}.provider.{table}.{name}"))?;
            }
        }
    }
    files.header_secret(pool.api_key.as_mut(), &format!("{at}.api_key"))
}

fn check_tenant(at: &str, tenant: &mut Tenant, files: &mut Files<'_>) -> Checked {
    let keys_at = format!("{at}.keys");
    let mut seen = HashMap::new();
    for super::keys::Entry(mut entry) in std::mem::take(&mut tenant.keys) {
        files.secret(Some(&mut entry.key), &keys_at)?;
        for key in entry.keys().map_err(|why| Problem::at(&keys_at, why))? {
            match seen.insert(key.digest, key.clone()) {
                Some(same) => {
                    require(same == key, &keys_at, "a key is listed twice, with another label or expiry")?
                }
                None => tenant.known_keys.push(key),
            }
        }
    }
    let weighs = tenant.weight.is_none_or(|weight| (0.001..=1e6).contains(&weight));
    require(weighs, format!("{at}.weight"), "must be from 0.001 to 1000000")?;
    let has_rate = tenant.request_burst.is_none() || tenant.requests_per_minute.is_some();
    require(has_rate, format!("{at}.request_burst"), "needs `requests_per_minute`")?;
    let has_rate = tenant.token_burst.is_none() || tenant.tokens_per_minute.is_some();
    require(has_rate, format!("{at}.token_burst"), "needs `tokens_per_minute`")?;
    for pin in &mut tenant.pinned {
        require(
            pin.text.is_empty() == pin.file.is_some(),
            format!("{at}.pinned"),
            "needs either `text` or `file`",
        )?;
        let is_paced = pin.every.is_none_or(|every| every.0.as_millis() >= 100);
        require(is_paced, format!("{at}.pinned.every"), "must be 100ms or more")?;
        if let Some(path) = &mut pin.file {
            pin.text = files.text(path, &format!("{at}.pinned.file"))?;
        }
    }
    Ok(())
}

fn routing(config: &Config) -> Checked {
    for (name, class) in &config.classes {
        let at = named("classes", name)?;
        above_zero(&at, &[("ttft", class.ttft), ("tpot", class.tpot), ("timeout", class.timeout)])?;
        let valid = class.objective.is_none_or(|share| share > 0.0 && share < 1.0);
        require(valid, format!("{at}.objective"), "must be between 0 and 1, such as 0.99")?;
        if let Some(target) = &class.overflow {
            require(
                target.pool.is_some() || target.model.is_some(),
                format!("{at}.overflow"),
                "needs `pool` or `model`",
            )?;
            refers(target.pool.as_ref(), &config.pools, format!("{at}.overflow.pool"))?;
        }
    }
    for (name, model) in &config.models {
        refers(model.pool.as_ref(), &config.pools, format!("models.{name}.pool"))?;
        let at = format!("models.{name}.fallback");
        require(model.fallback.len() <= MAX_FALLBACKS, &at, &format!("has at most {MAX_FALLBACKS} entries"))?;
        for target in &model.fallback {
            require(
                target.pool.is_some() || target.model.is_some(),
                &at,
                "each entry needs `pool` or `model`",
            )?;
            refers(target.pool.as_ref(), &config.pools, at.clone())?;
        }
        let price = model.price.unwrap_or_default();
        let prices = [price.prompt, price.cached.unwrap_or(0.0), price.output];
        require(
            prices.iter().all(|price| (0.0..1e12).contains(price)),
            format!("models.{name}.price"),
            "must not be negative",
        )?;
        let Some(canary) = &model.canary else { continue };
        let at = format!("models.{name}.canary");
        require(canary.pool.is_some() || canary.model.is_some(), &at, "needs `pool` or `model`")?;
        refers(canary.pool.as_ref(), &config.pools, format!("{at}.pool"))?;
        share(Some(canary.weight), format!("{at}.weight"))?;
        share(canary.max_error_rate, format!("{at}.max_error_rate"))?;
        let ratios = [canary.max_ttft_ratio, canary.max_tpot_ratio, canary.max_total_ratio];
        require(
            ratios.iter().flatten().all(|ratio| *ratio > 0.0),
            &at,
            "ratios must be above zero, such as 1.5",
        )?;
    }
    Ok(())
}

/// Reads the files that a config names, and remembers them.
pub(super) struct Files<'a> {
    folder: &'a Path,
    read: Vec<PathBuf>,
}

impl Files<'_> {
    /// Makes `path` relative to the config file, and reads it.
    pub(super) fn text(&mut self, path: &mut PathBuf, at: &str) -> Result<String, Problem> {
        *path = self.folder.join(&*path);
        self.read.push(path.clone());
        let text = std::fs::read_to_string(&*path);
        let text =
            text.map_err(|error| Problem::at(at, format!("cannot read {}: {error}", path.display())))?;
        Ok(text.trim_start_matches('\u{feff}').to_owned())
    }

    fn secret(&mut self, secret: Option<&mut Secret>, at: &str) -> Checked {
        let Some(Secret(text)) = secret else { return Ok(()) };
        if let Some(name) = text.strip_prefix("env:") {
            *text = std::env::var(name)
                .map_err(|_| Problem::at(at, format!("the environment variable {name} is not set")))?;
        } else if let Some(path) = text.strip_prefix("file:") {
            *text = self.text(&mut path.into(), at)?;
        }
        *text = text.trim().to_owned();
        require(!text.is_empty(), at, "is empty")
    }

    /// A secret that travels in a header.
    fn header_secret(&mut self, secret: Option<&mut Secret>, at: &str) -> Checked {
        let Some(secret) = secret else { return Ok(()) };
        self.secret(Some(secret), at)?;
        require(!secret.0.contains(char::is_control), at, "must be one line")
    }
}

pub(super) fn require(holds: bool, key: impl Into<String>, message: &str) -> Checked {
    if holds { Ok(()) } else { Err(Problem::at(key, message)) }
}

fn above_zero(table: &str, times: &[(&str, Option<Time>)]) -> Checked {
    let zero = times.iter().find(|(_, time)| time.is_some_and(|time| time.0.is_zero()));
    zero.map_or(Ok(()), |(key, _)| Err(Problem::at(format!("{table}.{key}"), "must be above zero")))
}

fn share(value: Option<f64>, key: impl Into<String>) -> Checked {
    require(value.is_none_or(|share| (0.0..=1.0).contains(&share)), key, "must be from 0 to 1")
}

fn refers<T>(name: Option<&String>, known: &BTreeMap<String, T>, key: String) -> Checked {
    let Some(name) = name.filter(|name| !known.contains_key(*name)) else { return Ok(()) };
    let hint = super::closest(name, known.keys().map(String::as_str))
        .map(|meant| format!("; did you mean `{meant}`?"));
    Err(Problem::at(key, format!("`{name}` is not defined{}", hint.unwrap_or_default())))
}

/// The dotted key of a table whose name goes into headers and metric labels.
fn named(table: &str, name: &str) -> Result<String, Problem> {
    let key = format!("{table}.{name}");
    require(is_name(name), &key, "a name has 1 to 64 letters, digits, '-', '_' and '.'").map(|()| key)
}

/// Whether it can be the name of a pool, a class or a tenant.
pub fn is_name(name: &str) -> bool {
    (1..=64).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
