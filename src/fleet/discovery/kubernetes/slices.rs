//! A Service's EndpointSlices, kept current by events, and the pods that they add up to. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::config::ServicePort;

/// Slices and their endpoints together, at under 1 KiB each. A larger Service is an error.
const MAX_ENTRIES: usize = 16_384;

pub struct Slices {
    /// Where a watch goes on from.
    pub version: String,
    by_name: BTreeMap<String, Slice>,
}

/// An endpoint that can serve.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub pod: Pod,
    pub is_terminating: bool,
}

/// What stands behind an address. Whatever the slice leaves out is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    #[serde(skip)]
    pub node: String,
}

pub type Endpoints = BTreeMap<SocketAddr, Endpoint>;

/// The API no longer has the events since our version, so only a new list can catch up.
#[derive(Debug, thiserror::Error)]
#[error("the watch has expired")]
pub struct Expired;

impl Slices {
    pub fn from_list(json: &[u8]) -> anyhow::Result<Self> {
        let list: List = serde_json::from_slice(json).context("the answer is no list of EndpointSlices")?;
        let slices = list.items.into_iter().flatten().map(|slice| (slice.metadata.name.clone(), slice));
        let slices = Self { version: list.metadata.resource_version, by_name: slices.collect() };
        slices.check_size().map(|()| slices)
    }

    /// Takes in one line of a watch.
    pub fn apply(&mut self, line: &[u8]) -> anyhow::Result<()> {
        let event: Event = serde_json::from_slice(line).context("the watch sent what is no event")?;
        if event.kind == "ERROR" {
            let status: Status = serde_json::from_str(event.object.get()).unwrap_or_default();
            ensure!(status.code != 410, Expired);
            bail!("the watch ended with {}: {}", status.code, status.message());
        }
        let slice: Slice =
            serde_json::from_str(event.object.get()).context("the watch sent what is no EndpointSlice")?;
        if !slice.metadata.resource_version.is_empty() {
            self.version.clone_from(&slice.metadata.resource_version);
        }
        match event.kind {
            "ADDED" | "MODIFIED" => drop(self.by_name.insert(slice.metadata.name.clone(), slice)),
            "DELETED" => drop(self.by_name.remove(&slice.metadata.name)),
            _ => (),
        }
        self.check_size()
    }

    pub fn endpoints(&self, port: &ServicePort) -> Endpoints {
        let mut found = Vec::new();
        for slice in self.by_name.values() {
            let Some(port) = slice.port(port) else { continue };
            for entry in slice.endpoints.iter().flatten() {
                if let Some((address, endpoint)) = entry.serving() {
                    found.push((SocketAddr::new(address, port), endpoint));
                }
            }
        }
        // An address may be in two slices, and a pod of a dual-stack Service has two addresses. The first
        // stands: one that stays before one that goes, and IPv4 before IPv6.
        found.sort_by_key(|(address, endpoint)| (endpoint.is_terminating, *address));
        let (mut endpoints, mut pods) = (Endpoints::new(), BTreeSet::new());
        for (address, endpoint) in found {
            if endpoint.pod.uid.is_empty() || pods.insert((endpoint.pod.uid.clone(), address.port())) {
                endpoints.entry(address).or_insert(endpoint);
            }
        }
        endpoints
    }

    /// Why the URL looks mistaken. A Service that is scaled to zero still has a slice, with no ports.
    pub fn mistake(&self, port: &ServicePort) -> Option<String> {
        if self.by_name.is_empty() {
            return Some("it has no EndpointSlice; is there such a Service?".into());
        }
        let mut filled = self.by_name.values().filter(|slice| slice.size() > 0);
        let ports = filled.clone().next()?.tcp_ports();
        let ports: Vec<_> = ports.take(8).map(|(name, number)| format!("{name:.63}:{number}")).collect();
        filled
            .all(|slice| slice.port(port).is_none())
            .then(|| format!("the URL must name one of its ports, which are [{}]", ports.join(", ")))
    }

    fn check_size(&self) -> anyhow::Result<()> {
        let entries: usize = self.by_name.values().map(|slice| 1 + slice.size()).sum();
        ensure!(entries <= MAX_ENTRIES, "it has over {MAX_ENTRIES} slices and endpoints");
        Ok(())
    }
}

/// What the API says in place of an answer.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Status {
    code: u16,
    message: String,
}

impl Status {
    /// Fit for one line of a log.
    pub fn message(&self) -> String {
        self.message.chars().filter(|next| !next.is_control()).take(300).collect()
    }
}

#[derive(Deserialize)]
struct List {
    metadata: Metadata,
    /// It may be null but not absent, or any other object would read as an empty list.
    #[serde(deserialize_with = "Option::deserialize")]
    items: Option<Vec<Slice>>,
}

#[derive(Deserialize)]
struct Event<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    #[serde(borrow)]
    object: &'a RawValue,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
}

