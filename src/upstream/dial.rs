//! A TCP connection to whichever of a name's addresses answers first, as in RFC 8305.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long an address may stay silent before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);

/// The most attempts, and so descriptors, at once. Further addresses wait for one of them to fail.
const MAX_RACING: usize = 4;

pub(super) async fn dial(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let socket = race(addresses.into_iter().map(TcpStream::connect)).await?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

async fn race<T>(mut untried: impl ExactSizeIterator<Item: Future<Output = io::Result<T>>>) -> io::Result<T> {
    let mut racing = FuturesUnordered::new();
    let mut failure = None;
    loop {
        racing.extend(untried.next());
        let ended = if untried.len() > 0 && racing.len() < MAX_RACING {
            let Ok(ended) = timeout(HEAD_START, racing.next()).await else { continue };
            ended
        } else {
            racing.next().await
        };
        match ended {
            Some(Ok(socket)) => return Ok(socket),
            // A refusal says more than that this host has no IPv6.
            Some(Err(error)) if failure.is_none() || error.kind() == io::ErrorKind::ConnectionRefused => {
                failure = Some(error);
            }
            Some(Err(_)) => (),
            None => return Err(failure.unwrap_or_else(|| io::ErrorKind::NotFound.into())),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::{self, ConnectionRefused, NetworkUnreachable, NotFound, TimedOut};

    use tokio::time::{Instant, sleep};

    use super::*;

    type Ending = Result<&'static str, ErrorKind>;

    /// Races attempts that each end after some milliseconds. Gives the result, and when it came.
    async fn run(attempts: &[(u64, Ending)]) -> (Ending, u128) {
        let start = Instant::now();
        let attempts = attempts.iter().map(async |(millis, ending)| {
            sleep(Duration::from_millis(*millis)).await;
            ending.map_err(io::Error::from)
        });
        (race(attempts).await.map_err(|error| error.kind()), start.elapsed().as_millis())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_address_costs_only_its_head_start_and_a_slow_one_can_still_win() {
        let silent = (60_000, Err(TimedOut));
        assert_eq!(run(&[silent, (10, Ok("second"))]).await, (Ok("second"), 310));
        assert_eq!(run(&[(400, Ok("first")), silent]).await, (Ok("first"), 400));
        assert_eq!(run(&[silent, silent, silent, silent, (10, Ok("fifth"))]).await, (Ok("fifth"), 60_010));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_moves_on_at_once_and_a_refusal_is_the_one_reported() {
        let [unreachable, refused] = [NetworkUnreachable, ConnectionRefused].map(|kind| (1, Err(kind)));
        assert_eq!(run(&[unreachable, refused, unreachable]).await, (Err(ConnectionRefused), 3));
        assert_eq!(run(&[]).await, (Err(NotFound), 0));
    }
}
