//! The config files that the packages ship, run by local processes under their containers' names.

use super::*;

async fn run_stack(which: &str, tools: &[&str]) {
    let found: Option<Vec<_>> =
        tools.iter().chain(&["curl", "ip", "valkey-server"]).map(|name| tool(name)).collect();
    let namespaces = ["--mount", "--net", "--pid", "--fork", "--kill-child"];
    let Some(mut command) = found.and_then(|_| unshare(&namespaces)) else { return };
    command.args(["bash", "tests/it/ops/stack.sh", which, env!("CARGO_BIN_EXE_hopwise")]);
    let mut process = Process::spawn(command.current_dir(env!("CARGO_MANIFEST_DIR")));
    // The script gives up by itself, and may take longer than one wait of the harness.
    while process.is_running() {
        pause(50).await;
    }
    assert!(process.exit().await.success(), "{}", process.stdout());
}

#[tokio::test]
async fn the_compose_config_files_work_together() {
    run_stack("compose", &["prometheus"]).await;
}

#[tokio::test]
async fn the_kubernetes_config_serves_with_its_secrets() {
    run_stack("kubernetes", &[]).await;
}
