//! The next place that a request may go to: by its model's `fallback`, and then by its class's `overflow`.

use std::sync::Arc;

use crate::api::Field;
use crate::config::Target;
use crate::fleet::Destination;
use crate::proxy::auth;
use crate::proxy::request::PreparedRequest;

pub(super) struct Itinerary<'a> {
    pub request: &'a PreparedRequest,
    pub at: &'a Destination,
    pub progress: Progress,
}

/// How far down its list a call has come.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// The entries of the model's `fallback` that are behind it.
    passed: usize,
    pub has_overflowed: bool,
}

/// A place that the request may go to.
pub(super) struct Step {
    pub destination: Destination,
    /// The name under which it is booked and priced there.
    pub name: Arc<str>,
    pub progress: Progress,
}

impl Itinerary<'_> {
    /// One that is down is passed over, so that the error is that of a place which was really tried.
    pub fn next_fallback(&self) -> Option<Step> {
        let scan = &self.request.scan;
        // What a replica has stored is unknown anywhere else.
        let has_state = scan.get(Field::PreviousResponse).or(scan.get(Field::Conversation)).is_some();
        if has_state || self.progress.has_overflowed {
            return None;
        }
        let targets = self.request.gateway.fleet.fallback_of(&self.request.model);
        let left = targets.iter().zip(1..).skip(self.progress.passed);
        left.filter_map(|(target, passed)| self.step(target, Progress { passed, has_overflowed: false }))
            .find(|Step { destination: Destination { pool, model, .. }, .. }| {
                pool.is_changing() || pool.catalog().replicas(model) > 0
            })
    }

    /// A class's overflow is tried once.
    pub fn overflow(&self) -> Option<Step> {
        let target = self.request.options.overflow.as_ref().filter(|_| !self.progress.has_overflowed)?;
        let progress = Progress { has_overflowed: true, ..self.progress };
        if self.request.scan.endpoint.generates() {
            return self.step(target, progress);
        }
        // Another model's vectors or scores would look right and be wrong, and a class knows nothing of models.
        let same_model = Target { pool: Some(target.pool.clone()?), model: None };
        self.step(&same_model, progress)
            .filter(|Step { destination, .. }| destination.pool.catalog().lists(&destination.model))
    }

    fn step(&self, target: &Target, progress: Progress) -> Option<Step> {
        let (request, fleet) = (self.request, &self.request.gateway.fleet);
        let (first, endpoint) = (&request.destination, request.scan.endpoint);
        let destination = fleet.fallback(target, &first.model, self.at)?;
        let is_same_model = destination.model == first.model;
        if !is_same_model && !endpoint.generates() && target.model.is_none() {
            return None;
        }
        if endpoint.is_ollama() && destination.ollama_replicas().next().is_none() {
            return None;
        }
        let name: Arc<str> = match &target.model {
            Some(name) => name.as_str().into(),
            None if is_same_model => request.model.clone(),
            None => destination.model.clone(),
        };
        let is_allowed = is_same_model
            || destination.pool.settings().config.private
            || auth::may_use(fleet, &request.tenant, &name);
        let is_payable = request.tenant.can_pay(fleet.stated_price(&name));
        (is_allowed && is_payable).then_some(Step { destination, name, progress })
    }
}
