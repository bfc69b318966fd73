//! What a request's headers ask for, and which of them go on to a replica.

use std::time::Duration;

use http::HeaderValue;
use pingora_http::RequestHeader;

use super::query;
use crate::api::{ApiError, Code, Form};
use crate::config::{Config, Target};
use crate::fleet::Destination;
use crate::observe::Targets;
use crate::proxy::header_lines::{line, text};
use crate::tenant::Tenant;
use crate::{engine, upstream};

#[derive(Clone, Default)]
pub struct RequestOptions {
    pub class: Option<String>,
    /// Targets, counted from arrival. A header's wins over the class's.
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    pub timeout: Option<Duration>,
    /// How long the client says that it will wait. It is no target, and bounds only a hold for cache space.
    pub patience: Option<Duration>,
    /// How long it will wait for any bytes. Keep-alives satisfy that on a stream.
    pub read_patience: Option<Duration>,
    pub priority: i32,
    /// Those that the config gives its class, by which the class's objective is judged.
    pub class_targets: Targets,
    pub overflow: Option<Target>,
    /// `x-hopwise-cache`, or `Some(false)` for `no-store`.
    pub cache: Option<bool>,
    pub max_age: Option<Duration>,
    pub only_if_cached: bool,
    /// The query string for the replica, with its `?`.
    pub query: String,
    /// The `Content-Type` of a multipart body.
    pub form_type: Option<String>,
    /// Header lines for the replica.
    pub forwarded: Vec<u8>,
    /// One of them names a data-parallel rank, as the operator allows.
    pub names_rank: bool,
    /// Those of them that may change the answer, and so are part of its cache key.
    pub variant: Vec<u8>,
    /// The caller's own credentials, if they are for the replica to judge.
    pub credentials: Vec<u8>,
    /// `x-hopwise-timestamps` from gateways in front.
    pub stamps: String,
    /// The engine-control headers and fields that were taken out.
    pub removed: Vec<String>,
    /// Set only by the gateway itself, to warm one replica.
    pub pinned_to: Option<Destination>,
    /// Likewise: the address of the rank to warm.
    pub pinned_rank: Option<u32>,
}

/// The class of a request that names none, and whose tenant has no default.
const DEFAULT_CLASS: &str = "default";

/// A longer target means the same, and could overflow a clock.
const LONGEST_MILLIS: f64 = 366.0 * 86_400e3;

impl RequestOptions {
    pub fn read(request: &RequestHeader, tenant: &Tenant, config: &Config) -> Result<Self, ApiError> {
        let mut options = Self { forwarded: Vec::with_capacity(256), ..Self::default() };
        let connection =
            request.headers.get_all(http::header::CONNECTION).iter().map(text).collect::<Vec<_>>().join(",");
        for (name, value) in &request.headers {
            match name.as_str() {
                name @ "x-hopwise-ttft-ms" => options.ttft = Some(millis(name, value)?),
                name @ "x-hopwise-tpot-ms" => options.tpot = Some(millis(name, value)?),
                name @ "x-hopwise-timeout-ms" => options.timeout = Some(millis(name, value)?),
                "x-hopwise-class" => options.class = Some(text(value).chars().take(64).collect()),
                "x-hopwise-cache" => match text(value).to_ascii_lowercase().as_str() {
                    "on" => options.cache = options.cache.or(Some(true)),
                    "off" => options.cache = Some(false),
                    _ => return Err(Code::InvalidRequest.because("x-hopwise-cache must be `on` or `off`.")),
                },
                "x-hopwise-timestamps" => options.stamps.extend([text(value), ","]),
                name @ "x-stainless-timeout" => {
                    options.patience = patience(value);
                    options.forward(name, value, config);
                }
                name @ "x-stainless-read-timeout" => {
                    options.read_patience = patience(value);
                    options.forward(name, value, config);
                }
                "cache-control" => options.read_cache_control(text(value)),
                name @ ("authorization" | "x-api-key" | "api-key") if tenant.anonymous => {
                    line(&mut options.credentials, name, value)
                }
                "authorization" | "x-api-key" | "api-key" | "cookie" => (),
                "content-type" if Form::is_announced_by(text(value)) => {
                    options.form_type = Some(text(value).into())
                }
                // The gateway writes these itself, or must read the answer as it is.
                "host" | "content-type" | "content-encoding" | "accept-encoding" | "expect" | "origin" => (),
                "x-request-id" | "x-request-start" | "traceparent" => (),
                name if name.starts_with("x-hopwise-") || upstream::is_hop_by_hop(name, &connection) => (),
                name if tenant.config.models.is_some() && engine::is_model_header(name) => {
                    options.removed.push(name.to_owned())
                }
                name => options.forward(name, value, config),
            }
        }
        options.query = query::forwarded(request.uri.query(), tenant, &mut options.removed);
        options.apply_class(tenant, config)?;
        Ok(options)
    }

    fn forward(&mut self, name: &str, value: &HeaderValue, config: &Config) {
        let steers = engine::is_control_header(name);
        if steers && !config.server.allow_headers.iter().any(|allowed| allowed == name) {
            return self.removed.push(name.to_owned());
        }
        line(&mut self.forwarded, name, value);
        self.names_rank |= name == engine::RANK_HEADER;
        if steers || name.starts_with("anthropic-") || name == "openai-beta" {
            line(&mut self.variant, name, value);
        }
    }

