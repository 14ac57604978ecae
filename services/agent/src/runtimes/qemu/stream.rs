//! Takes the pages out of QEMU's migration stream, and puts them back.
//!
//! The stream has 8 bytes before each page, so the store of chunks would find no page in it twice. Here it becomes two
//! files: whole pages, and steps that say what lay between them. Nothing in the stream is believed or acted on. What does
//! not look like a page is kept as it is, so any bytes come back the same, whichever QEMU wrote them.
//!
//! QEMU's migration/ram.c has the format: a big-endian offset with flags in its low bits, the name of a block of memory
//! unless that is as before, and then the page, or one zero for a page of zeros.

use std::io::{self, BufRead, ErrorKind, Read, Write};

const PAGE_BYTES: usize = 4096;
const HEADER_BYTES: usize = 8;
const ZEROS_FLAG: u64 = 0x02;
const PAGE_FLAG: u64 = 0x08;
const SAME_BLOCK_FLAG: u64 = 0x20;
/// A page, with the longest name.
const MAX_RECORD_BYTES: usize = HEADER_BYTES + 256 + PAGE_BYTES;
const READ_BYTES: u64 = 256 << 10;
const MAX_LITERAL_BYTES: usize = 64 << 10;

/// Each step is its kind, a count in 4 bytes, and what is said here.
mod kind {
    /// So many bytes.
    pub const LITERAL: u8 = 0;
    /// The header of the first of so many pages that are neighbours.
    pub const PAGES: u8 = 1;
    /// Likewise for pages of zeros.
    pub const ZEROS: u8 = 2;
    /// Nothing. The page's header is in the literal before.
    pub const BARE_PAGE: u8 = 3;
}

enum Record {
    Page(u64),
    Zeros(u64),
    /// The first page of a block, after so many bytes.
    NamedPage(usize),
    Other,
}

fn record_at(bytes: &[u8], ram_bytes: u64) -> Record {
    let Some((header, rest)) = bytes.split_first_chunk::<HEADER_BYTES>() else { return Record::Other };
    let header = u64::from_be_bytes(*header);
    if header >= ram_bytes {
        return Record::Other;
    }
    let flags = header % PAGE_BYTES as u64;
    let name = || rest.get(1..=usize::from(*rest.first()?)).filter(|name| !name.is_empty());
    if flags == PAGE_FLAG | SAME_BLOCK_FLAG && rest.len() >= PAGE_BYTES {
        Record::Page(header)
    } else if flags == ZEROS_FLAG | SAME_BLOCK_FLAG && rest.first() == Some(&0) {
        Record::Zeros(header)
    } else if flags == PAGE_FLAG
        && let Some(name) = name()
        && name.iter().all(u8::is_ascii_graphic)
        && rest.len() > name.len() + PAGE_BYTES
    {
        Record::NamedPage(HEADER_BYTES + 1 + name.len())
    } else {
        Record::Other
    }
}

/// At most one of `literal` and `run` has anything.
struct Steps<W> {
    out: W,
    literal: Vec<u8>,
    run: Option<Run>,
}

struct Run {
    kind: u8,
    first: u64,
    count: u32,
}

impl Run {
    fn header(&self, position: u32) -> u64 {
        self.first.wrapping_add(u64::from(position) * PAGE_BYTES as u64)
    }
}

impl<W: Write> Steps<W> {
    fn write(out: &mut W, kind: u8, count: u32, rest: &[u8]) -> io::Result<()> {
        [&[kind][..], &count.to_be_bytes(), rest].into_iter().try_for_each(|part| out.write_all(part))
    }

    fn end_step(&mut self) -> io::Result<()> {
        if let Some(Run { kind, first, count }) = self.run.take() {
            Self::write(&mut self.out, kind, count, &first.to_be_bytes())?;
        }
        if !self.literal.is_empty() {
            Self::write(&mut self.out, kind::LITERAL, self.literal.len() as u32, &self.literal)?;
            self.literal.clear();
        }
        Ok(())
    }

    fn add_literal(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.run.is_some() || self.literal.len() >= MAX_LITERAL_BYTES {
            self.end_step()?;
        }
        self.literal.extend_from_slice(bytes);
        Ok(())
    }

    fn add_header(&mut self, kind: u8, header: u64) -> io::Result<()> {
        match &mut self.run {
            Some(run) if run.kind == kind && run.header(run.count) == header && run.count < u32::MAX => {
                run.count += 1
            }
            _ => {
                self.end_step()?;
                self.run = Some(Run { kind, first: header, count: 1 });
            }
        }
        Ok(())
    }
}

