//! What every request needs.

use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::cache::Cache;
use crate::config::Config;
use crate::fleet::Fleet;
use crate::observe::Observer;
use crate::tenant::Tenants;

pub struct Gateway {
    pub config: Arc<ArcSwap<Config>>,
    pub fleet: Arc<Fleet>,
    pub tenants: Arc<Tenants>,
    pub cache: Arc<Cache>,
    pub observer: Arc<Observer>,
}
