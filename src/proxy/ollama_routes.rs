//! The routes of Ollama's API that are not inference: its list of models, a model's details, and its version.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

use super::abort::Abort;
use super::auth;
use super::downstream::response_head::own_lines;
use super::reply::Reply;
use super::request::{RequestOptions, body};
use super::responder::Responder;
use super::routes;
use crate::api::json::Json;
use crate::api::{ApiError, Code, Endpoint, ReplyEnd, ReplyHead, Scan, error_message};
use crate::fleet::{Destination, Fleet, Pool, Replica};
use crate::observe::Phase;
use crate::process::{self, Held, Resource};
use crate::tenant::{Intent, QuotaRequest, Tenant};
use crate::upstream::MAX_ANSWER;

/// For one replica. Ollama answers these from its disk, however busy it is.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_TRIES: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum LookUp {
    Tags,
    Show,
    Version,
}

/// `None` if the request is not for this file to answer.
pub async fn answer(responder: &mut Responder<'_>, method: &str, path: &str) -> Result<Option<Reply>, Abort> {
    let has_ollama = || !responder.gateway.fleet.ollama_replicas().is_empty();
    if path == "/" && matches!(method, "GET" | "HEAD") && has_ollama() {
        // Ollama's command line asks this before anything else.
        let lines = b"content-type: text/plain; charset=utf-8\r\n".to_vec();
        return Ok(Some(reply(lines, b"Ollama is running".to_vec())));
    }
    if !path.starts_with("/api/") {
        return Ok(None);
    }
    responder.endpoint = Endpoint::OllamaChat;
    let look_up = match (method, path) {
        ("GET" | "HEAD", "/api/tags") => LookUp::Tags,
        ("POST", "/api/show") => LookUp::Show,
        // This is how a gateway in front of this one recognises an Ollama.
        ("GET" | "HEAD", "/api/version") if has_ollama() => LookUp::Version,
        (_, "/api/version") if !has_ollama() => {
            return Err(Code::NotFound.because("No replica is an Ollama.").into());
        }
        (_, "/api/tags" | "/api/version") => return Err(wrong_method(responder, "GET, HEAD").into()),
        (_, "/api/show") => return Err(wrong_method(responder, "POST").into()),
        _ if routes::inference(path, &responder.config).is_some() => return Ok(None),
        _ => {
            let message = "Of Ollama's API, the gateway serves /api/chat, generate, embed, embeddings, tags, show and \
                           version. Models are managed on the replicas themselves.";
            return Err(Code::NotFound.because(message).into());
        }
    };
    serve(responder, look_up).await.map(Some)
}

fn wrong_method(responder: &mut Responder<'_>, methods: &'static str) -> ApiError {
    responder.add_header("allow", methods);
    Code::MethodNotAllowed.because(format!("This route takes only {methods}."))
}

async fn serve(responder: &mut Responder<'_>, look_up: LookUp) -> Result<Reply, Abort> {
    let tenant = responder.identify().await?;
    let options = RequestOptions::read(responder.downstream.request()?, &tenant, &responder.config)?;
    responder.take_seat(&tenant, Intent::default()).await?;
    let mut memory = responder.admit(&tenant).await?.sibling(Resource::Memory);
    let fleet = &responder.gateway.fleet;
    let caller = Caller { fleet, tenant: &tenant, credentials: &options.credentials };
    let body = match look_up {
        LookUp::Show => {
            let (model, is_verbose) = read_show(responder, &tenant, memory.sibling(Resource::Bodies)).await?;
            let destination = caller.route(&model)?;
            let model = fleet.names_of(&model)[0].clone();
            let quota = QuotaRequest { model, counts: true, ..QuotaRequest::default() };
            responder.permit = Some(responder.reserve(quota).await?);
            responder.record.lock().timeline.enter(Phase::Replica);
            caller.show(&destination, is_verbose).await?
        }
        LookUp::Tags => {
            responder.record.lock().timeline.enter(Phase::Replica);
            caller.tags().await?
        }
        LookUp::Version => {
            responder.record.lock().timeline.enter(Phase::Replica);
            caller.ask_any(fleet.ollama_replicas(), "/api/version", b"").await?
        }
    };
    memory.claim(body.len()).await?;
    let reply = reply(own_lines(), body);
    Ok(Reply { first: process::attach(reply.first, memory), ..reply })
}

/// The model that is asked about, if the tenant may use it, and whether its tokeniser is wanted too.
async fn read_show(
    responder: &mut Responder<'_>,
    tenant: &Tenant,
    memory: Held,
) -> Result<(Arc<str>, bool), Abort> {
    let announced = body::Announced::of(&responder.downstream.request()?.headers)?;
    let body = body::read(responder.downstream, announced, memory, &responder.config.server).await?;
    let scan = Scan::new(Endpoint::OllamaChat, body.bytes)?;
    let stated = Json(scan.body());
    // Older clients call it `name`.
    let text = |key| stated.get(key).and_then(Json::text).filter(|name| !name.is_empty());
    let named = json!({"model": text("model").or_else(|| text("name"))});
    let named = Scan::new(Endpoint::OllamaChat, named.to_string().into())?;
    let model = auth::authorize_model(&named, tenant, &responder.gateway.fleet)?;
    Ok((model, stated.get("verbose").is_some_and(Json::is_true)))
}

/// Asks replicas on a tenant's behalf.
struct Caller<'a> {
    fleet: &'a Fleet,
    tenant: &'a Tenant,
    credentials: &'a [u8],
}

