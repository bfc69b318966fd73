//! How fast request bodies are scanned and hashed: `cargo bench --bench scan`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use bytes::Bytes;
use hopwise::api::{Endpoint, PromptSink, Scan};
use hopwise::schedule::PromptHasher;
use serde_json::{Value, json};

struct Hasher(PromptHasher);

impl PromptSink for Hasher {
    fn text(&mut self, text: &[u8]) {
        self.0.feed(text);
    }

    fn media(&mut self, data: &[u8]) {
        self.0.feed_opaque(data);
    }
}

fn main() -> anyhow::Result<()> {
    let prose =
        "The quick brown fox jumps over the lazy dog, and then it does so all over again, as foxes will.\n";
    let code = "    if name == \"value\":\n        return 1\n";
    let chat = |text: String| json!({"model": "m", "messages": [{"role": "user", "content": text}]});
    let turns: Vec<Value> = (0..120).map(|_| json!({"role": "user", "content": prose.repeat(4)})).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let ids: Vec<u32> = (0..9000).map(|_| random.u32(..150_000) >> random.u32(..8)).collect();
    for (name, body) in [
        ("prose, 1 KB", chat(prose.repeat(10))),
        ("prose, 48 KB", chat(prose.repeat(500))),
        ("prose, 30 MiB", chat(prose.repeat(324_000))),
        ("120 turns, 48 KB", json!({"model": "m", "messages": turns})),
        ("code, 48 KB", chat(code.repeat(1090))),
        ("Chinese, 48 KB", chat("敏捷的棕色狐狸跳过了懒狗，然后又跳了一次。".repeat(760))),
        ("token ids, 48 KB", json!({"model": "m", "prompt": ids})),
    ] {
        let body = Bytes::from(body.to_string());
        let mut times = Vec::new();
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(300) {
            let start = Instant::now();
            let scan = Scan::new(Endpoint::Chat, black_box(body.clone()))
                .map_err(|error| anyhow::anyhow!(error.message))?;
            let mut hasher = Hasher(PromptHasher::new(1));
            scan.prompt(&mut hasher);
            black_box(hasher.0.finish());
            times.push(start.elapsed());
        }
        times.sort_unstable();
        let median = times[times.len() / 2].as_secs_f64();
        println!("{name:<18} {:>9.1} µs {:>6.2} GB/s", median * 1e6, body.len() as f64 / median / 1e9);
    }
    Ok(())
}
