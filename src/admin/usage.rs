//! `/api/usage`: what the ledger holds.

use axum::extract::rejection::QueryRejection;
use axum::extract::{self, State};
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderName};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::spending::aside;
use super::{Problem, Shared};
use crate::input;
use crate::ledger::{Ledger, Query, Report, TooManyRows};

/// A misspelt name is refused, because ignoring it would report all time as if it were a week.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Parameters {
    since: String,
    until: String,
    by: String,
    tenant: String,
}

#[derive(Serialize)]
struct Body<'a> {
    rows: Report,
    /// Lets a reader of several gateways count a file that they share once.
    ledger_id: Option<&'a str>,
}

pub(super) async fn usage(
    State(admin): Shared,
    parameters: Result<extract::Query<Parameters>, QueryRejection>,
) -> Result<([(HeaderName, &'static str); 1], String), Problem> {
    let bad_request =
        |message| Problem(StatusCode::BAD_REQUEST, format!("The query is not valid: {message}."));
    let Parameters { since, until, by, tenant } =
        parameters.map_err(|error| bad_request(input::plain(&error.body_text())))?.0;
    let query = Query::parse(&since, &until, &by, &tenant).map_err(|error| bad_request(error.to_string()))?;
    let Some(ledger) = admin.observer.ledger.clone() else {
        let message = "This gateway keeps no usage ledger. Set server.state_dir to give it one.";
        return Err(Problem(StatusCode::NOT_FOUND, message.into()));
    };
    let render = move || {
        let rows = ledger.report(&query)?;
        anyhow::Ok(serde_json::to_string(&Body { rows, ledger_id: ledger.id().as_deref() })?)
    };
    match aside(render).await? {
        Ok(body) => Ok(([(CONTENT_TYPE, "application/json")], body)),
        Err(error) if error.is::<TooManyRows>() => Err(bad_request(error.to_string())),
        Err(error) => Err(Problem(StatusCode::SERVICE_UNAVAILABLE, format!("The ledger fails: {error:#}."))),
    }
}

/// The ledger's part of `/api/status`.
pub(super) fn status(ledger: &Ledger) -> Value {
    let health = ledger.health();
    json!({"error": health.error, "unwritten_rows": health.unwritten_rows, "lost_requests": health.lost_requests})
}
