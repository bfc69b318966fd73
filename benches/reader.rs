//! The upstream HTTP/1 reader against hyper's client connection: `cargo bench --bench reader`. Linux only.
//!
//! Each figure comes from a fresh process with one thread, which talks over loopback to a server in
//! this one. It is that thread's CPU time, kernel included, or the growth of its resident memory.

use std::hint::black_box;
use std::io::IoSlice;
use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use hopwise::upstream::{ClientOptions, ConnectionPool};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// hyper's connection is driven by a task of its own, as is usual, or by the task that reads from it.
const READERS: [&str; 3] = ["hopwise", "hyper", "hyper-inline"];
const ROUNDS: usize = 7;
const EVENTS: usize = 200;

struct Case {
    name: &'static str,
    path: &'static str,
    connections: usize,
    requests_each: usize,
}

const CASES: [Case; 3] = [
    Case { name: "µs of CPU per request", path: "/whole", connections: 32, requests_each: 1000 },
    Case { name: "µs of CPU per event", path: "/events", connections: 200, requests_each: 1 },
    // Memory may grow by huge pages of 2 MiB, so it takes many streams to see what one costs.
    Case { name: "KiB per open stream", path: "/open", connections: 8000, requests_each: 1 },
];

static PROMPT: [u8; 1024] = [b'x'; 1024];
const HEADERS: [(&str, &str); 3] =
    [("content-type", "application/json"), ("x-request-id", "0123456789abcdef"), ("user-agent", "bench")];

fn main() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    if let [_, reader, case, address] = &std::env::args().collect::<Vec<_>>()[..] {
        let reader = READERS.into_iter().find(|known| known == reader).context("no such reader")?;
        let case = CASES.iter().find(|known| known.path == case).context("no such case")?;
        print!("{}", runtime.block_on(measure(reader, case, address.parse()?))?);
        return Ok(());
    }
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?.to_string();
    std::thread::spawn(move || {
        runtime.block_on(async {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(serve(socket));
            }
        })
    });
    for case in &CASES {
        let mut figures = READERS.map(|_| Vec::new());
        for _ in 0..ROUNDS {
            for (reader, figures) in READERS.iter().zip(&mut figures) {
                let run =
                    Command::new(std::env::current_exe()?).args([reader, case.path, &address]).output()?;
                ensure!(run.status.success(), "{}", String::from_utf8_lossy(&run.stderr));
                figures.push(String::from_utf8(run.stdout)?.parse::<f64>()?);
            }
        }
        println!("{}, median (least to most)", case.name);
        for (reader, mut figures) in READERS.iter().zip(figures) {
            figures.sort_by(f64::total_cmp);
            println!(
                "  {reader:<14}{:6.2} ({:.2} to {:.2})",
                figures[ROUNDS / 2],
                figures[0],
                figures[ROUNDS - 1]
            );
        }
    }
    Ok(())
}

async fn measure(reader: &str, case: &'static Case, address: SocketAddr) -> Result<f64> {
    let cpu_nanos = || number("/proc/thread-self/schedstat", "");
    let resident_kb = || number("/proc/self/status", "RssAnon:");
    let (cpu_before, memory_before) = (cpu_nanos()?, resident_kb()?);
    let (ready, mut readied) = mpsc::channel(1);
    let mut tasks = JoinSet::new();
    for _ in 0..case.connections {
        if reader == "hopwise" {
            tasks.spawn(with_hopwise(case, address, ready.clone()));
        } else {
            tasks.spawn(with_hyper(case, address, ready.clone(), reader == "hyper-inline"));
        }
        // One at a time, so that the listener's backlog never overflows.
        tokio::time::timeout(Duration::from_secs(10), readied.recv()).await.context("no answer")?;
    }
    if case.path == "/open" {
        return Ok((resident_kb()? - memory_before) / case.connections as f64);
    }
    while let Some(ended) = tasks.join_next().await {
        ended??;
    }
    let each = if case.path == "/events" { EVENTS } else { case.requests_each };
    Ok((cpu_nanos()? - cpu_before) / 1e3 / (case.connections * each) as f64)
}

