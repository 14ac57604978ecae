//! Traces of claims, in CSV.

use sandfleet_replay::Trace;

use crate::bounded;

const HEADER: &str = "arrival,lifetime_seconds,ttl_seconds,cpu_millis,memory_mib\n";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let plain = format!(
        "{HEADER}2026-01-12T23:00:00Z,1200,3600,2000,4096\n2026-01-13 02:00:01.5+02:00,1.5,60,500,512\n"
    );
    let slashed = format!("{HEADER}1/13/2026 11:00:00 PM,\"1,200\",3600,2000,4096,\r\n");
    let german = "sep=;\r\nMemory MiB;Arrival;Note;Lifetime seconds;TTL seconds;CPU millis\r\n\
                  4 096;13.01.2026 00:00:01;\"a;\nb\";1,5;60;500\r\n";
    vec![in_utf16(&plain), plain.into(), slashed.into(), german.into()]
}

/// The new byte order mark takes the place of the old one.
fn in_utf16(text: &str) -> Vec<u8> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// A trace has no writer, so it is read back from another encoding.
pub(super) fn run(input: &[u8]) -> bool {
    let trace = bounded(input, || Trace::parse(input)).ok();
    if let Ok(text) = str::from_utf8(input) {
        assert_eq!(Trace::parse(&in_utf16(text)).ok(), trace);
    }
    trace.is_some()
}
