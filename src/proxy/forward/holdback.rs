//! The start of an answer, held back so that it can be checked and tried again. It is held only as far as there is
//! memory for it, and the rest is passed on as it comes.

use crate::process::{Held, Resource};
use crate::upstream::MAX_READ;

pub(super) struct Holdback<'a> {
    pub bytes: Vec<u8>,
    /// `None` while what any request is charged covers it.
    pub memory: Option<Held>,
    /// Any that the request holds.
    request: &'a Held,
}

const MAX_HELD: usize = 4 << 20;

impl<'a> Holdback<'a> {
    pub fn new(request: &'a Held) -> Self {
        Self { bytes: Vec::new(), memory: None, request }
    }

    /// Makes room for another read, or for the `expected` rest if its length is known. `beside` is held elsewhere.
    pub fn make_room(&mut self, expected: Option<usize>, beside: usize) -> bool {
        let (length, capacity) = (self.bytes.len(), self.bytes.capacity());
        if length + beside <= MAX_READ {
            // Doubling would take more than is covered.
            if length > MAX_READ / 2 {
                self.bytes.reserve_exact(MAX_READ);
            }
            return true;
        }
        if length > MAX_HELD {
            return false;
        }
        let mut wanted = capacity;
        if length + expected.unwrap_or(MAX_READ).min(MAX_READ) > capacity {
            wanted = (length + expected.unwrap_or(length.max(MAX_READ))).min(MAX_HELD + 2 * MAX_READ);
        }
        let memory = self.memory.get_or_insert_with(|| self.request.sibling(Resource::Memory));
        // An unfinished event is copied once it is whole.
        let has_room = memory.try_grow(wanted + 2 * beside);
        if has_room {
            self.bytes.reserve_exact(wanted - length);
        }
        has_room
    }
}