/// The first number after `label` in a file.
fn number(file: &str, label: &str) -> Result<f64> {
    let text = std::fs::read_to_string(file)?;
    Ok(text
        .split_once(label)
        .and_then(|(_, rest)| rest.split_whitespace().next())
        .context("no figure")?
        .parse()?)
}

/// Tells `ready` of its first head.
async fn with_hopwise(case: &Case, address: SocketAddr, ready: mpsc::Sender<()>) -> Result<()> {
    let pool = ConnectionPool::new(
        format!("http://{address}").parse().map_err(anyhow::Error::msg)?,
        Some(address.ip()),
    );
    let options = ClientOptions::new(None, Duration::from_secs(10), None)?;
    let mut connection = pool.connect(&options, || ()).await?;
    for number in 0..case.requests_each {
        let mut head = Vec::with_capacity(256);
        pool.write_head("POST", case.path, &options, b"", &mut head);
        for (name, value) in HEADERS.into_iter().chain([("content-length", "1024")]) {
            for part in [name, ": ", value, "\r\n"] {
                head.extend_from_slice(part.as_bytes());
            }
        }
        head.extend_from_slice(b"\r\n");
        connection.send(&mut [IoSlice::new(&head), IoSlice::new(&PROMPT)]).await?;
        drop(head);
        black_box(connection.head().await?);
        if number == 0 {
            ready.send(()).await?;
        }
        while !connection.is_done() {
            connection.read(|bytes| _ = black_box(bytes)).await?;
        }
    }
    Ok(())
}

async fn with_hyper(
    case: &Case,
    address: SocketAddr,
    ready: mpsc::Sender<()>,
    is_inline: bool,
) -> Result<()> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket)).await?;
    let connection = Box::pin(connection);
    let requests = async move {
        for number in 0..case.requests_each {
            let mut request = http::Request::post(http::Uri::from_static(case.path));
            for (name, value) in [("host", "127.0.0.1")].into_iter().chain(HEADERS) {
                request = request
                    .header(http::HeaderName::from_static(name), http::HeaderValue::from_static(value));
            }
            sender.ready().await?;
            let request = request.body(Full::new(Bytes::from_static(&PROMPT)))?;
            let mut body = black_box(sender.send_request(request).await?).into_body();
            if number == 0 {
                ready.send(()).await?;
            }
            while let Some(frame) = body.frame().await {
                black_box(frame?);
            }
        }
        Ok(())
    };
    if is_inline {
        return tokio::join!(connection, requests).1;
    }
    tokio::spawn(connection);
    requests.await
}

async fn serve(socket: TcpStream) -> Result<()> {
    const HEAD: &str =
        "HTTP/1.1 200 OK\r\ndate: Thu, 01 Jan 2026 00:00:00 GMT\r\nserver: uvicorn\r\ncontent-type:";
    let whole = format!("{HEAD} application/json\r\ncontent-length: 500\r\n\r\n{:500}", "");
    let event = format!("c8\r\ndata: {:192}\n\n\r\n", "");
    socket.set_nodelay(true)?;
    let mut socket = BufReader::new(socket);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(socket.read_line(&mut head).await? > 0, "the client has left");
        }
        socket.read_exact(&mut [0; PROMPT.len()]).await?;
        if head.starts_with("POST /whole") {
            socket.write_all(whole.as_bytes()).await?;
            continue;
        }
        let start = format!("{HEAD} text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n{event}");
        socket.write_all(start.as_bytes()).await?;
        if head.starts_with("POST /events") {
            // At an engine's pace, so that each event is a read of its own.
            for _ in 1..EVENTS {
                tokio::time::sleep(Duration::from_millis(10)).await;
                socket.write_all(event.as_bytes()).await?;
            }
            socket.write_all(b"0\r\n\r\n").await?;
        }
    }
}
