//! A trace of claims, in CSV as programs and spreadsheets save it.

mod cells;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use sandfleet_events::{Claim, Resources, Timestamp};

use cells::DateOrder;

pub(crate) const COLUMNS: [&str; 5] =
    ["arrival", "lifetime_seconds", "ttl_seconds", "cpu_millis", "memory_mib"];
const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
const MAX_FILE_BYTES: u64 = 256 << 20;
/// Titles and notes may stand above the header.
const MAX_LINES_ABOVE: usize = 50;
/// For a lifetime, and for the whole trace.
const LONGEST: Duration = Duration::from_hours(366 * 24);

/// A trace has at least one row, and its rows are in the order of arrival.
#[derive(Debug, PartialEq)]
pub struct Trace {
    pub(crate) rows: Vec<Row>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Row {
    pub arrival: Timestamp,
    /// From the sandbox's placement. If this is longer than the ttl, the lease is renewed.
    pub lifetime: Duration,
    pub ttl_seconds: u64,
    pub size: Resources,
}

impl Row {
    pub fn claim(&self) -> Claim {
        let mut claim = Claim::default();
        claim.cpu_millis = Some(self.size.cpu_millis);
        claim.memory_mib = Some(self.size.memory_mib);
        claim.ttl_seconds = Some(self.ttl_seconds);
        claim
    }
}

struct Header {
    line: usize,
    delimiter: char,
    width: usize,
    /// Of each of [`COLUMNS`].
    positions: [usize; 5],
}

impl Trace {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
            ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over 256 MiB: cut it into parts");
            Self::parse(&bytes)
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        let text = cells::text(bytes)?;
        let header = Header::find(&text)?;
        let month_first = header.rows(&text, DateOrder::MonthFirst);
        // Only a date with slashes can be read in two ways.
        let trace = match (month_first, text.contains('/').then(|| header.rows(&text, DateOrder::DayFirst))) {
            (Ok(one), Some(Ok(other))) if !one.offsets().eq(other.offsets()) => {
                bail!("its dates could have the day or the month first: write them like 2030-01-31 12:00:00")
            }
            (Ok(trace), _) | (_, Some(Ok(trace))) => trace,
            (Err(one), Some(Err(other))) if other.0 > one.0 => bail!("line {}: {:#}", other.0, other.1),
            (Err((line, error)), _) => bail!("line {line}: {error:#}"),
        };
        ensure!(!trace.rows.is_empty(), "it has no rows under its header");
        let start = trace.start();
        let end = trace.end();
        ensure!(
            end.since(start) <= LONGEST,
            "its arrivals run from {start} to {end}: keep them within a year"
        );
        Ok(trace)
    }

    fn offsets(&self) -> impl Iterator<Item = Duration> {
        self.rows.iter().map(|row| row.arrival.since(self.start()))
    }

    pub(crate) fn start(&self) -> Timestamp {
        self.rows[0].arrival
    }

    /// The last arrival.
    pub(crate) fn end(&self) -> Timestamp {
        self.rows[self.rows.len() - 1].arrival
    }
}

impl Header {
    fn find(text: &str) -> anyhow::Result<Self> {
        let name = |cell: &str| cell.trim().trim_matches('"').trim().to_lowercase().replace([' ', '-'], "_");
        let lines = text.lines().take(MAX_LINES_ABOVE).enumerate();
        let readings = lines.flat_map(|(line, text)| {
            DELIMITERS.map(|delimiter| (line, delimiter, text.split(delimiter).map(name).collect::<Vec<_>>()))
        });
        let missing = |names: &[String]| {
            COLUMNS.into_iter().filter(|column| !names.iter().any(|name| name == column)).collect::<Vec<_>>()
        };
        let best = readings.min_by_key(|(_, _, names)| missing(names).len());
        let Some((line, delimiter, names)) =
            best.filter(|(_, _, names)| missing(names).len() < COLUMNS.len())
        else {
            bail!("it has no header: start it with the line {}", COLUMNS.join(","));
        };
        ensure!(
            missing(&names).is_empty(),
            "line {}: the header lacks {}",
            line + 1,
            missing(&names).join(" and ")
        );
        let mut positions = [0; 5];
        for (position, column) in positions.iter_mut().zip(COLUMNS) {
            let found: Vec<_> = (0..names.len()).filter(|&position| names[position] == column).collect();
            ensure!(found.len() == 1, "line {}: the header has {column} twice: remove one", line + 1);
            *position = found[0];
        }
        Ok(Self { line, delimiter, width: names.len(), positions })
    }

    /// An error comes with its line.
    fn rows(&self, text: &str, order: DateOrder) -> Result<Trace, (usize, anyhow::Error)> {
        let body = text.splitn(self.line + 2, '\n').nth(self.line + 1).unwrap_or_default();
        let mut reader = csv::ReaderBuilder::new();
        reader.delimiter(self.delimiter as u8).has_headers(false).flexible(true).trim(csv::Trim::All);
        let mut reader = reader.from_reader(body.as_bytes());
        let mut record = csv::StringRecord::new();
        let mut rows = Vec::new();
        loop {
            // The reader passes over empty lines, and counts from before them.
            let position = reader.position();
            let empty_lines =
                body.as_bytes()[position.byte() as usize..].iter().take_while(|&&byte| byte == b'\n').count();
            let line = self.line + 1 + position.line() as usize + empty_lines;
            if !reader.read_record(&mut record).map_err(|error| (line, error.into()))? {
                rows.sort_by_key(|row: &Row| row.arrival);
                return Ok(Trace { rows });
            }
            if record.iter().any(|cell| !cell.is_empty()) {
                rows.push(self.row(&record, order).map_err(|error| (line, error))?);
            }
        }
    }

