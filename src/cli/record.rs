//! `hopwise record`: a gateway's traffic and hardware profile, saved as files.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anstream::{eprintln, println};
use anyhow::{Context, bail, ensure};
use http::header::AUTHORIZATION;
use http::{HeaderValue, Method, Request, Uri};
use indicatif::ProgressBar;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::lab::client::printable_error;
use crate::schedule::ProfileFile;
use crate::upstream::{HttpClient, trust};

#[derive(clap::Args)]
pub struct Args {
    /// The gateway's admin URL
    #[arg(default_value = "http://127.0.0.1:8701")]
    pub(super) url: String,
    /// How long to record for. Ctrl-C stops sooner, and still saves
    #[arg(long, value_name = "TIME", default_value = "10m")]
    pub(super) duration: String,
    /// Stop once the recording takes this much of the gateway's memory
    #[arg(long, value_name = "SIZE", default_value = USUAL_SIZE)]
    pub(super) max_size: String,
    /// The pool to record, if the gateway has several
    #[arg(long, value_name = "NAME")]
    pub(super) pool: Option<String>,
    /// Where to save the trace. A name that ends in .gz is compressed
    #[arg(long, value_name = "FILE", default_value = "trace.jsonl")]
    pub(super) trace: PathBuf,
    /// Where to save the hardware profile
    #[arg(long, value_name = "FILE", default_value = "profile.json")]
    pub(super) profile: PathBuf,
    /// The gateway's server.admin_token
    #[arg(long, env = "HOPWISE_ADMIN_TOKEN", hide_env_values = true, value_name = "TOKEN")]
    pub(super) admin_token: Option<String>,
    /// The authority to trust for an https URL [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub(super) ca_file: Option<PathBuf>,
}

pub(super) const USUAL_SIZE: &str = "64MiB";
const POLL: Duration = Duration::from_millis(500);
/// For one answer, for a gateway that has stopped answering, and for the requests that are running at the end.
const PATIENCE: Duration = Duration::from_secs(120);
/// More than the largest trace that a gateway makes.
const MAX_ANSWER: usize = 320 << 20;

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    crate::lab::outputs::check([&args.trace, &args.profile], [])?;
    let gateway = AdminPort::new(args)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(record(&gateway, args)).with_context(|| format!("cannot record {}", args.url))?;
    Ok(ExitCode::SUCCESS)
}

async fn record(gateway: &AdminPort, args: &Args) -> anyhow::Result<()> {
    let pool =
        args.pool.as_deref().map(|pool| format!("?pool={}", utf8_percent_encode(pool, NON_ALPHANUMERIC)));
    let profile_route = format!("profile{}", pool.unwrap_or_default());
    // This finds out now whether a pool has to be named.
    gateway.call(Method::GET, &profile_route, None).await?;
    let progress = follow(gateway, args).await?;
    ensure!(progress["requests"] != 0, "no request came while it was recording, so no file was written");

    save(&args.trace, &gateway.call(Method::GET, "recording/trace", None).await?)?;
    let seconds = progress["duration_ms"].as_f64().unwrap_or_default() / 1e3;
    println!("{}: {} requests in {seconds:.0} s", args.trace.display(), progress["requests"]);
    if progress["stopped_by"] == "size" {
        eprintln!("note: the recording reached --max-size and stopped early");
    }
    let file: ProfileFile = serde_json::from_slice(&gateway.call(Method::GET, &profile_route, None).await?)?;
    save(&args.profile, (serde_json::to_string_pretty(&file)? + "\n").as_bytes())?;
    let (prefills, decodes) = (file.profile.prefill.samples, file.profile.decode.samples);
    println!("{}: {prefills} prefill samples and {decodes} decode samples", args.profile.display());
    if prefills == 0 || decodes == 0 {
        eprintln!("note: the gateway has seen too little traffic for this profile to be used");
    }
    gateway.call(Method::DELETE, "recording", None).await?;
    Ok(())
}

