//! The causes of slowness that can be named, and what to try for each.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Dns,
    ClientLink,
    Upload,
    Proxy,
    BufferingProxy,
    TenantLimit,
    Gateway,
    GatewayQueue,
    HeldForCacheSpace,
    SharedCall,
    Retry,
    ReplicaLink,
    EngineFrontEnd,
    EngineQueue,
    Prefill,
    KvTransfer,
    Decode,
    Interference,
    Preemption,
    SlowReader,
    ColdReplica,
    SlowReplica,
    GpuThrottled,
    GpuError,
}

impl Cause {
    /// The name in JSON.
    pub fn name(self) -> String {
        serde_json::to_value(self).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
    }

    /// Its name in a sentence.
    pub(super) fn phrase(self) -> &'static str {
        let (phrase, _) = self.words();
        phrase
    }

    pub(super) fn advice(self) -> &'static str {
        let (_, advice) = self.words();
        advice
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Dns => ("the DNS look-up", "Use a nearer or caching resolver, and reuse connections."),
            Self::ClientLink => (
                "the client's network",
                "Reuse connections, which spares the handshakes, or run the client nearer to the server.",
            ),
            Self::Upload => (
                "uploading the request",
                "Send less, such as an image's URL in place of its bytes, or look at the client's uplink.",
            ),
            Self::Proxy => (
                "a proxy on the way",
                "Probe the gateway's own address and compare; a proxy may queue or hold the upload.",
            ),
            Self::BufferingProxy => (
                "a proxy that buffers the stream",
                "Turn response buffering and compression off for this route (nginx: proxy_buffering off).",
            ),
            Self::TenantLimit => {
                ("the tenant's own limit", "Wait for retry-after, or ask the operator for a higher limit.")
            }
            Self::Gateway => (
                "the gateway's own work",
                "Look at the gateway's CPU, the size of the request, and the shared store's latency.",
            ),
            Self::GatewayQueue => (
                "the gateway's queue",
                "Add replicas, use a class of higher priority, or raise max_in_flight if it is set.",
            ),
            Self::HeldForCacheSpace => (
                "being held for cache space",
                "The conversations outgrow the KV caches: add replicas or KV memory, or shorten their contexts.",
            ),
            Self::SharedCall => (
                "waiting for an identical request's answer",
                "Send cache-control: no-store to make a call of its own, with its own timing.",
            ),
            Self::Retry => (
                "a failed attempt on a replica",
                "Read the log of the replica that attempt-1 names, and hopwise_failed_attempts_total.",
            ),
            Self::ReplicaLink => (
                "the link to the replica",
                "Run the gateway nearer to its replicas, and look for packet loss between them.",
            ),
            Self::EngineFrontEnd => (
                "the engine's HTTP front end",
                "The engine's own times leave this out: look at its API server's CPU, tokenizing, and any proxy before it.",
            ),
            Self::EngineQueue => (
                "the engine's queue",
                "Look for traffic that reaches the replica directly, raise its batch size, or add replicas.",
            ),
            Self::Prefill => (
                "prefill",
                "Shorten the prompt, or put what requests share first so that its prefix is cached.",
            ),
            Self::KvTransfer => (
                "the KV transfer to the decode replica",
                "Look at the link between prefill and decode replicas, and at the decode replica's queue.",
            ),
            Self::Decode => (
                "decode",
                "Run fewer sequences a replica (set a class's tpot), use a faster model, or ask for fewer tokens.",
            ),
            Self::Interference => (
                "a pause for other requests' prefill",
                "Lower the engine's prefill chunk size, or give long prompts a pool of their own.",
            ),
            Self::Preemption => (
                "preemption from the KV cache",
                "The engine ran out of KV memory: give it more, or lower max_in_flight or the context length.",
            ),
            Self::SlowReader => (
                "the client's slow reading",
                "Read the stream as it comes, and do the work for each token elsewhere.",
            ),
            Self::ColdReplica => (
                "a cold replica",
                "It has just started, with empty caches: warm it before it is ready, or pin shared prompts.",
            ),
            Self::GpuThrottled => (
                "a throttled GPU",
                "Look at the machine's cooling, its power supply and the GPU's power limit, or drain the replica.",
            ),
            Self::GpuError => (
                "a GPU error",
                "Find the XID in the machine's kernel log. If the hardware is at fault, drain the replica and reset the GPU.",
            ),
            Self::SlowReplica => {
                ("a slow replica", "Compare its hardware, clocks and flags with its siblings', or drain it.")
            }
        }
    }
}
