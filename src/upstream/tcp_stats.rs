//! What the kernel says of a connection's round trip and losses.

use std::time::Duration;

use pingora_core::protocols::l4::ext::TCP_INFO;

/// What the kernel and TLS say about a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct TcpStats {
    /// Only for the request that opened a client's connection.
    pub handshake: Option<Duration>,
    pub rtt: Option<Duration>,
    /// Segments that the gateway had to send again.
    pub retransmits: u32,
}

impl TcpStats {
    /// Takes in what the kernel says of a socket. `counted` is how many of its retransmits were put down to a request before.
    pub fn measure(&mut self, info: Option<TCP_INFO>, counted: &mut u32) {
        // Other systems answer with zeros.
        if let Some(info) = info.filter(|info| info.tcpi_rtt > 0) {
            self.rtt = Some(round_trip(info.tcpi_rtt, info.tcpi_min_rtt));
            self.retransmits += info.tcpi_total_retrans.saturating_sub(*counted);
            *counted = info.tcpi_total_retrans;
        }
    }
}

/// A peer with nothing to send yet, such as an engine in prefill, delays its ACK by up to this many microseconds.
const DELAYED_ACK: u32 = 45_000;

/// The kernel's mean counts delayed ACKs as network time, and its minimum misses a link that has got
/// slower. So the mean is believed only where delayed ACKs cannot explain it.
fn round_trip(mean: u32, least: u32) -> Duration {
    let is_explained = (1..=mean).contains(&least) && mean - least <= DELAYED_ACK;
    Duration::from_micros(if is_explained { least } else { mean }.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delayed_ack_is_not_network_time_but_a_link_that_got_slower_is() {
        // Old kernels leave the minimum at zero, and new ones begin it at the highest value.
        for (mean, least, believed) in
            [(39_000, 1000, 1), (200_000, 1000, 200), (7000, 0, 7), (7000, u32::MAX, 7)]
        {
            assert_eq!(round_trip(mean, least), Duration::from_millis(believed));
        }
    }
}