/// Starts a recording and waits for its end. A signal stops it, and a second gives up on running requests.
async fn follow(gateway: &AdminPort, args: &Args) -> anyhow::Result<Value> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let bounds = json!({"duration": args.duration, "max_size": args.max_size, "pool": args.pool});
    let mut progress = gateway.json(Method::POST, "recording", Some(bounds)).await?;
    eprintln!("Recording for {}. Press Ctrl-C to stop sooner.", args.duration);
    let (spinner, started) = (ProgressBar::new_spinner(), progress["started"].clone());
    let (mut ran_at, mut answered_at) = (Instant::now(), Instant::now());
    loop {
        let is_running = progress["stopped_by"] == "running";
        if is_running {
            ran_at = Instant::now();
        } else if progress["unfinished"] == 0 || ran_at.elapsed() > PATIENCE {
            break;
        }
        spinner.set_message(format!(
            "{} requests, and {} running",
            progress["requests"], progress["unfinished"]
        ));
        let is_signalled = tokio::select! {
            _ = interrupt.recv() => true,
            _ = terminate.recv() => true,
            () = tokio::time::sleep(POLL) => false,
        };
        if is_signalled && !is_running {
            break;
        }
        let (method, route) =
            if is_signalled { (Method::POST, "recording/stop") } else { (Method::GET, "recording") };
        match gateway.json(method, route, None).await {
            Ok(latest) => progress = latest,
            // The recording goes on while the admin port is out of reach.
            Err(error) if !error.is::<Refusal>() && !is_signalled && answered_at.elapsed() < PATIENCE => {
                continue;
            }
            Err(error) => return Err(error.context("the recording was lost; has the gateway restarted?")),
        }
        answered_at = Instant::now();
        ensure!(progress["started"] == started, "another recording has replaced this one");
    }
    spinner.finish_and_clear();
    Ok(progress)
}

fn save(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let write = || {
        if path.extension().is_none_or(|extension| extension != "gz") {
            return std::fs::write(path, bytes);
        }
        let mut file =
            flate2::write::GzEncoder::new(std::fs::File::create(path)?, flate2::Compression::default());
        file.write_all(bytes)?;
        file.try_finish()
    };
    write().with_context(|| format!("cannot write {}; the gateway still has the recording", path.display()))
}

struct AdminPort {
    client: HttpClient,
    base: String,
    token: Option<HeaderValue>,
}

#[derive(Debug, thiserror::Error)]
#[error("it answered {0}: {1}")]
struct Refusal(http::StatusCode, String);

impl AdminPort {
    fn new(args: &Args) -> anyhow::Result<Self> {
        ensure!(
            !args.url.contains('@'),
            "a URL may not hold a password: use --admin-token or HOPWISE_ADMIN_TOKEN"
        );
        let url = if args.url.contains("://") { args.url.clone() } else { format!("http://{}", args.url) };
        let url: Uri = url.parse().context("the URL should look like http://127.0.0.1:8701")?;
        ensure!(matches!(url.scheme_str(), Some("http" | "https")), "a URL starts with http:// or https://");
        let token = args.admin_token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let token = token.map(|token| HeaderValue::from_bytes(format!("Bearer {token}").as_bytes()));
        Ok(Self {
            client: HttpClient::new(&url, || trust::client_config(trust::roots(args.ca_file.as_deref())?))?,
            base: url.path().trim_end_matches('/').into(),
            token: token.transpose().context("the admin token cannot go in a header")?,
        })
    }

    async fn json(&self, method: Method, route: &str, body: Option<Value>) -> anyhow::Result<Value> {
        let answer = self.call(method, route, body).await?;
        serde_json::from_slice(&answer).context("its answer is not JSON. Is this the admin port?")
    }

    async fn call(&self, method: Method, route: &str, body: Option<Value>) -> anyhow::Result<Vec<u8>> {
        let body = bytes::Bytes::from(body.map(|body| body.to_string()).unwrap_or_default());
        let mut request =
            Request::builder().method(method).uri(format!("{}/api/{route}", self.base)).body(body)?;
        request.headers_mut().extend(self.token.clone().map(|token| (AUTHORIZATION, token)));
        let ask = async {
            let (head, body) = self.client.send(&request).await?.into_parts();
            anyhow::Ok((head, body.collect(MAX_ANSWER).await.context("its answer was cut short")?))
        };
        let (http::response::Parts { status, headers, .. }, body) =
            tokio::time::timeout(PATIENCE, ask).await.context("it did not answer in time")??;
        if status == 401 {
            bail!(
                "it wants the admin token, in --admin-token or HOPWISE_ADMIN_TOKEN. Is this the admin port?"
            );
        }
        ensure!(
            !headers.contains_key("server-timing") || status != 404,
            "this is the port for clients; give the admin port, which is 8701 by default"
        );
        ensure!(status.is_success(), Refusal(status, printable_error(&body)));
        Ok(body)
    }
}
