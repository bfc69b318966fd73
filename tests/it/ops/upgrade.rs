//! A new process on the old one's sockets.

use std::cell::Cell;
use std::process::Command;

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::net::UnixDatagram;

use super::*;

/// Fixed ports and a config, which one process after another serves.
pub struct Site {
    pub folder: TempDir,
    ports: [Port; 2],
}

impl Site {
    fn new(replica: &Mock) -> Self {
        Self::with(&pool("main", &[replica]))
    }

    pub fn with(config: &str) -> Self {
        let site = Self { folder: TempDir::new().unwrap(), ports: [Port::reserve(), Port::reserve()] };
        site.write("bad.toml", &format!("{config}pools.main.ca_file = 'bad.toml'"));
        site.write("good.toml", config);
        site
    }

    pub fn write(&self, file: &str, config: &str) {
        let config = format!("server.access_log = 'off'\nserver.upgrade_dir = 'run'\n{config}");
        std::fs::write(self.folder.path().join(file), config).unwrap();
    }

    /// A successor that has the sockets, and is frozen before it has found its replica.
    async fn frozen_successor(&self, replica: &Mock) -> Process {
        let gate = Gate::new();
        replica.page("/health", Script::new().wait(&gate).then(Script::response(200, "", "")));
        self.write("next.toml", &pool("main", &[replica]));
        let process = self.spawn(&mut hopwise(&["serve", "--config", "next.toml", "--upgrade"]));
        eventually("its first probe", async || !replica.probes().is_empty()).await;
        process.signal("STOP");
        gate.open();
        process
    }

    pub fn endpoints(&self) -> Endpoints {
        Endpoints { address: self.ports[0].address, admin_address: self.ports[1].address }
    }

    pub fn spawn(&self, command: &mut Command) -> Process {
        let [address, admin] = self.ports.each_ref().map(|port| port.address.to_string());
        Process::spawn(
            command.args(["--listen", &address, "--admin-listen", &admin]).current_dir(&self.folder),
        )
    }

    pub async fn serve(&self, flags: &[&str]) -> Process {
        let mut process = self.spawn(hopwise(&["serve", "--config", "good.toml"]).args(flags));
        Endpoints::of(&mut process).await.await_all_up().await;
        process
    }

    async fn await_pid(&self, pid: u32) {
        eventually("the successor to answer", async || {
            self.endpoints().api("/api/status").await["pid"] == pid
        })
        .await;
    }
}

#[tokio::test]
async fn an_upgrade_under_load_loses_no_request() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let site = Site::new(&replica);
    let (mut first, gateway) = (site.serve(&[]).await, site.endpoints());
    replica.next(held(&gate));
    let stream = begin(&gateway, &Request::stream("Hi")).await;

    let (answered, done) = (&Cell::new(0), &Cell::new(false));
    let client = |keeps_alive: bool| async move {
        let mut connection = gateway.connect().await;
        while !done.get() {
            let response = connection.send(&Request::stream("Hi")).await.ok();
            assert_eq!(response.content(), "Hello");
            answered.set(answered.get() + 1);
            pause(5).await;
            if !keeps_alive || response.headers.get("connection") == Some("close") {
                connection = gateway.connect().await;
            }
        }
    };
    let more_load = async || {
        let goal = answered.get() + 50;
        eventually("more answers", async || answered.get() >= goal).await;
    };
    let upgrade_twice = async {
        more_load().await;
        let mut second = site.serve(&["--upgrade"]).await;
        more_load().await;
        let third = site.serve(&["--upgrade"]).await;
        assert!(second.exit().await.success());
        assert!(first.is_running(), "it still has a stream");
        gate.open();
        assert_ends_whole(stream).await;
        assert!(first.exit().await.success());
        more_load().await;
        done.set(true);
        third
    };
    let (_, third) = tokio::join!(join_all([true, true, false, false].map(client)), upgrade_twice);
    site.await_pid(third.id()).await;
    assert_eq!(replica.deliveries(), answered.get() + 1, "each request must reach a replica once");
}

#[tokio::test]
async fn a_successor_that_fails_changes_nothing() {
    let replica = Mock::start();
    let site = Site::new(&replica);
    let mut old = site.serve(&[]).await;
    // It has the sockets by the time that it finds its CA file bad.
    let mut failed = site.spawn(&mut hopwise(&["serve", "--config", "bad.toml", "--upgrade"]));
    assert!(!failed.exit().await.success() && failed.stderr().contains("ca_file"));
    old.line("this process carries on").await;
    site.endpoints().admin(&Request::get("/readyz")).await.ok();
    site.endpoints().send(&Request::chat("Hi")).await.ok();

    let new = site.serve(&["--upgrade"]).await;
    assert!(old.exit().await.success());
    site.await_pid(new.id()).await;
}

