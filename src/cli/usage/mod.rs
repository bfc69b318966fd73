//! `hopwise usage`: one report from the ledgers of one or several gateways.

mod format;

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anstream::eprintln;
use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{HeaderValue, Request, Uri};
use jiff::Timestamp;
use jiff::tz::Offset;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::ledger::{self, Period, Query, Report};
use crate::upstream::{HttpClient, trust};
use format::Format;

#[derive(clap::Args)]
pub struct Args {
    /// Gateways' admin URLs or state folders, whose usage is added up
    #[arg(value_name = "URL_OR_FOLDER", default_value = "http://127.0.0.1:8701")]
    sources: Vec<String>,
    /// A span of the calendar in UTC, with weeks from Monday [default: all time]
    #[arg(long, conflicts_with_all = ["since", "until"])]
    period: Option<Period>,
    /// The start: a date (2026-03-01), a time (2026-03-01T09:00:00Z) or an age (7d)
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// The end, which is not included
    #[arg(long, value_name = "WHEN")]
    until: Option<String>,
    /// What to group by, with commas between: tenant, key, model, pool, month, day, hour
    #[arg(long, value_name = "NAMES", default_value = "tenant")]
    by: String,
    /// Only this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// How to print it
    #[arg(long, default_value = "table")]
    format: Format,
    /// The gateways' server.admin_token
    #[arg(long, env = "HOPWISE_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    admin_token: Option<String>,
    /// The authority to trust for https URLs [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

const PATIENCE: Duration = Duration::from_secs(120);

/// More than the largest report that a gateway makes.
const MAX_ANSWER: usize = 128 << 20;

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let query = args.query()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut total = Report::new(query.by.clone());
    let mut counted = HashMap::new();
    // A source that fails is an error, because a sum without it would pass for the whole.
    for source in &args.sources {
        ensure!(
            !(source.contains("://") && source.contains('@')),
            "a URL may not hold a password: use --admin-token or HOPWISE_ADMIN_TOKEN"
        );
        ensure!(
            source.contains("://") || Path::new(source).is_dir(),
            "{source} is neither a gateway's state_dir nor a URL such as http://127.0.0.1:8701"
        );
        let read = if source.contains("://") {
            let patient = async { tokio::time::timeout(PATIENCE, fetch(source, &query, args)).await };
            runtime.block_on(patient).context("it did not answer in time").flatten()
        } else {
            ledger::read(Path::new(source), &query).map(|(report, id)| (report, id.to_string()))
        };
        let (report, id) = read.with_context(|| format!("cannot get usage from {source}"))?;
        match counted.insert(id, source) {
            Some(other) => eprintln!("note: {source} has the same ledger as {other}, so it is counted once"),
            None => total.merge(report)?,
        }
    }
    match std::io::stdout().write_all(args.format.render(&total, &query)?.as_bytes()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => (),
        written => written?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Args {
    fn query(&self) -> anyhow::Result<Query> {
        let (since, until) = match self.period {
            Some(period) => {
                let (first, end) = period.dates(Offset::UTC.to_datetime(Timestamp::now()).date());
                (first.to_string(), end.to_string())
            }
            None => (self.since.clone().unwrap_or_default(), self.until.clone().unwrap_or_default()),
        };
        Query::parse(&since, &until, &self.by, self.tenant.as_deref().unwrap_or_default())
    }
}

/// A gateway's report, and the id of its ledger.
async fn fetch(url: &str, query: &Query, args: &Args) -> anyhow::Result<(Report, String)> {
    let url: Uri = url.parse().context("it is not a URL")?;
    ensure!(matches!(url.scheme_str(), Some("http" | "https")), "a URL starts with http:// or https://");
    let client = HttpClient::new(&url, || trust::client_config(trust::roots(args.ca_file.as_deref())?))?;
    let base = url.path().trim_end_matches('/').trim_end_matches("/api/usage");
    let mut request = Request::get(format!("{base}/api/usage?{}", query_string(query))).body(Bytes::new())?;
    if let Some(token) = args.admin_token.as_deref().map(str::trim).filter(|token| !token.is_empty()) {
        let value = HeaderValue::from_bytes(format!("Bearer {token}").as_bytes());
        request.headers_mut().insert(AUTHORIZATION, value.context("the admin token cannot go in a header")?);
    }
    let (head, body) = client.send(&request).await?.into_parts();
    let body = body.collect(MAX_ANSWER).await.context("its answer was cut short")?;
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    if head.status == 401 {
        bail!("it wants the admin token, in --admin-token or HOPWISE_ADMIN_TOKEN. Is this the admin port?");
    }
    if !head.status.is_success() {
        let message = answer["error"]["message"].as_str().unwrap_or("Is this the admin port?");
        bail!("it answered {}: {}", head.status, format::printable(message));
    }
    let (Some(rows), Some(id)) = (answer["rows"].as_array(), answer["ledger_id"].as_str()) else {
        bail!("its answer is not a usage report. Is this the admin port?");
    };
    Ok((Report::from_json(query.by.clone(), rows)?, id.to_owned()))
}

/// Its times are exact, so that every gateway is asked about the same span.
fn query_string(query: &Query) -> String {
    let [since, until] = [query.since, query.until].map(|time| time.map(format::time).unwrap_or_default());
    let by: Vec<_> = query.by.iter().map(|dimension| dimension.name()).collect();
    let tenant = utf8_percent_encode(query.tenant.as_deref().unwrap_or_default(), NON_ALPHANUMERIC);
    format!("since={since}&until={until}&by={}&tenant={tenant}", by.join(","))
}
