//! Text, numbers and times, in the spellings that spreadsheets use. What could mean two things is refused.

use anyhow::{Context, bail, ensure};
use chrono::{DateTime, NaiveDate, NaiveTime};
use sandfleet_events::{Timestamp, excerpt, text};

/// Two-digit years come first, since `%Y` would take 26 for the year 26.
const DATES: [&str; 10] = [
    "%d.%m.%y",
    "%d.%m.%Y",
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%d-%b-%y",
    "%d-%b-%Y",
    "%d %b %Y",
    "%b %d, %Y",
    "%d %B %Y",
    "%B %d, %Y",
];
const TIMES: [&str; 2] = ["%H:%M:%S%.f", "%I:%M:%S%.f %p"];

/// How to read a date such as 1/5/2026.
#[derive(Clone, Copy)]
pub(super) enum DateOrder {
    MonthFirst,
    DayFirst,
}

/// With `\n` for every kind of line end. Only notes can be outside ASCII, so other 8-bit encodings lose nothing.
pub(super) fn text(bytes: &[u8]) -> anyhow::Result<String> {
    let text = text::decode_lossy(bytes);
    ensure!(!text.contains('\0'), "it is not text: save it as CSV, in UTF-8");
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A file that is divided by commas has decimal points. Any other may have decimal commas.
pub(super) fn number(cell: &str, delimiter: char) -> anyhow::Result<f64> {
    let digits = cell.replace([' ', '\u{a0}', '\u{202f}', '\''], "");
    let is_grouped_by = |mark: char| {
        let whole = if mark == ',' { digits.split('.').next().unwrap_or_default() } else { &digits };
        let mut groups = whole.split(mark);
        let leads =
            groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && !first.starts_with('0'));
        leads && whole.contains(mark) && groups.all(|group| group.len() == 3)
    };
    let plain = match delimiter {
        ',' if is_grouped_by(',') => digits.replace(',', ""),
        ',' => digits,
        _ if is_grouped_by(',') || is_grouped_by('.') => {
            bail!(
                "{} could have decimals or thousands: save numbers with no thousands separator",
                excerpt(cell)
            )
        }
        _ => digits.replace(',', "."),
    };
    let number = plain.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.with_context(|| format!("{} is not a number, 0 or more", excerpt(cell)))
}

/// A time with no zone is in UTC. One with no seconds is refused, since a spreadsheet has dropped them.
pub(super) fn time(cell: &str, order: DateOrder) -> anyhow::Result<Timestamp> {
    let slashed = match order {
        DateOrder::MonthFirst => ["%m/%d/%y", "%m/%d/%Y"],
        DateOrder::DayFirst => ["%d/%m/%y", "%d/%m/%Y"],
    };
    let in_format = |format: &str| {
        let (date, rest) = NaiveDate::parse_and_remainder(cell, format).ok()?;
        let rest = rest.strip_prefix([' ', 'T', ','])?.trim_end_matches("UTC").trim_end_matches('Z').trim();
        let time = TIMES.iter().find_map(|format| NaiveTime::parse_from_str(rest, format).ok())?;
        Some(date.and_time(time).and_utc())
    };
    let zoned = ["%FT%T%.f %#z", "%F %T%.f %#z"]
        .into_iter()
        .find_map(|format| DateTime::parse_from_str(cell, format).ok());
    let time =
        zoned.map(|time| time.to_utc()).or_else(|| slashed.into_iter().chain(DATES).find_map(in_format));
    let time = time.filter(|time| time.timestamp() >= 0).map(Timestamp::from);
    time.with_context(|| {
        format!(
            "{} is not a date and time with seconds, from 1970 on: write it like 2030-01-31 12:00:00",
            excerpt(cell)
        )
    })
}
