//! A request's call to the fleet: from the queue to the end of a replica's answer.

mod answer;
mod attempt;
mod bill;
mod call;
pub mod counting;
pub mod failover;
mod fallback;
mod holdback;
mod itinerary;
mod outcome;
mod output_cap;
mod prefill_decode;
mod provider;
mod rank;
pub mod refusal;
mod request_head;
mod resume;
mod retry;
mod screen;
mod settle;
mod stream;

pub use answer::Answer;
pub use attempt::StartedResponse;
pub use call::Call;