/// For a machine with `ram_bytes` of memory. The caller bounds the stream.
pub fn split(
    mut stream: impl Read,
    ram_bytes: u64,
    steps: impl Write,
    mut pages: impl Write,
) -> io::Result<()> {
    let mut steps = Steps { out: steps, literal: Vec::new(), run: None };
    let (mut buffer, mut has_ended) = (Vec::new(), false);
    while !has_ended {
        has_ended = stream.by_ref().take(READ_BYTES).read_to_end(&mut buffer)? == 0;
        let mut rest = &buffer[..];
        while rest.len() >= MAX_RECORD_BYTES || (has_ended && !rest.is_empty()) {
            let (skipped_bytes, page_bytes) = match record_at(rest, ram_bytes) {
                Record::Page(header) => {
                    steps.add_header(kind::PAGES, header)?;
                    (HEADER_BYTES, PAGE_BYTES)
                }
                Record::Zeros(header) => {
                    steps.add_header(kind::ZEROS, header)?;
                    (HEADER_BYTES + 1, 0)
                }
                Record::NamedPage(head_bytes) => {
                    steps.add_literal(&rest[..head_bytes])?;
                    steps.end_step()?;
                    Steps::write(&mut steps.out, kind::BARE_PAGE, 1, &[])?;
                    (head_bytes, PAGE_BYTES)
                }
                Record::Other => {
                    steps.add_literal(&rest[..1])?;
                    (1, 0)
                }
            };
            pages.write_all(&rest[skipped_bytes..][..page_bytes])?;
            rest = &rest[skipped_bytes + page_bytes..];
        }
        let taken_bytes = buffer.len() - rest.len();
        buffer.drain(..taken_bytes);
    }
    steps.end_step()?;
    steps.out.flush().and(pages.flush())
}

/// Undoes [`split`].
pub fn join(mut steps: impl BufRead, mut pages: impl Read, mut stream: impl Write) -> io::Result<()> {
    let mut page = [0; PAGE_BYTES];
    while !steps.fill_buf()?.is_empty() {
        let [kind, count @ ..] = read_array::<5>(&mut steps)?;
        let count = u32::from_be_bytes(count);
        match kind {
            kind::LITERAL => {
                if io::copy(&mut steps.by_ref().take(count.into()), &mut stream)? < u64::from(count) {
                    return Err(ErrorKind::UnexpectedEof.into());
                }
            }
            kind::PAGES | kind::ZEROS => {
                let run = Run { kind, first: u64::from_be_bytes(read_array(&mut steps)?), count };
                for position in 0..count {
                    stream.write_all(&run.header(position).to_be_bytes())?;
                    match kind {
                        kind::PAGES => pages.read_exact(&mut page).and_then(|()| stream.write_all(&page))?,
                        _ => stream.write_all(&[0])?,
                    }
                }
            }
            kind::BARE_PAGE => pages.read_exact(&mut page).and_then(|()| stream.write_all(&page))?,
            _ => return Err(ErrorKind::InvalidData.into()),
        }
    }
    stream.flush()
}

fn read_array<const BYTES: usize>(from: &mut impl Read) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    from.read_exact(&mut bytes).map(|()| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pages_come_out_whole_and_a_stream_that_is_cut_anywhere_comes_back_the_same() {
        let page = |number: u64| [number as u8 | 1; PAGE_BYTES];
        let mut stream = [&b"QEVM\0\0\0\x03"[..], &PAGE_FLAG.to_be_bytes(), b"\x03ram", &page(0)].concat();
        let mut expected = page(0).to_vec();
        for number in 1..2000_u64 {
            let header = |flag: u64| (number * PAGE_BYTES as u64 + SAME_BLOCK_FLAG + flag).to_be_bytes();
            if number < 100 {
                stream.extend(header(PAGE_FLAG).iter().chain(&page(number)));
                expected.extend(page(number));
            } else {
                stream.extend(header(ZEROS_FLAG).iter().chain(&[0]));
            }
            if number == 50 {
                stream.extend(b"\0\0\0\0\0\0\0\x10\x7e\0\0\0\x01\x02\0\0\0\x01");
            }
        }
        for length in (0..stream.len()).step_by(9973).chain([stream.len()]) {
            let (mut steps, mut pages, mut joined) = (Vec::new(), Vec::new(), Vec::new());
            split(&stream[..length], 1 << 30, &mut steps, &mut pages).unwrap();
            join(&steps[..], &pages[..], &mut joined).unwrap();
            assert!(joined == stream[..length], "{length}");
            assert!(length < stream.len() || (pages == expected && steps.len() < 100), "{}", steps.len());
        }
    }
}
