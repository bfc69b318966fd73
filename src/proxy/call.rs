//! A request made ready for the fleet: scanned, routed, hashed, and with its edits decided.

use std::cell::LazyCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::{Xxh3, xxh3_64_with_seed};

use super::asked::Asked;
use super::body::Body;
use super::exchange::Exchange;
use super::{Ending, Gateway, Notes, rank};
use crate::api::{ApiError, Code, Edits, Endpoint, Field, PromptSink, Scan};
use crate::cache::{self, SharedStage};
use crate::config::{CacheMode, Config};
use crate::engine::Engine;
use crate::fleet::{self, Assignment, Destination, Fleet, Role};
use crate::process::Held;
use crate::schedule::{Job, Prompt, PromptHasher, ReplicaId};
use crate::tenant::{QuotaRequest, Tenant};

pub(super) struct Call {
    pub gateway: Arc<Gateway>,
    pub notes: Notes,
    pub tenant: Arc<Tenant>,
    pub asked: Asked,
    pub arrived: Instant,
    pub path: &'static str,
    pub scan: Scan,
    pub streamed: bool,
    pub choices: u32,
    pub route: Destination,
    pub need: QuotaRequest,
    /// `None` if the answer is not to be cached.
    pub cache_key: Option<cache::Key>,
    pub stage: SharedStage,
    /// The model as the request spells it. `need` has its canonical name.
    pub model: Arc<str>,
    prompt: Prompt,
    scope: [u8; 32],
    /// Those that do not depend on the replica.
    edits: Edits,
    _memory: Held,
}

/// A longer body is scanned on another thread, so that it holds up no stream.
const INLINE_BYTES: usize = 256 << 10;

const MAX_MODEL_NAME: usize = 256;

impl Call {
    pub async fn prepare(
        exchange: &mut Exchange<'_>,
        path: &'static str,
        endpoint: Endpoint,
        tenant: Arc<Tenant>,
        asked: Asked,
        body: Body,
    ) -> Result<Self, Ending> {
        let is_short = body.bytes.len() <= INLINE_BYTES;
        let (gateway, notes) = (exchange.gateway.clone(), exchange.notes.clone());
        let make = move || Self::new(gateway, notes, (path, endpoint), tenant, asked, body);
        Ok(if is_short {
            make()
        } else {
            tokio::task::spawn_blocking(make).await.map_err(|_| Ending::ClientLeft)?
        }?)
    }