    fn row(&self, record: &csv::StringRecord, order: DateOrder) -> anyhow::Result<Row> {
        let has_too_many = record.iter().skip(self.width).any(|cell| !cell.is_empty());
        ensure!(
            !has_too_many,
            "it has more cells than the header: quote a cell that holds {:?}",
            self.delimiter
        );
        let cell = |column: usize| {
            let cell = record.get(self.positions[column]).filter(|cell| !cell.is_empty());
            cell.ok_or_else(|| anyhow!("{} is empty: fill it in, or remove the row", COLUMNS[column]))
        };
        let number = |column: usize| cells::number(cell(column)?, self.delimiter).context(COLUMNS[column]);
        let whole = |column: usize| {
            let number = number(column)?;
            let is_whole = number.fract() == 0.0 && number <= u32::MAX.into();
            ensure!(is_whole, "{}: {number} is not a whole number up to {}", COLUMNS[column], u32::MAX);
            Ok(number as u32)
        };
        let arrival = cells::time(cell(0)?, order).context(COLUMNS[0])?;
        let lifetime = Duration::try_from_secs_f64(number(1)?).ok().filter(|&lifetime| lifetime <= LONGEST);
        let row = Row {
            arrival,
            lifetime: lifetime.context("lifetime_seconds is over a year: shorten it")?,
            ttl_seconds: whole(2)?.into(),
            size: Resources::new(whole(3)?, whole(4)?, 1),
        };
        row.claim().validate()?;
        Ok(row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "arrival,lifetime_seconds,ttl_seconds,cpu_millis,memory_mib\n";

    fn refusal(text: &str) -> String {
        Trace::parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_trace_reads_the_same_however_it_was_saved() {
        let plain = format!(
            "{HEADER}2026-01-12T23:00:00Z,1200,3600,2000,4096\n2026-01-13T00:00:01Z,1.5,60,500,512\n"
        );
        let utf16: Vec<u8> = format!("\u{feff}{}", plain.replace(',', "\t"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let saved = [
            "\u{feff}sep=;\r\nDemand;;\r\n\r\nMemory MiB;Arrival;Note;Lifetime seconds;TTL seconds;CPU millis\r\n\
             512;13.01.2026 00:00:01;\"a;\nb\";1,5;60;500\r\n;;;;;\r\n4 096;12.01.2026 23:00:00;;1200,0;3600;2000\r\n"
                .to_owned(),
            format!("{HEADER}1/12/2026 11:00:00 PM,\"1,200\",3600,2000,4096,\r1/13/2026 12:00:01 AM,1.5,60,500,512"),
            format!("{HEADER}12/01/2026 23:00:00,1200,3600,2000,4096\n13/01/2026 00:00:01,1.5,60,500,512"),
            plain.replace("2026-01-13T00:00:01Z", "2026-01-13 02:00:01+02:00"),
            plain.replace('Z', "+0000"),
        ];
        for bytes in saved.iter().map(String::as_bytes).chain([&utf16[..]]) {
            assert_eq!(Trace::parse(bytes).unwrap(), Trace::parse(plain.as_bytes()).unwrap());
        }
    }

    #[test]
    fn a_bad_row_is_named_by_its_line_and_column() {
        for (row, words) in [
            ("soon,1,1,1,1", "line 5: arrival: \"soon\" is not"),
            ("2026-01-05 00:00,1,1,1,1", "line 5: arrival: \"2026-01-05 00:00\" is not"),
            ("2026-01-05 00:00:00,-1,1,1,1", "line 5: lifetime_seconds: \"-1\" is not"),
            ("2026-01-05 00:00:00,1,1,0,1", "line 5: cpu_millis"),
            ("2026-01-05 00:00:00,1,1,1.5,1", "line 5: cpu_millis: 1.5 is not a whole"),
            ("2026-01-05 00:00:00,1,1,1", "line 5: memory_mib is empty"),
            ("2026-01-05 00:00:00,1,200,1,1,1", "line 5: it has more cells"),
        ] {
            let refusal = refusal(&format!("Title\n{HEADER}2026-01-05 00:00:00,1,1,1,1\n\n{row}"));
            assert!(refusal.starts_with(words), "{refusal}");
        }
    }

    #[test]
    fn what_could_be_read_in_two_ways_or_not_at_all_is_refused() {
        assert!(
            refusal(&format!("{HEADER}1/5/2026 0:00:00,1,1,1,1\n1/6/2026 0:00:00,1,1,1,1"))
                .contains("month first")
        );
        assert!(
            refusal(&format!("{HEADER}2026-01-05 00:00:00,1.200,1,1,1").replace(',', ";"))
                .contains("thousands")
        );
        assert!(refusal(&HEADER.replace("ttl", "tll")).ends_with("lacks ttl_seconds"));
        assert!(refusal(HEADER).contains("no rows") && refusal("").contains("no header"));
    }
}
