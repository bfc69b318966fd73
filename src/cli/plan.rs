//! `hopwise plan`, which may first record a running gateway.

use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::record;
use crate::lab;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    plan: lab::plan::Args,
    /// Record the gateway at this admin URL for --duration, and plan from that. Ctrl-C ends the recording sooner
    #[arg(long, help_heading = "Traffic", value_name = "URL", group = "traffic")]
    #[arg(conflicts_with_all = ["profile", "workload", "sessions", "length_scale"])]
    gateway: Option<String>,
    /// The gateway's server.admin_token
    #[arg(
        long,
        help_heading = "Traffic",
        env = "HOPWISE_ADMIN_TOKEN",
        hide_env_values = true,
        value_name = "TOKEN"
    )]
    admin_token: Option<String>,
    /// The authority to trust for an https --gateway [default: the system's]
    #[arg(long, help_heading = "Traffic", value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { mut plan, gateway, admin_token, ca_file } = args;
    plan.check_outputs()?;
    let Some(url) = gateway else { return lab::plan::run(&plan) };

    // The files are kept, so that another question needs no new recording.
    let folder = std::env::temp_dir().join(format!("hopwise-plan-{:08x}", fastrand::u32(..)));
    let made = std::fs::DirBuilder::new().mode(0o700).create(&folder);
    made.with_context(|| format!("cannot create {}", folder.display()))?;
    let recording = record::Args {
        url,
        duration: humantime::format_duration(plan.run_length()).to_string(),
        max_size: record::USUAL_SIZE.into(),
        pool: plan.pool.clone(),
        trace: folder.join("trace.jsonl"),
        profile: folder.join("profile.json"),
        admin_token,
        ca_file,
    };
    if let Err(error) = record::run(&recording) {
        // This fails, as it should, if anything was saved.
        let _ = std::fs::remove_dir(&folder);
        return Err(error);
    }
    exit_on_signal()?;
    plan.use_recording(recording.trace, &recording.profile)?;
    lab::plan::run(&plan)
}

/// Recording took these signals over for good, and a long search must still be stoppable.
fn exit_on_signal() -> std::io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (mut interrupt, mut terminate) = {
        let _entered = runtime.enter();
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?)
    };
    std::thread::spawn(move || {
        let code = runtime.block_on(async {
            tokio::select! {
                _ = interrupt.recv() => 130,
                _ = terminate.recv() => 143,
            }
        });
        std::process::exit(code)
    });
    Ok(())
}
