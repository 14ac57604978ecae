//! An ordered set that finds its first or last item with at least some CPU and memory.
//!
//! It is a treap whose nodes also know the most of each amount beneath them, so a search skips every
//! subtree that cannot match. Where the order starts with one of the amounts, a search takes O(log n).

use std::cmp::Ordering;
use std::hash::{BuildHasher, Hash};
use std::iter::successors;
use std::ops::{Bound, RangeBounds};

use foldhash::quality::FixedState;

/// CPU, then memory.
pub(crate) type Amounts = (u32, u32);

#[derive(Clone, Copy, Debug)]
pub(crate) enum End {
    First,
    Last,
}

pub(crate) struct FitTree<K>(Link<K>);

type Link<K> = Option<Box<Node<K>>>;

struct Node<K> {
    key: K,
    amounts: Amounts,
    most: Amounts,
    /// A hash of its first key, which keeps the tree balanced without a random source.
    heap_order: u64,
    left: Link<K>,
    right: Link<K>,
}

impl<K> Default for FitTree<K> {
    fn default() -> Self {
        Self(None)
    }
}

fn covers(have: Amounts, need: Amounts) -> bool {
    have.0 >= need.0 && have.1 >= need.1
}

impl<K: Ord + Hash> FitTree<K> {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// `key` must not be in the tree.
    pub fn insert(&mut self, key: K, amounts: Amounts) {
        let heap_order = FixedState::default().hash_one(&key);
        insert(
            &mut self.0,
            Box::new(Node { key, amounts, most: amounts, heap_order, left: None, right: None }),
        );
    }

    pub fn remove(&mut self, key: &K) {
        remove(&mut self.0, key);
    }

    /// A worker that is being filled mostly keeps its place in the order, and is then changed where it is.
    pub fn replace(&mut self, old: &K, new: K, amounts: Amounts) {
        if let Some(new) = change_in_place(&mut self.0, old, new, amounts) {
            self.remove(old);
            self.insert(new, amounts);
        }
    }

    /// Of the `keys` that have `need` and that `is_allowed`, the nearest to `end`.
    pub fn find(
        &self,
        keys: &impl RangeBounds<K>,
        end: End,
        need: Amounts,
        is_allowed: &impl Fn(&K) -> bool,
    ) -> Option<&K> {
        find(&self.0, keys, end, need, is_allowed)
    }
}

impl<K> Node<K> {
    fn recount(&mut self) {
        let children = [&self.left, &self.right].into_iter().flatten();
        self.most =
            children.fold(self.amounts, |most, child| (most.0.max(child.most.0), most.1.max(child.most.1)));
    }
}

fn find<'a, K: Ord>(
    link: &'a Link<K>,
    keys: &impl RangeBounds<K>,
    end: End,
    need: Amounts,
    is_allowed: &impl Fn(&K) -> bool,
) -> Option<&'a K> {
    let node = link.as_ref().filter(|node| covers(node.most, need))?;
    if !(keys.start_bound(), Bound::Unbounded).contains(&node.key) {
        return find(&node.right, keys, end, need, is_allowed);
    }
    if !keys.contains(&node.key) {
        return find(&node.left, keys, end, need, is_allowed);
    }
    let (near, far) = match end {
        End::First => (&node.left, &node.right),
        End::Last => (&node.right, &node.left),
    };
    find(near, keys, end, need, is_allowed)
        .or_else(|| (covers(node.amounts, need) && is_allowed(&node.key)).then_some(&node.key))
        .or_else(|| find(far, keys, end, need, is_allowed))
}

fn insert<K: Ord>(link: &mut Link<K>, mut new: Box<Node<K>>) {
    match link {
        Some(node) if node.heap_order >= new.heap_order => {
            insert(if new.key < node.key { &mut node.left } else { &mut node.right }, new);
            node.recount();
        }
        _ => {
            (new.left, new.right) = split(link.take(), &new.key);
            new.recount();
            *link = Some(new);
        }
    }
}

