//! `[kubernetes]`, and the Service that a `k8s://` URL names.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::ReplicaUrl;
use super::problem::Problem;

/// How to reach the API. In a pod, none of it is needed.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    pub api_url: Option<String>,
    /// Read for every call, because it rotates.
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Service {
    pub namespace: String,
    pub name: String,
    pub port: ServicePort,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ServicePort {
    Number(u16),
    Name(String),
    /// None was written, so the Service must have just one.
    Only,
}

impl Kubernetes {
    pub(super) fn check(&mut self, folder: &Path) -> Result<(), Problem> {
        let is_origin = |url: ReplicaUrl| {
            url.service.is_none() && !url.each_address && url.prefix.is_empty() && url.authorization.is_none()
        };
        if self.api_url.as_ref().is_some_and(|url| !url.parse().is_ok_and(is_origin)) {
            let expected = "expected a URL with no path or password, such as https://127.0.0.1:6443";
            return Err(Problem::at("kubernetes.api_url", expected));
        }
        for path in [&mut self.token_file, &mut self.ca_file].into_iter().flatten() {
            *path = folder.join(&path);
        }
        Ok(())
    }
}

/// Reads what follows `k8s://`: `namespace/service:port`, and perhaps a path.
pub(super) fn parse_url(text: &str, tls: bool) -> Result<ReplicaUrl, String> {
    let bad = |what: &str| format!("{what}; a Kubernetes URL looks like k8s://namespace/service:8000");
    let (namespace, rest) = text.split_once('/').ok_or_else(|| bad("the URL needs a namespace"))?;
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let (name, port) = match authority.split_once(':') {
        None => (authority, ServicePort::Only),
        Some((name, port)) => match port.parse() {
            Ok(number @ 1..) => (name, ServicePort::Number(number)),
            _ if is_label(port) && port.contains(char::is_alphabetic) => {
                (name, ServicePort::Name(port.into()))
            }
            _ => return Err(bad("the port must be a name, or from 1 to 65535")),
        },
    };
    if !is_label(namespace) || !is_label(name) {
        return Err(bad("a namespace or a Service has up to 63 lower-case letters, digits and hyphens"));
    }
    // The host is what pods see in `Host`, and what their certificates must name.
    let scheme = if tls { "https" } else { "http" };
    let url: ReplicaUrl = format!("{scheme}://{name}.{namespace}.svc{path}").parse()?;
    Ok(ReplicaUrl { service: Some(Service { namespace: namespace.into(), name: name.into(), port }), ..url })
}

fn is_label(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=63).contains(&text.len()) && text.bytes().all(is_allowed) && text.trim_matches('-') == text
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "k8s://{}/{}", self.namespace, self.name)?;
        match &self.port {
            ServicePort::Number(number) => write!(f, ":{number}"),
            ServicePort::Name(name) => write!(f, ":{name}"),
            ServicePort::Only => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_service_with_a_numbered_or_named_port() {
        for text in ["k8s://default/vllm:8000", "k8s://a-1/vllm:http/llm", "k8s://default/vllm"] {
            assert_eq!(text.parse::<ReplicaUrl>().unwrap().name(), text);
        }
        let url: ReplicaUrl = "k8s+https://ml/vllm:8443/v1".parse().unwrap();
        assert_eq!((url.tls, &*url.host, &*url.prefix), (true, "vllm.ml.svc", ""));
    }

    #[test]
    fn a_bad_url_is_told_what_a_good_one_looks_like() {
        for text in
            ["vllm:8000", "/vllm:80", "ml/:80", "ml/v:0", "ml/v:70000", "ml/v:", "ml/a&b:80", "../v:80"]
        {
            let error = format!("k8s://{text}").parse::<ReplicaUrl>().unwrap_err();
            assert!(error.ends_with("k8s://namespace/service:8000"), "{text}: {error}");
        }
    }
}
