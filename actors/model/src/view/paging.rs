//! Page tokens. Each holds the first page's index, so that the feed from any page misses no change.

use std::fmt::Display;
use std::ops::Bound;
use std::str::FromStr;

use sandfleet_events::{ApiError, MAX_PAGE_SIZE, Page, excerpt};

use super::View;

pub(super) struct Paging<K> {
    /// The page starts after this key.
    pub after: Option<K>,
    size: usize,
    index: u64,
}

/// None and 0 give the largest.
pub fn page_size(wanted: Option<u64>) -> usize {
    wanted.filter(|&size| size > 0).map_or(MAX_PAGE_SIZE, |size| size.min(MAX_PAGE_SIZE as u64) as usize)
}

pub fn foreign_page_token(token: &str) -> ApiError {
    ApiError::invalid(format!(
        "page_token: {} is not from this list: send next_page_token as it came",
        excerpt(token)
    ))
}

impl View {
    /// Call it before reading any item, so that no item is older than the index.
    pub(super) fn paging<K: FromStr>(
        &self,
        size: Option<u64>,
        token: Option<&str>,
    ) -> Result<Paging<K>, ApiError> {
        let size = page_size(size);
        let Some(token) = token.filter(|token| !token.is_empty()) else {
            return Ok(Paging { after: None, size, index: self.position().head.index });
        };
        let parts =
            token.split_once('.').and_then(|(index, after)| index.parse().ok().zip(after.parse().ok()));
        let (index, after) = parts.ok_or_else(|| foreign_page_token(token))?;
        Ok(Paging { after: Some(after), size, index })
    }
}

impl<K: Display> Paging<K> {
    /// The keys that are still to come.
    pub fn rest(&self) -> (Bound<&K>, Bound<&K>) {
        (self.after.as_ref().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)
    }

    pub fn fill<T>(&self, found: impl Iterator<Item = (K, T)>) -> Page<T> {
        self.fill_until(found, |_| false)
    }

    /// The page ends early, after the item for which `is_full` holds.
    pub fn fill_until<T>(
        &self,
        mut found: impl Iterator<Item = (K, T)>,
        mut is_full: impl FnMut(&T) -> bool,
    ) -> Page<T> {
        let (mut items, mut last) = (Vec::new(), None);
        for (key, item) in found.by_ref() {
            let is_last = is_full(&item) || items.len() + 1 == self.size;
            items.push(item);
            if is_last {
                last = Some(key);
                break;
            }
        }
        let last = last.filter(|_| found.next().is_some());
        Page::new(items, last.map(|last| format!("{}.{last}", self.index)), self.index)
    }
}
