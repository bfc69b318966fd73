//! What a request's tenant is charged, over all of its attempts.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Price;
use crate::tenant::{Permit, TokenUsage};

/// The tenant is charged, and its reservation given back, when the last holder lets go.
#[derive(Clone)]
pub struct Bill(Arc<Mutex<Option<Permit>>>);

impl Bill {
    /// The gateway's own calls have no permit.
    pub fn new(permit: Option<Permit>) -> Self {
        Self(Arc::new(permit.into()))
    }

    /// Replaces what is to be charged. An estimate is held to the most output that the request allows.
    pub fn charge(&self, mut usage: TokenUsage, is_output_estimated: bool) {
        if let Some(permit) = &mut *self.0.lock() {
            if is_output_estimated {
                usage.output = usage.output.min(permit.max_output());
            }
            permit.used = usage;
        }
    }

    /// Books the request under the model that serves it instead.
    pub fn rebook(&self, model: Arc<str>, price: Price) {
        if let Some(permit) = &mut *self.0.lock() {
            permit.rebook(model, price);
        }
    }
}
