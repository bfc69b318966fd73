//! A child process whose output is kept, and which ends with its test.

use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::TempDir;

use super::eventually;

pub struct Process {
    child: Child,
    /// Output goes to files, which cannot fill up and block it.
    output: TempDir,
}

/// The real binary, with none of the developer's settings.
pub fn hopwise(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hopwise"));
    command.args(args).env_remove("HOPWISE_LOG").env_remove("HOPWISE_ADMIN_TOKEN");
    command
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with(command, |command| command)
    }

    /// `redirect` may send an output elsewhere.
    pub fn spawn_with(command: &mut Command, redirect: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let output = TempDir::new().unwrap();
        let file = |name| std::fs::File::create(output.path().join(name)).unwrap();
        command.stdin(Stdio::null()).stdout(file("out")).stderr(file("err"));
        let child = redirect(command).spawn().unwrap();
        Self { child, output }
    }

    /// Runs `hopwise` to its end, and says whether it succeeded.
    pub async fn run(args: &[&str]) -> (bool, Self) {
        let mut process = Self::spawn(&mut hopwise(args));
        (process.exit().await.success(), process)
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        read(self.output.path().join("out"))
    }

    pub fn stderr(&self) -> String {
        read(self.output.path().join("err"))
    }

    /// Waits for a whole line with `text`, on either output, and returns it.
    pub async fn line(&mut self, text: &str) -> String {
        let mut found = None;
        eventually(&format!("a line with {text:?}"), async || {
            let (exit, output) = (self.child.try_wait().unwrap(), self.stdout() + &self.stderr());
            let mut lines = output.split_inclusive('\n');
            found = lines.find(|line| line.contains(text) && line.ends_with('\n')).map(str::to_owned);
            assert!(found.is_some() || exit.is_none(), "it ended without saying {text:?}: {output}");
            found.is_some()
        })
        .await;
        found.unwrap().trim().to_owned()
    }

    /// Sends a signal by its name, such as `TERM`.
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process to exit", async || !self.is_running()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("the stderr of process {}:\n{}", self.id(), self.stderr());
        }
    }
}

fn read(path: PathBuf) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned()
}
