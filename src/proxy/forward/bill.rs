//! What a request's tenant is charged, over all of its attempts.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::config::Price;
use crate::observe::Charge;
use crate::proxy::record_guard::SharedRecord;
use crate::tenant::{Permit, TokenUsage};

/// When its last holder lets go, the tenant's account and the record get the same charge.
#[derive(Clone)]
pub struct Bill(Arc<OpenBill>);

struct OpenBill {
    /// The gateway's own calls have none.
    permit: Option<Mutex<Permit>>,
    record: SharedRecord,
}

impl Bill {
    pub fn new(permit: Option<Permit>, record: SharedRecord) -> Self {
        Self(Arc::new(OpenBill { permit: permit.map(Mutex::new), record }))
    }

    pub fn record(&self) -> &SharedRecord {
        &self.0.record
    }

    /// Replaces what is to be charged. An estimate is held to the most output that the request allows.
    pub fn charge(&self, mut usage: TokenUsage, is_output_estimated: bool) {
        let Some(mut permit) = self.0.permit.as_ref().map(Mutex::lock) else { return };
        if is_output_estimated {
            usage.output = usage.output.min(permit.max_output());
        }
        permit.used = usage;
    }

    /// Notes that the answer has had about this many tokens so far.
    pub fn grow(&self, output: u32) {
        if let Some(permit) = &self.0.permit {
            permit.lock().grow(output);
        }
    }

    pub fn charged(&self) -> TokenUsage {
        self.0.permit.as_ref().map(|permit| permit.lock().used).unwrap_or_default()
    }

    /// Books the request under the model that serves it instead.
    pub fn rebook(&self, model: Arc<str>, price: Price) {
        if let Some(permit) = &self.0.permit {
            permit.lock().rebook(model, price);
        }
    }
}

impl Drop for OpenBill {
    fn drop(&mut self) {
        let Some(permit) = self.permit.take() else { return };
        let permit = permit.into_inner();
        let booked_as = permit.booked_as();
        let (TokenUsage { prompt, cached, output, .. }, cost) = permit.charge();
        let mut record = self.record.lock();
        record.booked_as = Some(booked_as);
        if prompt > 0 || output > 0 {
            record.charge = Some(Charge { prompt, cached, output, cost });
        }
    }
}
