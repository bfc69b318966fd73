//! A request's call to the fleet: from the queue to the end of a replica's answer.

mod attempt;
mod bill;
mod call;
pub mod failover;
mod outcome;
mod prefill_decode;
mod rank;
pub mod refusal;
mod request_head;
mod retry;
mod settle;
mod stream;

pub use attempt::StartedResponse;
pub use call::Call;
pub use stream::UpstreamStream;
