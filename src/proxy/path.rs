//! The way of a request:
//!
//! ```text
//! identify → read and scan → cache → limits → queue → place → attempt → relay → settle
//! ```
//!
//! Whatever a step takes is a guard, so leaving at any `?` gives everything back.

use http::Method;

use super::asked::Asked;
use super::call::Call;
use super::exchange::Exchange;
use super::relay::{self, Reply};
use super::{Ending, body, fetch, lookup, share};
use crate::api::{Code, Endpoint};

/// Serves one request and publishes its record, however it ends.
pub(super) async fn handle(mut exchange: Exchange<'_>) {
    // Boxed, so that what it takes to get an answer is freed while the answer streams.
    let served = match Box::pin(answer(&mut exchange)).await {
        Ok(reply) => relay::relay(&mut exchange, reply).await,
        Err(ending) => Err(ending),
    };
    if let Err(ending) = served {
        Box::pin(exchange.fail(ending)).await;
    }
}

/// Everything up to the first token.
async fn answer(exchange: &mut Exchange<'_>) -> Result<Reply, Ending> {
    exchange.check_room()?;
    let request = exchange.client.request()?;
    let Some((path, endpoint)) = Endpoint::at(request.uri.path()).filter(|_| request.method == Method::POST)
    else {
        return Box::pin(lookup::answer(exchange)).await;
    };
    exchange.notes.lock().endpoint = Some(endpoint);
    let tenant = exchange.identify()?;
    let asked = Asked::read(exchange.client.request()?, &tenant, &exchange.config)?;
    exchange.note_targets(&asked);

    let body = body::read(exchange).await?;
    let call = Call::prepare(exchange, path, endpoint, tenant, asked, body).await?;
    exchange.note_call(&call);

    match call.cache_key {
        Some(key) => Box::pin(share::answer(exchange, call, key)).await,
        None if call.asked.only_if_cached => Err(Code::NotCached
            .because("This request is not cacheable, and Cache-Control says only-if-cached.")
            .into()),
        None => {
            let permit = exchange.admit(&call.tenant, call.need.clone()).await?;
            Ok(exchange.await_first_token(fetch::fetch(&call, Some(permit))).await??)
        }
    }
}