fn remove<K: Ord>(link: &mut Link<K>, key: &K) {
    let Some(node) = link else { return };
    match key.cmp(&node.key) {
        Ordering::Less => remove(&mut node.left, key),
        Ordering::Greater => remove(&mut node.right, key),
        Ordering::Equal => {
            *link = join(node.left.take(), node.right.take());
            return;
        }
    }
    node.recount();
}

/// Gives `new` back if it belongs elsewhere.
fn change_in_place<K: Ord>(link: &mut Link<K>, old: &K, new: K, amounts: Amounts) -> Option<K> {
    let Some(node) = link else { return Some(new) };
    let misplaced = match (old.cmp(&node.key), new.cmp(&node.key)) {
        (Ordering::Less, Ordering::Less) => change_in_place(&mut node.left, old, new, amounts),
        (Ordering::Greater, Ordering::Greater) => change_in_place(&mut node.right, old, new, amounts),
        (Ordering::Equal, _) => {
            let before = successors(node.left.as_ref(), |node| node.right.as_ref()).last();
            let after = successors(node.right.as_ref(), |node| node.left.as_ref()).last();
            if before.is_some_and(|node| node.key > new) || after.is_some_and(|node| node.key < new) {
                return Some(new);
            }
            node.key = new;
            node.amounts = amounts;
            None
        }
        _ => Some(new),
    };
    if misplaced.is_none() {
        node.recount();
    }
    misplaced
}

/// The keys below `key`, and the rest.
fn split<K: Ord>(link: Link<K>, key: &K) -> (Link<K>, Link<K>) {
    let Some(mut node) = link else { return (None, None) };
    let other;
    if node.key < *key {
        (node.right, other) = split(node.right.take(), key);
        node.recount();
        (Some(node), other)
    } else {
        (other, node.left) = split(node.left.take(), key);
        node.recount();
        (other, Some(node))
    }
}

/// Every key of `low` is below every key of `high`.
fn join<K>(low: Link<K>, high: Link<K>) -> Link<K> {
    let mut root = match (low, high) {
        (None, only) | (only, None) => return only,
        (Some(mut low), Some(high)) if low.heap_order >= high.heap_order => {
            low.right = join(low.right.take(), Some(high));
            low
        }
        (low, Some(mut high)) => {
            high.left = join(low, high.left.take());
            high
        }
    };
    root.recount();
    Some(root)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn depth<K>(link: &Link<K>) -> usize {
        link.as_ref().map_or(0, |node| 1 + depth(&node.left).max(depth(&node.right)))
    }

    #[test]
    fn keys_that_come_in_order_leave_it_shallow() {
        let mut tree = FitTree::default();
        (0..50_000).for_each(|key| tree.insert(key, (key, 0)));
        assert!(depth(&tree.0) < 60, "{}", depth(&tree.0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn it_finds_what_a_scan_finds(steps in prop::collection::vec((0..40u8, (0..9u32, 0..9u32)), 0..120)) {
            let (mut tree, mut plain) = (FitTree::default(), BTreeMap::new());
            let is_allowed = |key: &u8| !key.is_multiple_of(7);
            for (key, amounts) in steps {
                let keys = key / 4..=key + 9;
                let fitting = || plain.range(keys.clone()).filter(|(key, have)| covers(**have, amounts) && is_allowed(key));
                prop_assert_eq!(tree.find(&keys, End::First, amounts, &is_allowed), fitting().next().map(|found| found.0));
                prop_assert_eq!(tree.find(&keys, End::Last, amounts, &is_allowed), fitting().next_back().map(|found| found.0));
                if plain.remove(&key).is_some() {
                    match key.checked_sub(amounts.0 as u8).filter(|new| amounts.1 > 2 && !plain.contains_key(new)) {
                        Some(new) => {
                            plain.insert(new, amounts);
                            tree.replace(&key, new, amounts);
                        }
                        None => tree.remove(&key),
                    }
                } else {
                    plain.insert(key, amounts);
                    tree.insert(key, amounts);
                }
            }
        }
    }
}