    pub fn new(
        gateway: Arc<Gateway>,
        notes: Notes,
        (path, endpoint): (&'static str, Endpoint),
        tenant: Arc<Tenant>,
        mut asked: Asked,
        body: Body,
    ) -> Result<Self, ApiError> {
        let config = gateway.config.load();
        let scan = Scan::new(endpoint, body.bytes)?;
        let model = model_name(&scan, &tenant, &gateway)?;
        let route = match asked.pinned_to.take() {
            Some(route) => route,
            None => route(&scan, &model, &tenant, &gateway)?,
        };
        let scope = tenant.prefix_scope(scan.get(Field::CacheSalt).map(|salt| salt.0));
        let served = fleet::model_key(&gateway.fleet.names_of(&route.model)[0]);
        let mut hasher = PromptHasher::new(xxh3_64_with_seed(&scope, served));
        scan.prompt(&mut hasher);
        let prompt = hasher.finish();

        let mut edits = Edits::default();
        for name in
            scan.controls().filter(|name| !config.server.allow_fields.iter().any(|allowed| allowed == name))
        {
            edits.remove(Field::Control(name));
            asked.removed.push(name.to_owned());
        }
        let cap = tenant.config.max_output_tokens.map(u32::from);
        cap.into_iter().for_each(|cap| edits.cap_output(&scan, cap));
        let need = QuotaRequest {
            price: gateway.fleet.price_of(&model),
            unlisted: !route.pool.catalog().lists(&route.model),
            counts: true,
            spends_tokens: true,
            background: scan.background(),
            prompt_bytes: prompt.bytes(),
            max_output: scan.max_output().into_iter().chain(cap).min(),
            sequences: scan.sequences(),
            model: gateway.fleet.names_of(&model)[0].clone(),
        };
        let arrived = notes.lock().timeline.start;
        let (streamed, choices, _memory) = (scan.streamed(), scan.choices(), body.memory);
        let mut call = Self {
            gateway,
            notes,
            tenant,
            asked,
            arrived,
            path,
            scan,
            streamed,
            choices,
            route,
            need,
            cache_key: None,
            stage: SharedStage::default(),
            model,
            prompt,
            scope,
            edits,
            _memory,
        };
        call.cache_key = call.is_cacheable(&config).then(|| call.hash_for_cache(&config));
        Ok(call)
    }

    fn is_cacheable(&self, config: &Config) -> bool {
        let by_default = || self.tenant.config.cache == CacheMode::Always || self.scan.deterministic();
        config.cache.is_some()
            && self.tenant.config.cache != CacheMode::Never
            && self.asked.cache.unwrap_or_else(by_default)
            && !self.scan.stateful()
    }

    fn hash_for_cache(&self, config: &Config) -> cache::Key {
        let version = |model: &str| config.models.get(model).map_or("", |model| &model.version);
        let names: [&str; 7] = [
            &self.tenant.name,
            self.path,
            &self.route.pool.name,
            &self.route.model,
            version(&self.need.model),
            version(&self.route.model),
            &self.asked.removed.join(","),
        ];
        let cap = self.need.max_output.unwrap_or(0).to_le_bytes();
        let mut prefix = Vec::with_capacity(256);
        for part in names.map(str::as_bytes).into_iter().chain([
            &self.asked.credentials[..],
            &self.asked.variant,
            &cap,
        ]) {
            prefix.extend_from_slice(&part.len().to_le_bytes());
            prefix.extend_from_slice(part);
        }
        // The body is hashed on its own, because BLAKE3 is fastest on whole aligned chunks.
        blake3::keyed_hash(blake3::hash(&prefix).as_bytes(), self.scan.body()).into()
    }

    /// How long its client says that it will wait.
    pub fn patience(&self) -> Option<Duration> {
        self.asked.read_patience.filter(|_| !self.streamed).into_iter().chain(self.asked.patience).min()
    }

    /// What the scheduler is asked to place.
    pub fn job(&self, route: &Destination, role: Role, avoid: Vec<ReplicaId>, counted_from: Instant) -> Job {
        let arrived = fleet::clock(self.arrived);
        Job {
            prompt: self.prompt.clone(),
            model: fleet::model_key(&route.model),
            route: self.scan.endpoint as u8,
            tenant: self.tenant.id,
            weight: self.tenant.config.weight.unwrap_or(1.0),
            priority: self.asked.priority,
            arrived: fleet::clock(counted_from),
            first_token_by: self.asked.ttft.map(|ttft| fleet::clock(counted_from) + ttft),
            give_up_at: self.asked.timeout.map(|timeout| arrived + timeout),
            patience: self.patience().map(|patience| patience.saturating_sub(counted_from - self.arrived)),
            retry: None,
            tpot: self.asked.tpot,
            streamed: self.streamed,
            max_output: self.need.max_output,
            body_bytes: self.scan.body().len() as u64,
            only: route.only.as_ref().filter(|replica| replica.role == role).map(|replica| replica.id),
            avoid,
        }
    }

    /// The edits for the replica and rank of `assignment`, and whether they ask for a usage event that the client did not.
    pub fn edits_for(&self, route: &Destination, assignment: &Assignment) -> (Edits, bool) {
        let (mut edits, dialect, endpoint) =
            (self.edits.clone(), assignment.replica.dialect(), self.scan.endpoint);
        rank::set_fields(assignment, &mut edits);
        if route.model != self.model {
            edits.set_text(Field::Model, &route.model);
        }
        // An unknown engine may reject a salt, but a caller that sends one knows better.
        let is_vouched_for = dialect.engine == Engine::Generic && self.scan.get(Field::CacheSalt).is_some();
        match (self.tenant.anonymous, is_vouched_for || dialect.salted.contains(&endpoint)) {
            (true, _) => (),
            (false, true) => edits.set_text(Field::CacheSalt, &hex::encode(&self.scope[..16])),
            (false, false) => edits.remove(Field::CacheSalt),
        }
        // Tenants are charged by usage, which is worth asking even an unknown engine for: the option is OpenAI's own.
        let may_ask = dialect.streams_usage || !self.tenant.anonymous;
        let adds_usage = self.streamed && endpoint.has_choices() && may_ask && !self.scan.wants_usage();
        if adds_usage {
            edits.include_usage(&self.scan);
        }
        (edits, adds_usage)
    }
}

/// What a stored response is remembered by. Another tenant cannot form it.
pub(super) fn owner_key(tenant: &Tenant, response_id: &str) -> [u64; 2] {
    let hash = blake3::keyed_hash(blake3::hash(tenant.name.as_bytes()).as_bytes(), response_id.as_bytes());
    let (words, _) = hash.as_bytes().as_chunks();
    [0, 1].map(|place| u64::from_le_bytes(words[place]))
}

pub(super) fn unknown_response() -> ApiError {
    Code::NotFound
        .because("No stored response has that id, or its replica has left. Send the conversation in full.")
}

/// Whether the tenant may use the model under any of its names.
pub(super) fn may_use(fleet: &Fleet, tenant: &Tenant, model: &str) -> bool {
    tenant.may_use_model(model) || fleet.names_of(model).iter().any(|name| tenant.may_use_model(name))
}

fn model_name(scan: &Scan, tenant: &Tenant, gateway: &Gateway) -> Result<Arc<str>, ApiError> {
    let name: Arc<str> = match scan.get(Field::Model) {
        Some(value) => value.text().filter(|name| name.len() <= MAX_MODEL_NAME).map(Into::into),
        // Engines that serve one model let it be left out.
        None => {
            let usable: Vec<_> = gateway
                .fleet
                .models()
                .into_keys()
                .filter(|name| may_use(&gateway.fleet, tenant, name))
                .collect();
            <[_; 1]>::try_from(usable).ok().map(|[name]| name)
        }
    }
    .ok_or_else(|| {
        Code::InvalidRequest.because("`model` must be the name of a model. GET /v1/models lists them.")
    })?;
    if !may_use(&gateway.fleet, tenant, &name) {
        let message = format!(
            "Tenant {} may not use the model {name:?}. GET /v1/models lists those that it may.",
            tenant.name
        );
        return Err(Code::NotAllowed.because(message));
    }
    Ok(name)
}

fn route(scan: &Scan, model: &str, tenant: &Tenant, gateway: &Gateway) -> Result<Destination, ApiError> {
    let fleet = &gateway.fleet;
    let conversation = LazyCell::new(|| {
        let mut hasher = Box::new(Xxh3::with_seed(tenant.id));
        scan.opening(&mut *hasher);
        hasher.digest()
    });
    let route = fleet
        .route(model, &|| *conversation)
        .ok_or_else(|| fleet.no_route(model, |name| may_use(&gateway.fleet, tenant, name)))?;
    let Some(previous) = scan.get(Field::PreviousResponse) else { return Ok(route) };
    match fleet.recall(&owner_key(tenant, &previous.text().unwrap_or_default())) {
        // Under a canary, the response stays on the side on which it began.
        Some(owner) if route.side.is_some() && fleet.is_side_of(model, &owner.model) => Ok(owner),
        Some(owner) if owner.only.as_ref().is_some_and(|replica| replica.profile().serves(&route.model)) => {
            Ok(Destination { model: route.model, ..owner })
        }
        // With no tenants there is nobody to keep it from, and the engine may still know it.
        None if tenant.anonymous => Ok(route),
        _ => Err(unknown_response()),
    }
}

impl PromptSink for PromptHasher {
    fn text(&mut self, text: &[u8]) {
        self.feed(text);
    }

    fn media(&mut self, data: &[u8]) {
        self.feed_opaque(data);
    }
}

impl PromptSink for Xxh3 {
    fn text(&mut self, text: &[u8]) {
        self.update(text);
    }

    fn media(&mut self, data: &[u8]) {
        self.update(data);
    }
}
