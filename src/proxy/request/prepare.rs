//! A request made ready for the fleet: scanned, routed, hashed, and with its edits decided.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::body::Body;
use super::cache_key::KeyParts;
use super::headers::RequestOptions;
use super::{guards, prompt, routing};
use crate::api::{ApiError, Edits, Endpoint, Field, Form, Scan};
use crate::cache::{self, SharedStage};
use crate::config;
use crate::engine::{Dialect, Engine};
use crate::fleet::{self, Destination};
use crate::process::{Held, Resource};
use crate::proxy::abort::Abort;
use crate::proxy::auth;
use crate::proxy::gateway::Gateway;
use crate::proxy::record_guard::SharedRecord;
use crate::schedule::Prompt;
use crate::tenant::{QuotaRequest, Tenant};

/// A request as it came.
pub struct Arrival {
    pub gateway: Arc<Gateway>,
    pub record: SharedRecord,
    pub arrived: Instant,
    pub path: Cow<'static, str>,
    pub endpoint: Endpoint,
    pub tenant: Arc<Tenant>,
    pub options: RequestOptions,
    pub body: Body,
}

pub struct PreparedRequest {
    pub gateway: Arc<Gateway>,
    pub record: SharedRecord,
    pub tenant: Arc<Tenant>,
    pub options: RequestOptions,
    pub arrived: Instant,
    pub path: Cow<'static, str>,
    pub scan: Scan,
    pub streamed: bool,
    pub choices: u32,
    /// As the request spells it. `quota` has its canonical name.
    pub model: Arc<str>,
    pub destination: Destination,
    pub quota: QuotaRequest,
    /// `None` if the answer is not to be cached.
    pub cache_key: Option<cache::Key>,
    pub stage: SharedStage,
    pub prompt: Prompt,
    /// Equal for repeats of one request.
    pub fingerprint: u64,
    scope: [u8; 32],
    /// Those that do not depend on the replica.
    edits: Edits,
    /// Its body's. Whatever else the request holds is a sibling of this.
    pub memory: Held,
}

/// A longer body is scanned on another thread, so that it holds up no stream. This much takes about half a millisecond.
const INLINE_BYTES: usize = 1 << 20;

const FINGERPRINT_BYTES: usize = 512;

impl PreparedRequest {
    pub async fn prepare(arrival: Arrival) -> Result<Arc<Self>, Abort> {
        let prepared = if arrival.body.bytes.len() <= INLINE_BYTES {
            Self::new(arrival)
        } else {
            tokio::task::spawn_blocking(|| Self::new(arrival)).await.map_err(|_| Abort::Internal)?
        };
        Ok(prepared?)
    }

    pub fn new(arrival: Arrival) -> Result<Arc<Self>, ApiError> {
        let Arrival { gateway, record, arrived, path, endpoint, tenant, mut options, body } = arrival;
        let config = gateway.config.load();
        let fingerprint = fingerprint(&body.bytes);
        let scan = match options.form_type.as_deref().filter(|_| endpoint.takes_forms()) {
            Some(content_type) => {
                let _parsers_copy = body.memory.sibling(Resource::Memory).with(body.bytes.len());
                Scan::of_form(endpoint, Form::parse(content_type, body.bytes)?)?
            }
            None => Scan::new(endpoint, body.bytes)?,
        };
        let model = auth::authorize_model(&scan, &tenant, &gateway.fleet)?;
        let destination = match options.pinned_to.take() {
            Some(destination) => destination,
            None => routing::destination(&scan, &model, &tenant, &gateway.fleet)?,
        };
        let scope = tenant.prefix_scope(scan.get(Field::CacheSalt).map(|salt| salt.0));
        let served = fleet::model_key(&gateway.fleet.names_of(&destination.model)[0]);
        let prompt_scope = xxh3_64_with_seed(&scope, served);
        let (prompt, size) = prompt::read(&scan, prompt_scope);
        if let Some(recorded) = gateway.observer.recorder.read_prompt(arrived, &scan, prompt_scope) {
            // A resumed stream or a fallback comes here again, with a body that the client did not send.
            record.lock().recorded_prompt.get_or_insert(recorded);
        }

        let edits = guards::edits(&scan, &tenant, &config, &mut options.removed)?;
        let cap = tenant.config.max_output_tokens.map(u32::from);
        let price = gateway.fleet.served_price(&model, &destination.model);
        if !endpoint.only_counts() && !tenant.can_pay(price) {
            return Err(crate::api::Code::NotAllowed.because(format!(
                "Tenant {} has a budget in money, and this model has no price. Ask the operator to set one under [models].",
                tenant.name
            )));
        }
        let quota = QuotaRequest {
            price: price.unwrap_or_default(),
            unlisted: !destination.pool.catalog().lists(&destination.model),
            counts: true,
            spends_tokens: !endpoint.only_counts(),
            background: scan.background(),
            prompt: size,
            max_output: scan.max_output().into_iter().chain(cap).min(),
            sequences: scan.sequences(),
            model: gateway.fleet.names_of(&model)[0].clone(),
        };
        let parts = KeyParts {
            tenant: &tenant,
            options: &options,
            path: &path,
            scan: &scan,
            destination: &destination,
            quota: &quota,
        };
        Ok(Arc::new(Self {
            fingerprint,
            cache_key: parts.key(&config),
            streamed: scan.streamed(),
            choices: scan.choices(),
            stage: SharedStage::default(),
            memory: body.memory,
            gateway,
            record,
            tenant,
            options,
            arrived,
            path,
            scan,
            model,
            destination,
            quota,
            prompt,
            scope,
            edits,
        }))
    }

