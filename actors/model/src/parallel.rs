//! Spreads the work of a start-up over the cores, which have nothing else to do then.

use std::thread;

/// With fewer sandboxes, the threads would cost more than they save.
pub(crate) const MANY_SANDBOXES: usize = 10_000;

/// As `map`, and in the same order. Unless `is_much`, it stays on this thread.
pub(crate) fn map_on_all_cores<T: Sync, R: Send>(
    items: &[T],
    is_much: bool,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let map = |share: &[T]| share.iter().map(&work).collect::<Vec<_>>();
    if !is_much || items.len() < 2 {
        return map(items);
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let share_length = items.len().div_ceil(cores);
    let (own, others) = items.split_at(share_length);
    thread::scope(|scope| {
        let spawn = |share| (share, thread::Builder::new().spawn_scoped(scope, move || map(share)));
        let others: Vec<_> = others.chunks(share_length).map(spawn).collect();
        let mut results = map(own);
        for (share, thread) in others {
            // A process that is at its limit of threads does the share itself.
            let joined = thread.map(|thread| thread.join().expect("a panic ends the process"));
            results.extend(joined.unwrap_or_else(|_| map(share)));
        }
        results
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_mapped_once_and_in_order() {
        for length in 0..40 {
            let items: Vec<usize> = (0..length).collect();
            assert!(map_on_all_cores(&items, true, |item| item + 1).into_iter().eq(1..=length));
        }
    }
}
