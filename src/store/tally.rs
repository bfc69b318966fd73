//! A sum that several gateways add to. Each has its own share of it, and a share only ever rises. So a write
//! may be repeated, lost or late, and any gateway can put back what an emptied store has forgotten.

use redis::Pipeline;

/// The most shares that are read. A gateway with no ledger makes one each time it starts.
const MAX_SHARES: usize = 10_000;

/// Amounts, by the name of the gateway that counted them.
pub type Shares = Vec<(String, f64)>;

pub struct Tally {
    pub tenant: std::sync::Arc<str>,
    /// Tells it from the tenant's other tallies.
    pub name: String,
    /// When the store may forget it, in seconds since 1970.
    pub expires: i64,
    /// The least that these shares are.
    pub shares: Shares,
}

impl Tally {
    /// Adds commands that have one answer between them: all the shares, if `reads`.
    pub(super) fn write(&self, pipeline: &mut Pipeline, prefix: &str, reads: bool) {
        let key = format!("{prefix}:{{{}}}:{}", self.tenant, self.name);
        for (gateway, amount) in &self.shares {
            pipeline.cmd("ZADD").arg((&key, "GT", amount, gateway)).ignore();
        }
        pipeline.cmd("EXPIREAT").arg((&key, self.expires));
        if reads {
            pipeline.ignore().cmd("ZRANGE").arg((&key, 0, MAX_SHARES - 1, "REV", "WITHSCORES"));
        }
    }
}
