//! A request, as the bytes that a client would send.

use serde_json::{Value, json};

use super::{MODEL, chunk};

#[derive(Clone, Debug)]
pub struct Request {
    method: String,
    path: String,
    headers: Vec<(String, String)>,
    pub body: Vec<u8>,
    chunked: bool,
}

impl Request {
    pub fn new(method: &str, path: &str) -> Self {
        let headers = vec![("host".into(), "localhost".into())];
        Self { method: method.into(), path: path.into(), headers, body: Vec::new(), chunked: false }
    }

    pub fn get(path: &str) -> Self {
        Self::new("GET", path)
    }

    /// `body` is JSON as a value, or any text.
    pub fn post(path: &str, body: impl ToString) -> Self {
        let body = body.to_string().into_bytes();
        Self { body, ..Self::new("POST", path) }.header("content-type", "application/json")
    }

    /// A chat call with exactly this body.
    pub fn chat_body(body: impl ToString) -> Self {
        Self::post("/v1/chat/completions", body)
    }

    /// A chat call of one user message.
    pub fn chat(prompt: &str) -> Self {
        Self::chat_body(json!({"model": MODEL, "messages": [{"role": "user", "content": prompt}]}))
    }

    pub fn stream(prompt: &str) -> Self {
        Self::chat(prompt).set("stream", true)
    }

    /// Sets a field of the JSON body.
    pub fn set(mut self, field: &str, value: impl Into<Value>) -> Self {
        let mut body: Value = serde_json::from_slice(&self.body).unwrap();
        body[field] = value.into();
        self.body = body.to_string().into_bytes();
        self
    }

    /// Sets a header, in place of any of that name.
    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.retain(|(key, _)| key != name);
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn header_value(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn key(self, key: &str) -> Self {
        self.header("authorization", format!("Bearer {key}"))
    }

    /// With the key that `tenant` gives to `name`.
    pub fn by(self, name: &str) -> Self {
        self.key(&format!("sk-key-of-{name}"))
    }

    pub fn chunked(self) -> Self {
        Self { chunked: true, ..self }
    }

    pub fn head(&self) -> Vec<u8> {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let framing = match self.chunked {
            true => "transfer-encoding: chunked\r\n".into(),
            false if self.method == "POST" => format!("content-length: {}\r\n", self.body.len()),
            false => String::new(),
        };
        format!("{} {} HTTP/1.1\r\n{headers}{framing}\r\n", self.method, self.path).into_bytes()
    }

    pub fn bytes(&self) -> Vec<u8> {
        match self.chunked {
            true => [vec![self.head()], self.body.chunks(10_000).map(chunk).collect(), vec![chunk(b"")]]
                .concat()
                .concat(),
            false => [&self.head()[..], &self.body].concat(),
        }
    }
}
