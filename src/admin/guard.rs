//! Who may use the admin port.
//!
//! With a token, its holder. Without one the port is on loopback, where the danger is a web page in
//! the operator's own browser: one on another origin, or one whose name was pointed at 127.0.0.1.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::uri::Authority;
use http::{HeaderValue, StatusCode};
use subtle::ConstantTimeEq;

use super::{Problem, Shared};
use crate::config::Secret;

pub(super) async fn guard(State(admin): Shared, request: Request, next: Next) -> Result<Response, Problem> {
    let path = request.uri().path();
    if path == "/metrics" || path.starts_with("/api/") {
        check(&request, admin.config.load().server.admin_token.as_ref())?;
    }
    let mut response = next.run(request).await;
    for (name, value) in
        [("x-content-type-options", "nosniff"), ("x-frame-options", "DENY"), ("cache-control", "no-store")]
    {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    Ok(response)
}

fn check(request: &Request, token: Option<&Secret>) -> Result<(), Problem> {
    let header = |name| request.headers().get(name).map(|value: &HeaderValue| value.to_str().unwrap_or("?"));
    let host = header(HOST);
    if header(ORIGIN).is_some_and(|origin| origin.split_once("://").map(|(_, authority)| authority) != host) {
        return Err(Problem(
            StatusCode::FORBIDDEN,
            "A page on another origin may not use the admin API.".into(),
        ));
    }
    let Some(token) = token else {
        let message = "Without server.admin_token, the admin API answers only as localhost or by address.";
        return if host.is_none_or(is_local) {
            Ok(())
        } else {
            Err(Problem(StatusCode::FORBIDDEN, message.into()))
        };
    };
    let offered = request.headers().get(AUTHORIZATION).and_then(crate::api::bearer).unwrap_or_default();
    if Secret::digest(offered.as_bytes()).ct_eq(&Secret::digest(token.expose().as_bytes())).into() {
        Ok(())
    } else {
        Err(Problem(
            StatusCode::UNAUTHORIZED,
            "Send server.admin_token as `Authorization: Bearer TOKEN`.".into(),
        ))
    }
}

/// Whether a `Host` is one that nobody else's DNS can stand behind.
fn is_local(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        authority.host().eq_ignore_ascii_case("localhost")
            || authority.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
