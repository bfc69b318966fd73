//! Headless Chromium, driven over its DevTools pipe.

use std::process::Stdio;

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::support::*;

pub struct Browser {
    /// Uncaught exceptions, and what the page's security policy refused.
    pub errors: Vec<String>,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    session: Value,
    calls: u64,
    _child: Child,
    _profile: TempDir,
}

const FLAGS: [&str; 7] = [
    "--headless",
    "--no-sandbox",
    "--no-first-run",
    "--disable-gpu",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-pipe",
];

impl Browser {
    /// `None` if there is no Chromium.
    pub async fn open(url: &str) -> Option<Self> {
        let (chromium, profile) = (tool("chromium")?, TempDir::new().unwrap());
        // It reads commands from descriptor 3, and answers on 4.
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#])
            .arg(chromium)
            .args(FLAGS);
        command.arg(format!("--user-data-dir={}", profile.path().display())).env("TMPDIR", profile.path());
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let mut browser = Self {
            errors: Vec::new(),
            input: child.stdin.take().unwrap(),
            output: BufReader::new(child.stdout.take().unwrap()),
            session: Value::Null,
            calls: 0,
            _child: child,
            _profile: profile,
        };
        let page = browser.call("Target.createTarget", json!({"url": "about:blank"})).await;
        let attach = json!({"targetId": page["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", attach).await["sessionId"].take();
        browser.call("Runtime.enable", json!({})).await;
        browser.call("Log.enable", json!({})).await;
        browser.call("Page.navigate", json!({"url": url})).await;
        Some(browser)
    }

    pub async fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({"expression": script, "returnByValue": true})).await["result"]["value"].take()
    }

    /// Waits until the element with this id is shown and has `text` in it.
    pub async fn shows(&mut self, id: &str, text: &str) {
        let script = format!("(e => e?.checkVisibility() && e.textContent)(document.getElementById('{id}'))");
        eventually(&format!("#{id} to show {text:?}"), async || {
            self.evaluate(&script).await.as_str().is_some_and(|shown| shown.contains(text))
        })
        .await;
    }

    /// Types into the input with this id, and submits its form.
    pub async fn submit(&mut self, id: &str, text: &str) {
        let fill = format!("e.value = {}; e.form.requestSubmit()", json!(text));
        self.evaluate(&format!("(e => {{ {fill} }})(document.getElementById('{id}'))")).await;
    }

    /// Waits until `script` is true.
    pub async fn until(&mut self, script: &str) {
        eventually(script, async || self.evaluate(script).await == true).await;
    }

    /// Chooses a value in the `select` with this id.
    pub async fn choose(&mut self, id: &str, value: &str) {
        let choose = format!("e.value = {}; e.dispatchEvent(new Event('change'))", json!(value));
        self.evaluate(&format!("(e => {{ {choose} }})(document.getElementById('{id}'))")).await;
    }

    /// Scrolls to the first element that `selector` finds, and clicks it with the mouse.
    pub async fn click(&mut self, selector: &str) {
        let middle = "e.scrollIntoView({block: 'center'}); const b = e.getBoundingClientRect(); return [b.x + 4, b.y + b.height / 2]";
        let at = self
            .evaluate(&format!("(e => {{ {middle} }})(document.querySelector({}))", json!(selector)))
            .await;
        assert!(at.is_array(), "nothing is {selector}");
        for kind in ["mousePressed", "mouseReleased"] {
            let event = json!({"type": kind, "x": at[0], "y": at[1], "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event).await;
        }
    }

    pub async fn become_a_phone(&mut self) {
        let screen = json!({"width": 390, "height": 740, "deviceScaleFactor": 1, "mobile": true});
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut command = json!({"id": self.calls, "method": method, "params": params});
        if !self.session.is_null() {
            command["sessionId"] = self.session.clone();
        }
        self.input.write_all(format!("{command}\0").as_bytes()).await.unwrap();
        loop {
            let mut message = Vec::new();
            within(method, self.output.read_until(0, &mut message)).await.unwrap();
            let mut message: Value =
                serde_json::from_slice(message.strip_suffix(b"\0").expect("it ended")).unwrap();
            if message["id"] == self.calls {
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                eprintln!("{message}");
                self.errors.push(message.to_string());
            }
        }
    }
}