    fn read_cache_control(&mut self, directives: &str) {
        for directive in directives.to_ascii_lowercase().split(',').map(str::trim) {
            let seconds =
                directive.strip_prefix("max-age=").and_then(|seconds| seconds.trim_matches('"').parse().ok());
            match (directive, seconds) {
                ("no-store", _) => self.cache = Some(false),
                ("no-cache", _) => self.max_age = Some(Duration::ZERO),
                ("only-if-cached", _) => self.only_if_cached = true,
                (_, Some(seconds)) => self.max_age = self.max_age.or(Some(Duration::from_secs(seconds))),
                _ => (),
            }
        }
    }

    fn apply_class(&mut self, tenant: &Tenant, config: &Config) -> Result<(), ApiError> {
        if let Some(name) = &self.class {
            if !config.classes.contains_key(name) {
                let usable: Vec<_> = config
                    .classes
                    .keys()
                    .map(String::as_str)
                    .filter(|name| tenant.may_use_class(name))
                    .collect();
                let hint = if usable.is_empty() {
                    "Leave it out.".into()
                } else {
                    format!("Use one of: {}.", usable.join(", "))
                };
                return Err(Code::InvalidRequest
                    .because(format!("x-hopwise-class names {name:?}, which is not a class. {hint}")));
            }
            if !tenant.may_use_class(name) {
                return Err(
                    Code::NotAllowed.because(format!("Tenant {} may not use the class {name}.", tenant.name))
                );
            }
        }
        // A tenant that is held to some classes gets the first of them, or it could escape them by naming none.
        let fallback = tenant.config.default_class.as_ref().or(tenant.config.classes.iter().flatten().next());
        let name = self.class.as_ref().or(fallback).map_or(DEFAULT_CLASS, String::as_str);
        if let Some((name, class)) = config.classes.get_key_value(name) {
            self.ttft = self.ttft.or(class.ttft.map(|time| time.0));
            self.tpot = self.tpot.or(class.tpot.map(|time| time.0));
            self.timeout = self.timeout.or(class.timeout.map(|time| time.0));
            self.class = Some(name.clone());
            self.priority = class.priority;
            self.overflow = class.overflow.clone();
            let [ttft, tpot, timeout] = [class.ttft, class.tpot, class.timeout].map(|time| Some(time?.0));
            self.class_targets = Targets { ttft, tpot, timeout };
        }
        Ok(())
    }
}

/// SDKs send this header unasked, at times with a value such as `NOT_GIVEN`, so none is an error.
fn patience(value: &HeaderValue) -> Option<Duration> {
    let seconds = text(value).parse::<f64>().ok().filter(|seconds| seconds.is_finite() && *seconds > 0.0)?;
    Some(Duration::from_secs_f64(seconds.min(LONGEST_MILLIS / 1e3)))
}

fn millis(name: &str, value: &HeaderValue) -> Result<Duration, ApiError> {
    let millis =
        text(value).parse::<f64>().ok().filter(|millis| millis.is_finite() && millis.is_sign_positive());
    let bad =
        || Code::InvalidRequest.because(format!("{name} must be a number of milliseconds, such as 2000."));
    Ok(Duration::from_secs_f64(millis.ok_or_else(bad)?.min(LONGEST_MILLIS) / 1e3))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::api::tests::{damaged, seeded};
    use crate::tenant::Tenants;

    const NAMES: &[&str] = &[
        "x-hopwise-ttft-ms",
        "x-hopwise-timeout-ms",
        "x-hopwise-class",
        "x-hopwise-cache",
        "cache-control",
        "connection",
        "authorization",
        "x-vllm-priority",
        "x-other",
    ];
    const VALUES: &[&str] =
        &["1e308", "-0", "NaN", "2.5", "on", "max-age=18446744073709551615, no-cache", "x-other, close"];

    #[test]
    fn patience_is_a_positive_number_of_seconds_or_is_ignored() {
        let read = |text| patience(&HeaderValue::from_static(text)).map(|time| time.as_secs_f64());
        assert_eq!(["600", " 2.5 ", "1e308"].map(read), [600.0, 2.5, LONGEST_MILLIS / 1e3].map(Some));
        assert_eq!(["NOT_GIVEN", "", "0", "-1", "NaN", "inf", "5s"].map(read), [None; 7]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_headers_are_read_or_refused_and_no_control_is_forwarded(
            headers in prop::collection::vec((select(NAMES), damaged(select(VALUES).prop_map(Vec::from))), 0..4),
        ) {
            let mut request = RequestHeader::build("POST", b"/", None).unwrap();
            for (name, value) in headers {
                let _ = request.append_header(name, value);
            }
            let (config, tenants) = (Config::default(), Tenants::new(None));
            tenants.apply(&config);
            match RequestOptions::read(&request, &tenants.identify([]).unwrap(), &config) {
                Ok(options) => {
                    let mut lines = options.forwarded.split_inclusive(|byte| *byte == b'\n');
                    prop_assert!(lines.all(|line| line.starts_with(b"x-other: ")));
                    prop_assert!(std::time::Instant::now().checked_add(options.ttft.max(options.timeout).unwrap_or_default()).is_some());
                }
                Err(error) => prop_assert_eq!(error.code, Code::InvalidRequest),
            }
        }
    }
}
