//! Whether an engine keeps tenants' prefixes apart. Several releases accept a salt and ignore it.

use super::{Dialect, Endpoint, Release, Version};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    Isolated,
    /// The engine takes no salt on this route.
    NoSalt,
    SaltIgnored,
    Unknown,
}

/// Where an engine accepts the salt, and may ignore it.
#[derive(Debug, PartialEq)]
pub enum SaltGap {
    /// Nobody has read the releases between the two.
    Releases { endpoints: &'static [Endpoint], ignored_up_to: Release, works_from: Release },
    /// For the models that have this in their name, in lower case.
    Model(&'static str),
    /// It depends on something that the engine does not state.
    Unstated,
}

impl Isolation {
    /// The name in the admin API.
    pub fn name(self) -> &'static str {
        match self {
            Self::Isolated => "isolated",
            Self::NoSalt | Self::SaltIgnored => "shared",
            Self::Unknown => "unknown",
        }
    }

    pub fn is_shared(self) -> bool {
        matches!(self, Self::NoSalt | Self::SaltIgnored)
    }
}

impl Dialect {
    /// For each route that generates or takes a salt. `has_model` says whether a served model's name has a text in it.
    pub fn isolation(
        &self,
        version: Option<&Version>,
        has_model: impl Fn(&str) -> bool,
    ) -> Vec<(Endpoint, Isolation)> {
        let release = version.and_then(|version| version.release);
        let judge = |endpoint| {
            if !self.salted.contains(&endpoint) {
                return Isolation::NoSalt;
            }
            let found = self.salt_gaps.iter().find_map(|gap| gap.judge(endpoint, release, &has_model));
            found.unwrap_or(Isolation::Isolated)
        };
        let others = self.salted.iter().copied().filter(|endpoint| !Endpoint::GENERATING.contains(endpoint));
        Endpoint::GENERATING.into_iter().chain(others).map(|endpoint| (endpoint, judge(endpoint))).collect()
    }
}

impl SaltGap {
    /// `None` if the gap does not apply.
    fn judge(
        &self,
        endpoint: Endpoint,
        release: Option<Release>,
        has_model: impl Fn(&str) -> bool,
    ) -> Option<Isolation> {
        match self {
            Self::Releases { endpoints, .. } if !endpoints.contains(&endpoint) => None,
            Self::Releases { ignored_up_to, works_from, .. } => match release {
                Some(release) if release <= *ignored_up_to => Some(Isolation::SaltIgnored),
                Some(release) if release >= *works_from => None,
                _ => Some(Isolation::Unknown),
            },
            Self::Model(name) => has_model(name).then_some(Isolation::SaltIgnored),
            Self::Unstated => Some(Isolation::Unknown),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Isolation::*;
    use super::*;
    use crate::engine::Endpoint::{Chat, Embeddings, Messages};
    use crate::engine::Engine::*;

    #[test]
    fn isolation_is_promised_only_for_releases_known_to_give_it() {
        for (engine, version, model, endpoint, expected) in [
            (Vllm, "0.26.1", "m", Messages, SaltIgnored),
            (Vllm, "0.26.1", "m", Chat, Isolated),
            (Vllm, "0.27.0", "m", Messages, Unknown),
            (Vllm, "0.29.0", "m", Messages, Isolated),
            (Vllm, "dev", "m", Messages, Unknown),
            (Vllm, "0.13.0", "m", Embeddings, SaltIgnored),
            (Vllm, "0.19.1", "m", Embeddings, Isolated),
            (Sglang, "0.5.23", "m", Messages, SaltIgnored),
            (Sglang, "1.0.1", "m", Messages, Isolated),
            (TensorRtLlm, "1.2.0", "openai/gpt-oss-20b", Chat, SaltIgnored),
            (TensorRtLlm, "1.2.0", "m", Chat, Isolated),
            (Dynamo, "", "m", Chat, Unknown),
            (Ollama, "0.33.0", "m", Chat, NoSalt),
        ] {
            let all =
                Dialect::of(engine).isolation(Version::parse(version).as_ref(), |part| model.contains(part));
            assert!(all.contains(&(endpoint, expected)), "{engine:?} {version}: {all:?}");
        }
    }
}