impl Caller<'_> {
    fn route(&self, name: &str) -> Result<Destination, ApiError> {
        let usual = self.fleet.route(name, &|| 0);
        let usual = usual.ok_or_else(|| self.fleet.no_route(name, self.tenant.config.models.as_deref()))?;
        self.fleet.route_to_ollama(name, usual, &|| 0)
    }

    async fn show(&self, destination: &Destination, is_verbose: bool) -> Result<Vec<u8>, ApiError> {
        let replicas = destination.ollama_replicas().map(|replica| (destination.pool.clone(), replica));
        let request = json!({"model": &*destination.model, "verbose": is_verbose}).to_string();
        let answer = self.ask_any(replicas.collect(), "/api/show", request.as_bytes()).await?;
        if self.tenant.anonymous {
            return Ok(answer);
        }
        // A verbose answer holds a whole vocabulary, so it is copied and not built.
        let mut members = Vec::new();
        Json(&answer).members(|key, value| {
            let value = match key {
                b"modelfile" => return,
                b"details" => {
                    self.details(serde_json::from_slice(value.0).unwrap_or_default()).to_string().into()
                }
                _ => String::from_utf8_lossy(value.0),
            };
            members.push(format!("{}:{value}", Value::from(String::from_utf8_lossy(key))));
        });
        Ok(format!("{{{}}}", members.join(",")).into_bytes())
    }

    /// A model's parent may be a path on the replica's disk, or a model that the tenant may not use.
    fn details(&self, mut details: Value) -> Value {
        if let Some(parent) = details.get_mut("parent_model").filter(|_| !self.tenant.anonymous) {
            *parent = "".into();
        }
        details
    }

    /// The tenant's models that an Ollama is serving, each as that replica lists it. No replica is asked twice.
    async fn tags(&self) -> Result<Vec<u8>, ApiError> {
        let mut lists: HashMap<Arc<str>, Vec<Value>> = HashMap::new();
        let (mut models, mut failure) = (Vec::new(), None);
        for name in self.fleet.model_names(self.tenant.config.models.as_deref(), usize::MAX) {
            let Ok(destination) = self.route(&name) else { continue };
            let mut replicas: Vec<_> =
                destination.ollama_replicas().filter(|replica| replica.is_available()).collect();
            replicas.sort_by_key(|replica| {
                lists.get(&replica.name).map_or(1, |list| 2 * u8::from(list.is_empty()))
            });
            for replica in replicas.iter().take(MAX_TRIES) {
                if !lists.contains_key(&replica.name) {
                    let list = self.list(&destination.pool, replica).await;
                    failure = list.as_ref().err().cloned().or(failure);
                    lists.insert(replica.name.clone(), list.unwrap_or_default());
                }
                let mut entries = lists.get(&replica.name).into_iter().flatten();
                if let Some(entry) = entries.find(|entry| is_entry_of(entry, &destination.model)) {
                    let mut entry = entry.clone();
                    entry["name"] = (*name).into();
                    entry["model"] = (*name).into();
                    if let Some(details) = entry.get_mut("details") {
                        *details = self.details(details.take());
                    }
                    models.push(entry);
                    break;
                }
            }
        }
        match failure {
            Some(error) if models.is_empty() => Err(error),
            _ => Ok(json!({"models": models}).to_string().into_bytes()),
        }
    }

    async fn list(&self, pool: &Pool, replica: &Replica) -> Result<Vec<Value>, ApiError> {
        let answer = self.ask(pool, replica, "/api/tags", b"").await?;
        let models = Json(&answer).get("models");
        Ok(models.and_then(|models| serde_json::from_slice(models.0).ok()).unwrap_or_default())
    }

    async fn ask_any(
        &self,
        mut replicas: Vec<(Arc<Pool>, Arc<Replica>)>,
        path: &str,
        body: &[u8],
    ) -> Result<Vec<u8>, ApiError> {
        replicas.retain(|(_, replica)| replica.is_available());
        let mut answer = Err(Code::NoReplica.because("No Ollama that could answer is ready."));
        for (pool, replica) in replicas.iter().take(MAX_TRIES) {
            answer = self.ask(pool, replica, path, body).await;
            if answer.is_ok() {
                break;
            }
        }
        answer
    }

    /// A GET, or a POST if there is a `body`.
    async fn ask(
        &self,
        pool: &Pool,
        replica: &Replica,
        path: &str,
        body: &[u8],
    ) -> Result<Vec<u8>, ApiError> {
        let (method, settings) = (if body.is_empty() { "GET" } else { "POST" }, pool.settings());
        let call = replica.connections.call_with(method, path, &settings.client, self.credentials, body);
        let failed = |why: String| Err(Code::ReplicaFailed.because(format!("The replica {why}.")));
        match Box::pin(tokio::time::timeout(PATIENCE, call)).await {
            Ok(Ok((_, answer))) if answer.len() > MAX_ANSWER => {
                failed("gave more than the 8 MiB allowed for a look-up".into())
            }
            Ok(Ok((head, answer))) if head.status == 200 && Json(&answer).members(|_, _| ()) => Ok(answer),
            Ok(Ok((head, answer))) => {
                let message = error_message(&answer).unwrap_or_else(|| "no message".into());
                failed(format!("answered {}: {message}", head.status))
            }
            Ok(Err(error)) => failed(format!("did not answer: {error}")),
            Err(_) => {
                Err(Code::Timeout.because("The replica did not answer within the 5 s allowed for a look-up."))
            }
        }
    }
}

fn is_entry_of(entry: &Value, model: &str) -> bool {
    entry["name"].as_str().is_some_and(|name| name == model || name.strip_suffix(":latest") == Some(model))
}

fn reply(headers: Vec<u8>, body: Vec<u8>) -> Reply {
    Reply::whole(
        ReplyHead { status: 200, headers: headers.into(), events: false },
        body.into(),
        ReplyEnd::default(),
    )
}