#[tokio::test]
async fn an_upgrade_needs_a_running_gateway_and_a_private_folder() {
    let replica = Mock::start();
    let site = Site::new(&replica);
    let failure = async || {
        let mut process = site.spawn(&mut hopwise(&["serve", "--config", "good.toml", "--upgrade"]));
        assert!(!process.exit().await.success());
        process.stderr()
    };
    assert!(failure().await.contains("found no gateway"));
    let open_to_all = std::os::unix::fs::PermissionsExt::from_mode(0o777);
    std::fs::set_permissions(site.folder.path().join("run"), open_to_all).unwrap();
    assert!(failure().await.contains("mode 0700"));
}

#[tokio::test]
async fn sigusr2_starts_the_new_binary_and_tells_systemd() {
    let replica = Mock::start();
    let site = Site::new(&replica);
    let (program, socket) = (site.folder.path().join("hopwise"), site.folder.path().join("notify"));
    let install = |binary: &str| {
        let _ = std::fs::remove_file(&program);
        std::os::unix::fs::symlink(binary, &program).unwrap();
    };
    let manager = UnixDatagram::bind(&socket).unwrap();
    let main_pid = async || {
        let mut message = Vec::with_capacity(64);
        within("a notification", manager.recv_buf(&mut message)).await.unwrap();
        let message = String::from_utf8(message).unwrap();
        message.strip_prefix("MAINPID=").unwrap().strip_suffix("\nREADY=1").unwrap().parse::<u32>().unwrap()
    };
    install(env!("CARGO_BIN_EXE_hopwise"));
    let mut command = Command::new(&program);
    command.args(["serve", "--config", "good.toml"]).env("NOTIFY_SOCKET", &socket);
    let mut old = site.spawn(command.env_remove("HOPWISE_LOG").env_remove("HOPWISE_ADMIN_TOKEN"));
    assert_eq!(main_pid().await, old.id());

    install("missing");
    old.signal("USR2");
    old.line("there is no successor").await;
    install(env!("CARGO_BIN_EXE_hopwise"));
    old.signal("USR2");
    let new = Grandchild(main_pid().await);
    assert!(old.exit().await.success());
    site.await_pid(new.0).await;
    site.endpoints().await_all_up().await;
    site.endpoints().send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn a_stop_during_a_handover_waits_for_the_successor() {
    let [replica, next] = Mock::several();
    let site = Site::new(&replica);
    let mut old = site.serve(&[]).await;
    let new = site.frozen_successor(&next).await;
    old.signal("TERM");
    old.line("stops once its successor is serving").await;
    site.endpoints().admin(&Request::get("/readyz")).await.ok();
    site.endpoints().send(&Request::chat("Hi")).await.ok();

    new.signal("CONT");
    assert!(old.exit().await.success());
    site.await_pid(new.id()).await;
    site.endpoints().send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn a_stop_during_a_handover_that_fails_needs_a_second_signal() {
    let [replica, next] = Mock::several();
    let site = Site::new(&replica);
    let mut old = site.serve(&[]).await;
    let new = site.frozen_successor(&next).await;
    old.signal("TERM");
    old.line("stops once its successor is serving").await;
    drop(new);
    old.line("signal it again to stop it").await;
    site.endpoints().send(&Request::chat("Hi")).await.ok();
    old.signal("TERM");
    assert!(old.exit().await.success());
}

#[tokio::test]
async fn a_stop_straight_after_sigusr2_leaves_the_successor_serving() {
    let replica = Mock::start();
    let site = Site::new(&replica);
    let mut old = site.serve(&[]).await;
    old.signal("USR2");
    old.signal("TERM");
    assert!(old.exit().await.success());
    let new = Grandchild(site.endpoints().api("/api/status").await["pid"].as_u64().unwrap() as u32);
    assert_ne!(new.0, old.id());
    site.endpoints().send(&Request::chat("Hi")).await.ok();
}

#[tokio::test]
async fn a_successor_that_comes_just_after_the_stop_binds_the_ports_itself() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let site = Site::new(&replica);
    let (mut first, gateway) = (site.serve(&[]).await, site.endpoints());
    replica.next(held(&gate));
    let stream = begin(&gateway, &Request::stream("Hi")).await;
    first.signal("TERM");
    first.line("draining").await;
    let mut second = site.serve(&["--upgrade"]).await;
    site.await_pid(second.id()).await;
    gateway.send(&Request::chat("Hi")).await.ok();
    gate.open();
    assert_ends_whole(stream).await;
    assert!(first.exit().await.success());

    // This time the old process has gone altogether.
    second.signal("TERM");
    assert!(second.exit().await.success());
    let third = site.serve(&["--upgrade"]).await;
    site.await_pid(third.id()).await;
    gateway.send(&Request::chat("Hi")).await.ok();
}

/// Ends a process that a child of the test started.
struct Grandchild(u32);

impl Drop for Grandchild {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &format!("kill -s KILL {}", self.0)]).status();
    }
}
