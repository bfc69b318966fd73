//! A replica on loopback that follows scripts and remembers what it was sent.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, JoinSet};

use super::script::Step;
use super::{DONE, Headers, MODEL, Port, Script, eventually, finish, pause, usage};

/// GETs are answered by path. POSTs count as inference: they take the scripts queued by `next`, then the
/// standing answer.
pub struct Mock {
    port: Port,
    state: Arc<Mutex<State>>,
    server: Mutex<Option<JoinHandle<()>>>,
}

/// A request as it reached a mock.
#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub path: String,
    pub headers: Headers,
    pub body: Vec<u8>,
    /// Whether an earlier request had used its connection.
    pub reused: bool,
}

struct State {
    pages: HashMap<String, Script>,
    queued: VecDeque<Script>,
    answer: Box<dyn Fn(&Seen) -> Script + Send>,
    requests: Vec<Seen>,
    probes: Vec<Seen>,
    running: usize,
    peak: usize,
    abandoned: usize,
    written: usize,
}

impl Mock {
    /// Calls itself vLLM, serves `MODEL`, and has no metrics.
    pub fn start() -> Self {
        Self::serving("vllm", &[MODEL])
    }

    pub fn several<const N: usize>() -> [Self; N] {
        std::array::from_fn(|_| Self::start())
    }

    pub fn serving(owned_by: &str, models: &[&str]) -> Self {
        let state = State {
            pages: HashMap::new(),
            queued: VecDeque::new(),
            answer: Box::new(|seen| seen.answer("Hello", 10, 2)),
            requests: Vec::new(),
            probes: Vec::new(),
            running: 0,
            peak: 0,
            abandoned: 0,
            written: 0,
        };
        let mock = Self { port: Port::reserve(), state: Arc::new(Mutex::new(state)), server: None.into() };
        mock.models(
            models.iter().map(|id| json!({"id": id, "object": "model", "owned_by": owned_by})).collect(),
        );
        mock.page("/health", Script::response(200, "", ""));
        mock.revive();
        mock
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address
    }

    /// What `x-hopwise-replica` calls it.
    pub fn name(&self) -> String {
        self.address().to_string()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// Sets the answer to `GET path`. Other paths get 404.
    pub fn page(&self, path: &str, script: Script) -> &Self {
        self.state.lock().pages.insert(path.into(), script);
        self
    }

    /// Sets the entries of `/v1/models`.
    pub fn models(&self, entries: Value) -> &Self {
        self.page("/v1/models", Script::json(200, json!({"object": "list", "data": entries})))
    }

    /// Queues a script for one POST.
    pub fn next(&self, script: Script) -> &Self {
        self.state.lock().queued.push_back(script);
        self
    }

    pub fn always(&self, script: Script) -> &Self {
        self.answer(move |_| script.clone())
    }

    pub fn answer(&self, answer: impl Fn(&Seen) -> Script + Send + 'static) -> &Self {
        self.state.lock().answer = Box::new(answer);
        self
    }

    /// Every POST so far.
    pub fn requests(&self) -> Vec<Seen> {
        self.state.lock().requests.clone()
    }

    pub fn last(&self) -> Seen {
        self.state.lock().requests.last().expect("no request has reached the mock").clone()
    }

    /// Every other request so far.
    pub fn probes(&self) -> Vec<Seen> {
        self.state.lock().probes.clone()
    }

    pub fn deliveries(&self) -> usize {
        self.state.lock().requests.len()
    }

    /// The POSTs that it is answering now.
    pub fn running(&self) -> usize {
        self.state.lock().running
    }

    /// The most that it answered at once.
    pub fn peak(&self) -> usize {
        self.state.lock().peak
    }

    /// The POSTs whose connection the gateway closed before their script was over.
    pub fn abandoned(&self) -> usize {
        self.state.lock().abandoned
    }

    /// The bytes of answers to POSTs that sockets have taken.
    pub fn written(&self) -> usize {
        self.state.lock().written
    }

    pub async fn await_deliveries(&self, count: usize) {
        eventually(&format!("{count} requests at the mock"), async || self.deliveries() >= count).await;
    }

    pub async fn await_abandoned(&self, count: usize) {
        eventually(&format!("{count} hang-ups at the mock"), async || self.abandoned() >= count).await;
    }

    /// Closes its connections and refuses new ones.
    pub async fn kill(&self) {
        let server = self.server.lock().take().expect("the mock is dead already");
        server.abort();
        let _ = server.await;
        tokio::task::yield_now().await;
        self.state.lock().running = 0;
    }

    /// Listens again, at the same address.
    pub fn revive(&self) {
        let (listener, state) = (self.port.listen(), self.state.clone());
        *self.server.lock() = Some(tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(serve(socket, state.clone()));
            }
        }));
    }
}

