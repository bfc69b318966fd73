//! A reader that leaves, as `head` does, is no error.

use std::process::Command;

use crate::support::*;

/// A pipe whose reader has gone.
fn closed() -> std::io::PipeWriter {
    std::io::pipe().unwrap().1
}

fn close_both(command: &mut Command) -> &mut Command {
    command.stdout(closed()).stderr(closed())
}

#[tokio::test]
async fn a_command_ends_as_it_would_have_and_says_nothing_of_the_pipe() {
    let (replica, folder) = (Mock::start(), tempfile::TempDir::new().unwrap());
    let url = replica.url();
    std::fs::write(folder.path().join("a.json"), include_str!("../../src/lab/bench/version-1.json")).unwrap();
    for (line, code) in [
        ("--help", 0),
        ("keygen", 0),
        ("keygen --json", 0),
        ("certs --force", 0),
        (&format!("check --replica {url} --connect"), 0),
        (&format!("probe {url} -n 1"), 0),
        ("bench compare a.json a.json", 0),
        ("replay --rate 1 --requests 5", 0),
        ("replay --rate 0.1 --autoscale wanted --day 1m --json", 0),
        ("check --config missing.toml", 1),
        ("no-such-command", 2),
    ] {
        let command = || {
            let mut command = hopwise(&[]);
            command.args(line.split(' ')).current_dir(folder.path());
            command
        };
        let mut process = Process::spawn_with(&mut command(), |command| command.stdout(closed()));
        assert_eq!(process.exit().await.code(), Some(code), "{line}");
        assert!(code != 0 || process.stderr().is_empty(), "{line}");
        let mut process = Process::spawn_with(&mut command(), close_both);
        assert_eq!(process.exit().await.code(), Some(code), "{line}");
    }
}

#[tokio::test]
async fn servers_keep_serving() {
    let (replica, [port, admin]) = (Mock::start(), [(); 2].map(|()| Port::reserve()));
    let listen = format!("--listen {} --admin-listen {}", port.address, admin.address);
    for (line, model) in [
        (format!("serve --replica {} {listen}", replica.url()), MODEL),
        (format!("demo --users 1 {listen}"), "sim"),
        (format!("sim --replicas 1 --port {}", port.address.port()), "sim"),
    ] {
        let mut process = Process::spawn_with(hopwise(&[]).args(line.split(' ')), close_both);
        let request = Request::stream("Hi").set("model", model).set("max_tokens", 2);
        eventually(&line, async || {
            tokio::net::TcpStream::connect(port.address).await.is_ok()
                && Connection::to(port.address).await.send(&request).await.status == 200
        })
        .await;
        if line.starts_with("serve") {
            let gateway = Endpoints { address: port.address, admin_address: admin.address };
            eventually("a lost line", async || gateway.metric("dropped_total", &[]).await > 0.0).await;
        }
        Connection::to(port.address).await.send(&request).await.ok();
        process.signal("INT");
        assert!(process.exit().await.success(), "{line}");
    }
}
