//! Jobs that wait: who is admitted, in which order, and when each is dispatched, held or refused.

pub mod admit;
mod demand;
pub mod dispatch;
pub mod fair;
pub mod hold;
pub mod reserve;
pub(super) mod shares;
pub mod stranded;