/// Whichever of `mocks` gets the next POST follows `script`. Later ones are answered well.
pub fn first_gets(mocks: &[&Mock], script: Script) {
    in_turn(mocks, [script]);
}

/// The next POSTs follow `scripts`, whichever of `mocks` gets each. Later ones are answered well.
pub fn in_turn<const N: usize>(mocks: &[&Mock], scripts: [Script; N]) {
    let scripts = Arc::new(Mutex::new(scripts.into_iter()));
    for mock in mocks {
        let scripts = scripts.clone();
        mock.answer(move |seen| scripts.lock().next().unwrap_or_else(|| seen.answer("Hello", 10, 2)));
    }
}

impl Drop for Mock {
    fn drop(&mut self) {
        self.server.lock().iter().for_each(JoinHandle::abort);
    }
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error} in {}", self.text()))
    }

    /// What a well-behaved engine would answer: a stream if asked, with usage if asked.
    pub fn answer(&self, text: &str, prompt: u64, output: u64) -> Script {
        match self.options()["stream"] == true {
            true => Script::stream().token(text).then(self.ending(prompt, output)),
            false => Script::completion(text, prompt, output),
        }
    }

    /// The end of a well-behaved stream.
    pub fn ending(&self, prompt: u64, output: u64) -> Script {
        let asked = self.options()["stream_options"]["include_usage"] == true;
        let usage = if asked { usage(prompt, output) } else { String::new() };
        Script::new().send(finish() + &usage).send(DONE).end()
    }

    fn options(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

async fn serve(mut socket: TcpStream, state: Arc<Mutex<State>>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let mut reused = false;
    loop {
        let seen = read(&mut socket, std::mem::replace(&mut reused, true)).await?;
        let is_inference = seen.method == "POST";
        let script = state.lock().take(seen);
        let wrote = |bytes| state.lock().written += if is_inference { bytes } else { 0 };
        let played = play(&script, &mut socket, wrote).await;
        if is_inference {
            let mut state = state.lock();
            state.running = state.running.saturating_sub(1);
            state.abandoned += usize::from(played.is_none());
        }
        played.filter(|is_open| *is_open)?;
    }
}

impl State {
    fn take(&mut self, seen: Seen) -> Script {
        if seen.method != "POST" {
            let page = self.pages.get(&seen.path).cloned();
            self.probes.push(seen);
            return page.unwrap_or_else(|| Script::error(404));
        }
        self.running += 1;
        self.peak = self.peak.max(self.running);
        let script = self.queued.pop_front().unwrap_or_else(|| (self.answer)(&seen));
        self.requests.push(seen);
        script
    }
}

async fn read(socket: &mut TcpStream, reused: bool) -> Option<Seen> {
    let mut buffer = Vec::with_capacity(4096);
    let (mut seen, start) = loop {
        socket.read_buf(&mut buffer).await.ok().filter(|count| *count > 0)?;
        let mut headers = [httparse::EMPTY_HEADER; 128];
        let mut head = httparse::Request::new(&mut headers);
        if let httparse::Status::Complete(start) = head.parse(&buffer).ok()? {
            let (method, path) = (head.method?.into(), head.path?.into());
            break (
                Seen { method, path, headers: Headers::of(head.headers), body: Vec::new(), reused },
                start,
            );
        }
    };
    let length = seen.header("content-length").map_or(Ok(0), str::parse::<usize>).ok()?;
    while buffer.len() < start + length {
        socket.read_buf(&mut buffer).await.ok().filter(|count| *count > 0)?;
    }
    seen.body = buffer.split_off(start);
    Some(seen)
}

/// Whether the connection stays open, or `None` if the peer closed it first.
async fn play(script: &Script, socket: &mut TcpStream, wrote: impl Fn(usize)) -> Option<bool> {
    let mut unread = [0];
    for step in &script.0 {
        match step {
            Step::Send(bytes) => socket.write_all(bytes).await.ok().map(|()| wrote(bytes.len()))?,
            Step::Wait(gate) => tokio::select! {
                () = gate.pass() => (),
                _ = socket.read(&mut unread) => return None,
            },
            // Enough to keep two writes apart, without a timer's whole millisecond.
            Step::Pause(0) => tokio::task::yield_now().await,
            Step::Pause(millis) => tokio::select! {
                () = pause(*millis) => (),
                _ = socket.read(&mut unread) => return None,
            },
            Step::Close => return Some(false),
            Step::Reset => {
                socket2::SockRef::from(&*socket).set_linger(Some(Duration::ZERO)).ok()?;
                return Some(false);
            }
        }
    }
    Some(true)
}