    /// A request of the same client with another body, which goes to `destination` and is not cached.
    pub async fn with_body(&self, bytes: Vec<u8>, destination: Destination) -> Result<Arc<Self>, Abort> {
        let options =
            RequestOptions { cache: Some(false), pinned_to: Some(destination), ..self.options.clone() };
        let arrival = Arrival {
            gateway: self.gateway.clone(),
            record: self.record.clone(),
            arrived: self.arrived,
            path: self.path.clone(),
            endpoint: self.scan.endpoint,
            tenant: self.tenant.clone(),
            options,
            body: Body {
                memory: self.memory.sibling(Resource::Bodies).with(bytes.len()),
                bytes: bytes.into(),
            },
        };
        Self::prepare(arrival).await
    }

    /// How long its client says that it will wait.
    pub fn patience(&self) -> Option<Duration> {
        self.options.read_patience.filter(|_| !self.streamed).into_iter().chain(self.options.patience).min()
    }

    /// The edits for a replica that speaks `dialect` and knows the model as `model`.
    pub fn edits_for(&self, model: &str, dialect: &Dialect) -> Edits {
        let mut edits = self.edits.clone();
        // Whatever the request says, the replica is asked in plain letters for the model that was authorised.
        if !self.scan.names_model(model) {
            edits.set_text(Field::Model, model);
        }
        if !self.tenant.anonymous {
            // An unknown engine may reject a salt, but a caller that sends one knows better.
            let is_vouched_for =
                dialect.engine == Engine::Generic && self.scan.get(Field::CacheSalt).is_some();
            if is_vouched_for || dialect.salt_header.is_none() && dialect.salted.contains(&self.scan.endpoint)
            {
                edits.set_text(Field::CacheSalt, &self.salt());
            } else {
                edits.remove(Field::CacheSalt);
            }
        }
        if self.adds_usage(dialect) {
            edits.include_usage(&self.scan);
        }
        edits
    }

    /// The header that carries its salt, with the value, for an engine that takes it so.
    pub fn salt_header(&self, dialect: &Dialect) -> Option<(&'static str, String)> {
        let is_salted = !self.tenant.anonymous && dialect.salted.contains(&self.scan.endpoint);
        dialect.salt_header.filter(|_| is_salted).map(|name| (name, self.salt()))
    }

    fn salt(&self) -> String {
        hex::encode(&self.scope[..16])
    }

    /// How long its answer may be silent on a replica that speaks `dialect`.
    pub fn stall_timeout(&self, pool: &config::Pool, dialect: &Dialect) -> config::Time {
        pool.stall_timeout(dialect.holds_tool_calls && self.scan.get(Field::Tools).is_some())
    }

    /// Whether the gateway asks for a usage event that the client did not.
    pub fn adds_usage(&self, dialect: &Dialect) -> bool {
        // Tenants are charged by usage, which is worth asking even an unknown engine for: the option is OpenAI's own.
        let may_ask = dialect.streams_usage || !self.tenant.anonymous;
        self.streamed && self.scan.endpoint.has_choices() && may_ask && !self.scan.wants_usage()
    }
}

/// A body's length and its two ends tell requests apart well enough, at a cost that does not grow with it.
fn fingerprint(body: &[u8]) -> u64 {
    let (front, rest) = body.split_at(body.len().min(FINGERPRINT_BYTES));
    let back = &rest[rest.len().saturating_sub(FINGERPRINT_BYTES)..];
    xxh3_64_with_seed(back, xxh3_64_with_seed(front, body.len() as u64))
}