#[derive(Deserialize)]
struct Slice {
    metadata: Metadata,
    ports: Option<Vec<Port>>,
    endpoints: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Port {
    name: Option<String>,
    port: Option<u16>,
    protocol: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    addresses: Option<Vec<String>>,
    conditions: Option<Conditions>,
    target_ref: Option<Pod>,
    node_name: Option<String>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

impl Slice {
    fn size(&self) -> usize {
        self.endpoints.as_ref().map_or(0, Vec::len)
    }

    fn tcp_ports(&self) -> impl Iterator<Item = (&str, u16)> {
        let ports = self.ports.iter().flatten();
        let ports = ports.filter(|port| port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP"));
        ports.filter_map(|port| Some((port.name.as_deref().unwrap_or(""), port.port?)))
    }

    /// A slice has the pods' ports and not the Service's, so where there is only one, any number means that one.
    fn port(&self, wanted: &ServicePort) -> Option<u16> {
        let ports: Vec<_> = self.tcp_ports().collect();
        match (wanted, &ports[..]) {
            (ServicePort::Name(wanted), _) => {
                ports.iter().find(|(name, _)| name == wanted).map(|(_, number)| *number)
            }
            (_, [(_, only)]) => Some(*only),
            (ServicePort::Number(number), _) => Some(*number),
            (ServicePort::Only, _) => None,
        }
    }
}

impl Entry {
    fn serving(&self) -> Option<(IpAddr, Endpoint)> {
        let Conditions { ready, serving, terminating } = self.conditions.unwrap_or_default();
        let is_terminating = terminating.unwrap_or(false);
        let can_serve = if is_terminating { serving } else { ready }.unwrap_or(true);
        let address = self.addresses.as_ref()?.first()?.parse().ok().filter(|_| can_serve)?;
        let node = self.node_name.clone().unwrap_or_default();
        let pod = Pod { node, ..self.target_ref.clone().unwrap_or_default() };
        Some((address, Endpoint { pod, is_terminating }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn list(items: Value) -> Slices {
        let list = json!({"metadata": {"resourceVersion": "1"}, "items": items});
        Slices::from_list(list.to_string().as_bytes()).unwrap()
    }

    fn slice(name: &str, endpoints: Value) -> Value {
        let ports = json!([{"name": "http", "port": 8000}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
        json!({"metadata": {"name": name}, "ports": ports, "endpoints": endpoints})
    }

    fn entry(address: &str, uid: &str, conditions: Value) -> Value {
        json!({"addresses": [address], "targetRef": {"uid": uid}, "conditions": conditions})
    }

    #[test]
    fn slices_add_up_to_each_serving_pod_once() {
        let going = json!({"ready": false, "serving": true, "terminating": true});
        let first = json!([
            entry("10.0.0.1", "a", json!({})),
            entry("10.0.0.2", "b", json!({"ready": false})),
            entry("10.0.0.3", "c", going.clone()),
            entry("10.0.0.4", "d", json!({"ready": true, "serving": false, "terminating": true})),
            entry("10.0.0.5", "old", going),
            entry("a.name", "e", json!({})),
        ]);
        let second = json!([entry("10.0.0.5", "new", Value::Null)]);
        let sixes = json!([entry("fd00::1", "a", json!({})), entry("fd00::6", "f", json!({}))]);
        let slices =
            list(json!([slice("0", sixes), slice("1", first), slice("2", second), slice("3", Value::Null)]));
        let found = slices.endpoints(&ServicePort::Only);
        let found =
            found.iter().map(|(address, it)| format!("{address} {} {}", it.pod.uid, it.is_terminating));
        assert_eq!(
            found.collect::<Vec<_>>(),
            [
                "10.0.0.1:8000 a false",
                "10.0.0.3:8000 c true",
                "10.0.0.5:8000 new false",
                "[fd00::6]:8000 f false"
            ]
        );
    }

    #[test]
    fn a_port_is_found_by_name_by_number_or_by_being_alone() {
        let mut item = slice("1", json!([entry("10.0.0.1", "a", json!({}))]));
        let port =
            |item: &Value, port| list(json!([item])).endpoints(&port).keys().next().map(SocketAddr::port);
        assert_eq!(port(&item, ServicePort::Number(80)), Some(8000));
        item["ports"][1]["protocol"] = json!("TCP");
        assert_eq!(port(&item, ServicePort::Number(53)), Some(53));
        assert_eq!(port(&item, ServicePort::Name("http".into())), Some(8000));
        assert_eq!(port(&item, ServicePort::Only), None);
        let mistake = list(json!([item])).mistake(&ServicePort::Name("web".into()));
        assert!(mistake.unwrap().ends_with("[http:8000, dns:53]"));
        assert_eq!(list(json!([slice("1", Value::Null)])).mistake(&ServicePort::Name("web".into())), None);
    }

    #[test]
    fn what_is_no_list_is_never_an_empty_one() {
        for text in ["", "{}", "<html>", r#"{"kind": "Status", "metadata": {}}"#] {
            assert!(Slices::from_list(text.as_bytes()).is_err(), "{text}");
        }
        assert!(list(Value::Null).mistake(&ServicePort::Only).is_some());
    }
}
