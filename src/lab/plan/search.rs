//! A search over whole numbers, and a way to run several at once.

use std::ops::RangeInclusive;

use parking_lot::Mutex;

/// The least number in `range` for which `holds` is true, taking it to stay true above that. The search
/// leaves `start` in strides that double, and then bisects.
pub(super) fn least(
    range: RangeInclusive<i32>,
    start: i32,
    mut stride: i32,
    mut holds: impl FnMut(i32) -> bool,
) -> Option<i32> {
    let (first, last) = range.into_inner();
    let (mut fails, mut passes) = (first - 1, last + 1);
    let mut next = start.max(first).min(last);
    while passes - fails > 1 {
        if holds(next) {
            passes = next;
        } else {
            fails = next;
        }
        next = if passes > last {
            (fails + stride).min(last)
        } else if fails < first {
            (passes - stride).max(first)
        } else {
            fails.midpoint(passes)
        };
        stride = stride.saturating_mul(2).min(last - first + 1);
    }
    (passes <= last).then_some(passes)
}

pub(super) type Task<'a> = Box<dyn FnOnce() + Send + 'a>;

/// Runs the tasks on up to `threads` threads, starting them in order.
pub(super) fn run_all(tasks: Vec<Task<'_>>, threads: usize) {
    let threads = threads.min(tasks.len());
    let queue = Mutex::new(tasks.into_iter());
    let next = || queue.lock().next();
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while let Some(task) = next() {
                    task();
                }
            });
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_is_found_from_any_start_in_few_tries() {
        for truth in -22..=42 {
            for start in [-100, -20, 0, 7, 40, 100] {
                let mut tries = 0;
                let found = least(-20..=40, start, 1, |at| {
                    assert!((-20..=40).contains(&at));
                    tries += 1;
                    at >= truth
                });
                assert_eq!(found, (truth <= 40).then_some(truth.max(-20)), "from {start}");
                assert!(tries <= 13);
            }
        }
    }
}
