//! An HTTP client for one OpenAI-style endpoint.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use rustls::sign::SingleCertAndKey;
use serde_json::Value;

use crate::api;
use crate::upstream::{Body, HttpClient, trust};

/// The most that is read of a model list or an error. A longer one counts as unreadable.
const MAX_DOCUMENT: usize = 4 << 20;
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Client {
    http: HttpClient,
    /// The URL up to and including the API's version, with no query.
    base: String,
    chat: Uri,
    models: Uri,
    headers: HeaderMap,
}

/// Whom to trust over `https`, and who to be.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Tls {
    /// Trust this PEM file instead of the system's certificates
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Show this PEM certificate to a server that asks for one
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// The private key of --cert
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl Tls {
    fn config(&self) -> anyhow::Result<rustls::ClientConfig> {
        let mut config = trust::client_config(trust::roots(self.ca_cert.as_deref())?)?;
        if let Some((cert, key)) = self.cert.as_ref().zip(self.key.as_ref()) {
            config.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(trust::read_pair(cert, key)?));
        }
        Ok(config)
    }
}

impl Client {
    /// `url` may be a server's root, an SDK's base URL, or the chat endpoint itself.
    pub fn new(
        url: &str,
        api_key: Option<&str>,
        extra_headers: &[(HeaderName, HeaderValue)],
        tls: &Tls,
    ) -> anyhow::Result<Self> {
        let (base, query) = split_url(url)?;
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("hopwise/", env!("CARGO_PKG_VERSION"))));
        if let Some(key) = api_key {
            let value = HeaderValue::try_from(format!("Bearer {}", key.trim()));
            headers
                .insert(AUTHORIZATION, value.context("the API key has characters that no header may hold")?);
        }
        headers.extend(extra_headers.iter().cloned().collect::<HeaderMap>());

        let chat = format!("{base}/chat/completions{query}").parse()?;
        let models = format!("{base}/models{query}").parse()?;
        let http = HttpClient::new(&chat, || tls.config())?;
        Ok(Self { http, base, chat, models, headers })
    }

    /// Safe to show: it holds no credentials.
    pub fn base(&self) -> &str {
        &self.base
    }

    /// Sends a chat request. The headers given to [`Client::new`] win over `headers`.
    pub async fn chat(&self, body: Bytes, headers: HeaderMap) -> anyhow::Result<http::Response<Body>> {
        Ok(self.http.send(&self.chat_request(body, headers)).await?)
    }

    /// What [`Client::chat`] sends, for a caller that makes its own connection through [`Client::http`].
    pub fn chat_request(&self, body: Bytes, headers: HeaderMap) -> http::Request<Bytes> {
        self.request(Method::POST, &self.chat, body, headers)
    }

    pub fn http(&self) -> &HttpClient {
        &self.http
    }

    /// The first model that the endpoint lists.
    pub async fn first_model(&self) -> anyhow::Result<String> {
        let ask = async {
            let request = self.request(Method::GET, &self.models, Bytes::new(), HeaderMap::new());
            let response = self.http.send(&request).await?;
            let status = response.status();
            let body = read_document(response.into_body()).await;
            ensure!(status.is_success(), "it answered {status}: {}", printable_error(&body));
            let list: Value = serde_json::from_slice(&body).context("its answer is not JSON")?;
            list["data"][0]["id"].as_str().map(str::to_owned).context("it lists none")
        };
        let answer = tokio::time::timeout(DISCOVERY_TIMEOUT, ask).await.context("it did not answer");
        answer.flatten().with_context(|| format!("cannot get a model's name from {}/models", self.base))
    }

    fn request(
        &self,
        method: Method,
        uri: &Uri,
        body: Bytes,
        mut headers: HeaderMap,
    ) -> http::Request<Bytes> {
        headers.extend(self.headers.clone());
        let mut request = http::Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = uri.clone();
        *request.headers_mut() = headers;
        request
    }
}

/// Parses `Name: value`, as curl's `-H` takes it.
pub fn parse_header(text: &str) -> Result<(HeaderName, HeaderValue), String> {
    let (name, value) = text.split_once(':').ok_or("write it as 'Name: value'")?;
    let name = name.trim().parse().map_err(|_| "that is not a valid header name")?;
    Ok((name, value.trim().parse().map_err(|_| "that is not a valid header value")?))
}

/// A whole small body, or nothing if it is cut short or too long.
pub async fn read_document(body: Body) -> Vec<u8> {
    body.collect(MAX_DOCUMENT).await.unwrap_or_default()
}

/// What an error body says, or else the body itself, as one short line that is safe to print.
pub fn printable_error(body: &[u8]) -> String {
    let message = api::error_message(body.trim_ascii());
    printable(&message.map_or_else(|| String::from_utf8_lossy(body), Into::into))
}

/// Shortens a server's text and removes what a terminal would act on.
pub fn printable(text: &str) -> String {
    text.trim().chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

fn split_url(url: &str) -> anyhow::Result<(String, String)> {
    let full = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let uri: Uri = full.parse().context("the URL is not valid; it should look like http://127.0.0.1:8700")?;
    let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
        bail!("the URL must start with http:// or https://");
    };
    ensure!(!authority.as_str().contains('@'), "pass credentials with --api-key or --header, not in the URL");
    // A port that is not a number would silently become the scheme's default.
    ensure!(
        authority.port().is_some() || authority.as_str() == authority.host(),
        "the URL's port is not valid"
    );
    let path = uri.path().trim_end_matches('/');
    let path = match path.strip_suffix("/chat/completions") {
        Some(base) => base.to_owned(),
        None if path.ends_with("/v1") => path.to_owned(),
        None => format!("{path}/v1"),
    };
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    Ok((format!("{scheme}://{authority}{path}"), query))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_of_a_url_gives_one_base() {
        for url in ["host:1", "http://host:1/", "http://host:1/v1/", "http://host:1/v1/chat/completions?a=b"]
        {
            assert_eq!(split_url(url).unwrap().0, "http://host:1/v1");
        }
        assert_eq!(
            split_url("https://host/ai/chat/completions?a=b").unwrap(),
            ("https://host/ai".into(), "?a=b".into())
        );
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        for url in ["ftp://secret", "http://me:secret@host", "http://secret:99999", "http://secret host"] {
            assert!(!format!("{:#}", split_url(url).unwrap_err()).contains("secret"));
        }
    }

    #[test]
    fn error_messages_are_found_in_each_engines_shape() {
        for body in
            [r#"{"error":{"message":"a\nb"}}"#, r#"{"error":"a b"}"#, r#"{"message":"a b"}"#, "a\x1bb\n"]
        {
            assert_eq!(printable_error(body.as_bytes()), "a b");
        }
    }
}
