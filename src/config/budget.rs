//! `[tenants.NAME.budget]`: what a tenant may spend in a day, a week or a month.

use std::num::NonZeroU64;

use serde::Deserialize;

use super::problem::Problem;
use super::{Config, is_pattern};

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Written")]
pub struct Budget {
    pub limit: f64,
    pub unit: BudgetUnit,
    pub per: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BudgetUnit {
    /// In the currency of the models' prices.
    Cost,
    Tokens,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Period {
    Day,
    Week,
    Month,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    cost: Option<f64>,
    tokens: Option<NonZeroU64>,
    per: Period,
}

impl TryFrom<Written> for Budget {
    type Error = &'static str;

    fn try_from(Written { cost, tokens, per }: Written) -> Result<Self, Self::Error> {
        match (cost, tokens) {
            (Some(limit), None) if limit.is_finite() && limit > 0.0 => {
                Ok(Self { limit, unit: BudgetUnit::Cost, per })
            }
            (Some(_), None) => Err("`cost` must be a number above zero"),
            (None, Some(tokens)) => Ok(Self { limit: tokens.get() as f64, unit: BudgetUnit::Tokens, per }),
            _ => Err("needs either `cost` or `tokens`"),
        }
    }
}

impl BudgetUnit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Cost => "cost",
            Self::Tokens => "tokens",
        }
    }
}

impl Period {
    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }
}

/// Refuses a budget that a restart would forget, or that a model with no price would get round.
pub(super) fn check(config: &Config) -> Result<(), Problem> {
    for (name, tenant) in &config.tenants {
        let Some(budget) = tenant.budget else { continue };
        let problem = |message: String| Err(Problem::at(format!("tenants.{name}.budget"), message));
        if config.server.state_dir.is_none() && config.store.is_none() {
            return problem("needs server.state_dir or a [store], or a restart would forget it".into());
        }
        if budget.unit == BudgetUnit::Tokens {
            continue;
        }
        let mut named = tenant.models.iter().flatten().filter(|model| !is_pattern(model));
        if let Some(model) = named.find(|model| !has_price(config, model)) {
            return problem(format!("is in money, but `{model}` has no price; set models.{model:?}.price"));
        }
        if config.models.values().all(|model| model.price.is_none()) {
            return problem("is in money, but no model has a price; set models.NAME.price".into());
        }
    }
    Ok(())
}

/// Names the fallbacks that tenants with a budget in money would pass over.
pub(super) fn warnings(config: &Config) -> Vec<String> {
    let mut budgets = config.tenants.values().filter_map(|tenant| tenant.budget);
    if !budgets.any(|budget| budget.unit == BudgetUnit::Cost) {
        return Vec::new();
    }
    let targets = config.models.values().flat_map(|model| &model.fallback);
    let unpriced =
        targets.filter_map(|target| target.model.as_ref()).filter(|model| !has_price(config, model));
    unpriced
        .map(|model| {
            format!("the fallback `{model}` has no price, so tenants with a budget in money will not get it")
        })
        .collect()
}

/// As far as the config alone can tell. Ollama lists `name` as `name:latest`.
fn has_price(config: &Config, name: &str) -> bool {
    let own = |name: &str| {
        let bare = name.strip_suffix(":latest").unwrap_or(name);
        let is_priced = |name: &str| config.model(name).is_some_and(|(_, model)| model.price.is_some());
        is_priced(bare) || is_priced(&format!("{bare}:latest"))
    };
    own(name) || config.model(name).and_then(|(_, model)| model.model.as_deref()).is_some_and(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(more: &str, tenant: &str) -> Result<Config, String> {
        let text = format!("pools.a.replicas = ['http://a']\n{more}\n[tenants.t]\nkeys = ['k']\n{tenant}");
        Config::parse(&text, "test".as_ref()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_budget_that_cannot_hold_is_refused() {
        let kept = "server.state_dir = 'state'";
        let priced = "server.state_dir = 'state'\nmodels.m.price = { prompt = 1 }\nmodels.alias.model = 'm'";
        for (more, tenant, words) in [
            ("", "budget = { tokens = 5, per = 'day' }", "state_dir"),
            (kept, "budget = { per = 'day' }", "either"),
            (kept, "budget = { tokens = 5, cost = 5, per = 'day' }", "either"),
            (kept, "budget = { tokens = 5, per = 'year' }", "month"),
            (kept, "budget = { cost = 5, per = 'day' }", "no model has a price"),
            (priced, "budget = { cost = nan, per = 'day' }", "above zero"),
            (priced, "budget = { cost = -1, per = 'day' }", "above zero"),
            (priced, "budget = { cost = 5, per = 'day' }\nmodels = ['m', 'free']", "`free` has no price"),
        ] {
            let error = load(more, tenant).unwrap_err();
            assert!(error.contains(words), "{tenant}: {error}");
        }
        let falls_back = format!("{priced}\nmodels.m.fallback = [{{ model = 'free' }}]");
        let warnings = load(&falls_back, "budget = { cost = 5, per = 'day' }").unwrap().warnings();
        assert!(warnings.iter().any(|warning| warning.contains("`free` has no price")), "{warnings:?}");
        load(priced, "budget = { cost = 5, per = 'week' }\nmodels = ['m', 'alias', 'x-*']").unwrap();
    }
}
