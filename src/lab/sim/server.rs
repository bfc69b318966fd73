//! One replica's listener and routes.

use std::convert::Infallible;
use std::fmt::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderMap, Method, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::call::Call;
use super::error::Refusal;
use super::handoff::Rooms;
use super::metrics::Page;
use super::prompt::Prompt;
use super::ranks::Ranks;
use super::reply::responses::Store;
use super::sickness::{self, Sickness};
use super::{Options, generate, pooling};

pub struct Server {
    pub options: Arc<Options>,
    /// This replica's place in its fleet.
    pub index: usize,
    pub address: SocketAddr,
    pub ranks: Arc<Ranks>,
    pub rooms: Arc<Rooms>,
    pub store: Store,
    pub sickness: Arc<Mutex<Option<Sickness>>>,
    started: Duration,
}

/// Twice the gateway's default limit; a larger body gets a 413.
const MAX_BODY: usize = 64 << 20;

pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}

pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

impl Server {
    pub fn new(
        options: Arc<Options>,
        index: usize,
        address: SocketAddr,
        ranks: Arc<Ranks>,
        rooms: Arc<Rooms>,
    ) -> Self {
        Self {
            options,
            index,
            address,
            ranks,
            rooms,
            store: Store::default(),
            sickness: Arc::default(),
            started: unix_time(),
        }
    }

    /// Runs the engines and every connection; all of them end when this future is dropped.
    pub async fn serve(self, listener: TcpListener) {
        let server = Arc::new(self);
        let mut tasks = JoinSet::new();
        for engine in server.ranks.engines() {
            let engine = Arc::clone(engine);
            tasks.spawn(async move { engine.drive().await });
        }
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tasks.spawn(server.clone().converse(stream))),
                // Out of file descriptors, most likely: let some connections end.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
            while tasks.try_join_next().is_some() {}
        }
    }

    /// When the client leaves, hyper drops the handler or the body, and with it the job.
    async fn converse(self: Arc<Self>, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let service = service_fn(|request| async { Ok::<_, Infallible>(self.respond(request).await) });
        // Frames are small, so copying them into one buffer is cheaper than a vectored write.
        let _ = http1::Builder::new().writev(false).serve_connection(TokioIo::new(stream), service).await;
    }

    async fn respond(&self, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let header = |name: &str| head.headers.get(name).and_then(|value| value.to_str().ok());
        let Ok(body) = axum::body::to_bytes(Body::new(body), MAX_BODY).await else {
            return Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "The body is too large.").for_openai();
        };
        let key = header(AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
        let guarded = path.starts_with("/v1") || path.starts_with("/v2");
        if guarded && self.options.api_key.as_deref().is_some_and(|wanted| key != Some(wanted)) {
            return (StatusCode::UNAUTHORIZED, Json(json!({"error": "Unauthorized"}))).into_response();
        }
        let result = match head.method {
            Method::GET | Method::HEAD => self.get(path),
            Method::POST => self.post(path, body, &head.headers).await,
            _ => Ok(StatusCode::METHOD_NOT_ALLOWED.into_response()),
        };
        let shape =
            if path.starts_with("/v1/messages") { Refusal::for_anthropic } else { Refusal::for_openai };
        result.unwrap_or_else(shape)
    }

    fn get(&self, path: &str) -> Result<Response, Refusal> {
        Ok(match path {
            "/health" | "/ping" => StatusCode::OK.into_response(),
            "/version" => Json(json!({"version": "0.32.0+sim"})).into_response(),
            "/v1/models" => Json(self.models()).into_response(),
            "/load" => {
                let load: usize = self.ranks.engines().iter().map(|engine| engine.sequences()).sum();
                Json(json!({"server_load": load})).into_response()
            }
            "/metrics" if self.options.metrics => {
                let ranks = self.ranks.snapshots();
                let started = self.started.as_secs_f64();
                let page = Page { ranks, options: &self.options, started }.to_string();
                ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page).into_response()
            }
            _ => match path.strip_prefix("/v1/responses/") {
                Some(id) => Json(&self.store.get(id)?.response).into_response(),
                None => no_route(),
            },
        })
    }

    async fn post(&self, path: &str, body: bytes::Bytes, headers: &HeaderMap) -> Result<Response, Refusal> {
        if let Some(poison) = &self.options.poison
            && memchr::memmem::find(&body, poison.as_bytes()).is_some()
        {
            return Err(Refusal::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                "The engine failed on this request.",
            ));
        }
        let call = move || Call::parse(&body, headers, &self.options);
        let sickness = *self.sickness.lock();
        match sickness {
            Some(Sickness::Status(status)) => return Err(Refusal::new(status, sickness::MESSAGE)),
            Some(Sickness::Garbage) => return Ok(sickness::garbage(call()?.body["stream"] == true)),
            Some(Sickness::Silence) => return std::future::pending().await,
            Some(Sickness::After(..)) | None => {}
        }
        match path {
            "/v1/chat/completions" => generate::chat(self, call()?).await,
            "/v1/completions" => generate::completion(self, call()?).await,
            "/v1/responses" => generate::response(self, call()?).await,
            "/v1/messages" => generate::message(self, call()?).await,
            "/v1/messages/count_tokens" => {
                Ok(Json(json!({"input_tokens": call()?.conversation()?.tokens()})).into_response())
            }
            "/v1/embeddings" => pooling::embed(self, call()?).await,
            "/rerank" | "/v1/rerank" | "/v2/rerank" => pooling::rerank(self, call()?).await,
            "/tokenize" => self.tokenize(&call()?),
            _ => Ok(no_route()),
        }
    }

    fn models(&self) -> Value {
        json!({"object": "list", "data": [{
            "id": self.options.model,
            "object": "model",
            "created": self.started.as_secs(),
            "owned_by": "vllm",
            "root": self.options.model,
            "parent": null,
            "max_model_len": self.options.context(),
            "permission": [],
        }]})
    }

    /// Some routers call this for every request, so the ids are written without a JSON tree.
    fn tokenize(&self, call: &Call) -> Result<Response, Refusal> {
        let prompt = match call.body["prompt"].as_str() {
            Some(text) => Prompt::from_text(call.tokenizer, text),
            None => call.conversation()?,
        };
        let count = prompt.tokens();
        let context = self.options.context();
        let mut body = String::with_capacity(count as usize * 7 + 100);
        let _ = write!(body, r#"{{"count":{count},"max_model_len":{context},"tokens":["#);
        for id in prompt.ids() {
            body.push_str(itoa::Buffer::new().format(id));
            body.push(',');
        }
        body.truncate(body.trim_end_matches(',').len());
        body.push_str(r#"],"token_strs":null}"#);
        Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
    }
}

fn no_route() -> Response {
    (StatusCode::NOT_FOUND, Json(json!({"detail": "Not Found"}))).into_response()
}
