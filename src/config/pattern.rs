//! Model names with a `*`, which stands for any text.

use super::problem::Problem;
use super::{Config, Model};

pub fn is_pattern(name: &str) -> bool {
    name.contains('*')
}

/// Whether `name` fits `pattern`. One with no `*` fits only itself.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(start).and_then(|name| name.strip_suffix(end));
    between
        .and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1)))
        .is_some()
}

impl Config {
    /// The table under `[models]` for `name`, with its key: the exact name's, or else the longest pattern's.
    pub fn model(&self, name: &str) -> Option<(&String, &Model)> {
        self.models.get_key_value(name).or_else(|| {
            self.models.get_key_value(self.patterns.iter().find(|pattern| matches(pattern, name))?)
        })
    }
}

/// Checks the patterns, and returns those under `[models]` in the order in which they are tried.
pub(super) fn resolve(config: &Config) -> Result<Vec<String>, Problem> {
    let mut patterns = Vec::new();
    for (name, model) in &config.models {
        let at = format!("models.{name}");
        check_target(model.model.as_deref(), format!("{at}.model"))?;
        let candidate = model.canary.as_ref().and_then(|canary| canary.model.as_deref());
        check_target(candidate, format!("{at}.canary.model"))?;
        for target in &model.fallback {
            check_target(target.model.as_deref(), format!("{at}.fallback"))?;
        }
        if is_pattern(name) {
            check_syntax(name, &at)?;
            if *model == Model::default() {
                return Err(Problem::at(at, "this pattern does nothing; give it `model`, `pool` or `price`"));
            }
            patterns.push(name.clone());
        }
    }
    for (name, class) in &config.classes {
        let target = class.overflow.as_ref().and_then(|target| target.model.as_deref());
        check_target(target, format!("classes.{name}.overflow.model"))?;
    }
    for (name, tenant) in &config.tenants {
        for pattern in tenant.models.iter().flatten().filter(|model| is_pattern(model)) {
            check_syntax(pattern, &format!("tenants.{name}.models"))?;
        }
    }
    patterns.sort_by_key(|pattern| std::cmp::Reverse(pattern.len()));
    Ok(patterns)
}

fn check_target(model: Option<&str>, at: String) -> Result<(), Problem> {
    if model.is_some_and(is_pattern) {
        return Err(Problem::at(at, "must be one model's name, not a pattern"));
    }
    Ok(())
}

fn check_syntax(pattern: &str, at: &str) -> Result<(), Problem> {
    if pattern.contains("**") || pattern.contains(['?', '^', '$', '|', '\\', '{']) {
        let message = format!("in {pattern:?}, only a single `*` is special; write it like \"claude-*\"");
        return Err(Problem::at(at, message));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name) in [("a-*", "a-"), ("*", ""), ("*b*", "abc"), ("a*b*c", "a-b-b-c"), ("é*", "éa")]
        {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("a-*", "a"), ("a*a", "a"), ("a*b*c", "a-c"), ("a", "ab"), ("*b*b*", "abc")] {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
    }
}
