//! How deep in a least-recently-used cache something lies.
//!
//! Whatever is released gets the next stamp. Its *depth* is the bytes that are in use or were released
//! after it, itself included, and an engine has evicted it once that passes its capacity. Stamps are
//! grouped into layers that grow with their depth, so there are a few hundred at most.

#[derive(Debug, Default)]
pub(in crate::schedule) struct Recency {
    /// Oldest first.
    layers: Vec<Layer>,
    /// Bytes that running jobs hold.
    pinned: f64,
    next_stamp: u64,
    merge_at: usize,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    first_stamp: u64,
    bytes: f64,
    /// As of the last [`Recency::settle`].
    depth: f64,
}

/// The stamp of what a running job holds.
pub(in crate::schedule) const PINNED: u64 = u64::MAX;

/// A layer holds up to this share of the capacity, or of its own depth if that is more.
const GRAIN_OF_CAPACITY: f64 = 1.0 / 128.0;
const GRAIN_OF_DEPTH: f64 = 1.0 / 32.0;

impl Recency {
    pub fn pin(&mut self, bytes: f64) {
        self.pinned += bytes;
    }

    /// Takes bytes out of where they lie.
    pub fn remove(&mut self, stamp: u64, bytes: f64) {
        if stamp == PINNED {
            self.pinned = (self.pinned - bytes).max(0.0);
        } else if let Some(at) = self.position(stamp) {
            self.layers[at].bytes = (self.layers[at].bytes - bytes).max(0.0);
        }
    }

    /// Returns bytes to where they lay, unless that is forgotten.
    pub fn put_back(&mut self, stamp: u64, bytes: f64) {
        if let Some(at) = self.position(stamp) {
            self.layers[at].bytes += bytes;
        }
    }

    /// Stamps are not reused, so every earlier one reads as forgotten.
    pub fn clear(&mut self) {
        *self = Self { next_stamp: self.next_stamp, ..Self::default() };
    }

    /// Puts bytes on top, and returns their stamp.
    pub fn push(&mut self, bytes: f64, capacity: f64) -> u64 {
        self.next_stamp += 1;
        match self.layers.last_mut() {
            Some(top) if top.bytes + bytes <= GRAIN_OF_CAPACITY * capacity => top.bytes += bytes,
            _ => self.layers.push(Layer { first_stamp: self.next_stamp, bytes, depth: 0.0 }),
        }
        self.next_stamp
    }

    /// Brings the depths up to date, and forgets what lies deeper than `deepest`.
    pub fn settle(&mut self, capacity: f64, deepest: f64) {
        if self.layers.len() > self.merge_at {
            self.merge(capacity);
        }
        let mut depth = self.pinned;
        for layer in self.layers.iter_mut().rev() {
            depth += layer.bytes;
            layer.depth = depth;
        }
        let gone = self.layers.partition_point(|layer| layer.depth - layer.bytes > deepest);
        self.layers.drain(..gone);
    }

    /// Infinite for a stamp that is forgotten.
    pub fn depth(&self, stamp: u64) -> f64 {
        if stamp == PINNED {
            return self.pinned;
        }
        self.position(stamp).map_or(f64::INFINITY, |at| self.layers[at].depth)
    }

    /// The oldest stamp that lies no deeper than `depth`.
    pub fn oldest_within(&self, depth: f64) -> u64 {
        let at = self.layers.partition_point(|layer| layer.depth - layer.bytes / 2.0 > depth);
        self.layers.get(at).map_or(self.next_stamp + 1, |layer| layer.first_stamp)
    }

    pub fn total(&self) -> f64 {
        self.layers.first().map_or(self.pinned, |oldest| oldest.depth)
    }

    /// Each layer's first stamp and bytes, oldest first. What is pinned makes the last.
    pub fn save(&self) -> Vec<(u64, f64)> {
        let layers = self.layers.iter().map(|layer| (layer.first_stamp, layer.bytes));
        layers.chain([(self.next_stamp + 1, self.pinned)]).collect()
    }

    /// Puts saved layers on top, and returns what must be added to their stamps.
    pub fn restore(&mut self, saved: &[(u64, f64)]) -> u64 {
        let offset = self.next_stamp;
        for &(stamp, bytes) in saved {
            self.next_stamp = offset.saturating_add(stamp).max(self.next_stamp);
            self.layers.push(Layer { first_stamp: self.next_stamp, bytes, depth: 0.0 });
        }
        offset
    }

    fn position(&self, stamp: u64) -> Option<usize> {
        self.layers.partition_point(|layer| layer.first_stamp <= stamp).checked_sub(1)
    }

    fn merge(&mut self, capacity: f64) {
        self.layers.dedup_by(|newer, older| {
            let grain = (GRAIN_OF_CAPACITY * capacity).max(GRAIN_OF_DEPTH * older.depth);
            let fits = older.bytes + newer.bytes <= grain || older.bytes == 0.0;
            if fits {
                older.bytes += newer.bytes;
            }
            fits
        });
        self.merge_at = self.layers.len() + 32;
    }
}
