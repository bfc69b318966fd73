//! The client's end of a request, over HTTP/1 or HTTP/2.

mod alarm;
mod connection;
pub mod response_head;
mod write;

pub use connection::Downstream;
