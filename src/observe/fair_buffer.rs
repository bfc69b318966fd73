//! A bounded buffer that tenants share. Any of them may fill it, and when it is full the tenant that holds
//! the most loses its oldest item. So a tenant that holds no more than an equal part never loses one.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

pub struct FairBuffer<T> {
    capacity: usize,
    used: usize,
    pushed: u64,
    /// Only tenants that hold something.
    holdings: FxHashMap<u64, Holding<T>>,
    /// The last is the next to lose an item.
    by_size: BTreeSet<Rank>,
}

struct Holding<T> {
    size: usize,
    entries: VecDeque<Entry<T>>,
}

struct Entry<T> {
    number: u64,
    size: usize,
    item: T,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    size: usize,
    oldest: Reverse<u64>,
    tenant: u64,
}

impl<T> FairBuffer<T> {
    /// `capacity` is in the unit of the sizes that items are pushed with.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, pushed: 0, holdings: FxHashMap::default(), by_size: BTreeSet::new() }
    }

    /// Adds an item, and hands `evict` those that make room for it.
    pub fn push(&mut self, tenant: u64, item: T, size: usize, mut evict: impl FnMut(T)) {
        self.pushed += 1;
        let entry = Entry { number: self.pushed, size, item };
        self.change(tenant, |holding| {
            holding.size += size;
            holding.entries.push_back(entry);
        });
        while self.used > self.capacity
            && let Some(largest) = self.by_size.last().map(|rank| rank.tenant)
            && let Some(oldest) = self.change(largest, Holding::pop)
        {
            evict(oldest.item);
        }
    }

    /// Takes out up to `count` items, in equal parts from each tenant, and returns them oldest first.
    pub fn take(&mut self, count: usize) -> Vec<T> {
        let mut taken = Vec::new();
        while taken.len() < count && !self.is_empty() {
            let wanted = count - taken.len();
            let each = (wanted / self.holdings.len()).max(1);
            let tenants: Vec<_> = self.by_size.iter().take(wanted).map(|rank| rank.tenant).collect();
            for tenant in tenants {
                self.change(tenant, |holding| taken.extend(std::iter::from_fn(|| holding.pop()).take(each)));
            }
        }
        taken.sort_by_key(|entry| entry.number);
        taken.into_iter().map(|entry| entry.item).collect()
    }

    /// Oldest first.
    pub fn items(&self) -> Vec<&T> {
        let mut entries: Vec<_> = self.holdings.values().flat_map(|holding| &holding.entries).collect();
        entries.sort_by_key(|entry| entry.number);
        entries.into_iter().map(|entry| &entry.item).collect()
    }

    pub fn used(&self) -> usize {
        self.used
    }

    pub fn is_empty(&self) -> bool {
        self.holdings.is_empty()
    }

    fn change<R>(&mut self, tenant: u64, edit: impl FnOnce(&mut Holding<T>) -> R) -> R {
        let holding =
            self.holdings.entry(tenant).or_insert_with(|| Holding { size: 0, entries: VecDeque::new() });
        if let Some(rank) = holding.rank(tenant) {
            self.by_size.remove(&rank);
        }
        self.used -= holding.size;
        let result = edit(holding);
        self.used += holding.size;
        // Or every tenant that once filled the buffer would keep the memory for that.
        if holding.entries.capacity() > 4 * holding.entries.len() + 4 {
            holding.entries.shrink_to(2 * holding.entries.len());
        }
        if let Some(rank) = holding.rank(tenant) {
            self.by_size.insert(rank);
        } else {
            self.holdings.remove(&tenant);
        }
        result
    }
}

impl<T> Holding<T> {
    fn pop(&mut self) -> Option<Entry<T>> {
        let entry = self.entries.pop_front()?;
        self.size -= entry.size;
        Some(entry)
    }

    fn rank(&self, tenant: u64) -> Option<Rank> {
        Some(Rank { size: self.size, oldest: Reverse(self.entries.front()?.number), tenant })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_tenant_may_fill_it_and_gives_way_to_others_down_to_an_equal_part() {
        let mut buffer = FairBuffer::new(6);
        let mut evicted = Vec::new();
        for (tenant, items) in [(1, 10..18), (2, 20..22), (1, 30..90), (3, 90..95)] {
            for item in items {
                buffer.push(tenant, item, 1, |old| evicted.push(old));
            }
        }
        assert_eq!(buffer.items(), [&20, &21, &88, &89, &93, &94]);
        assert_eq!((evicted.len(), buffer.used()), (69, 6));
        assert_eq!(buffer.take(3), [20, 88, 93]);
        assert_eq!(buffer.take(usize::MAX), [21, 89, 94]);
        assert!(buffer.is_empty() && buffer.by_size.is_empty() && buffer.used() == 0);
    }

    #[test]
    fn with_more_tenants_than_room_the_oldest_go() {
        let mut buffer = FairBuffer::new(20);
        for tenant in (0..100).rev() {
            buffer.push(tenant, tenant, 10, drop);
        }
        assert_eq!((buffer.items(), buffer.holdings.len()), (vec![&1, &0], 2));
    }
}
