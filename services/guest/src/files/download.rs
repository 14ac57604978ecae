//! `GET /files`

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use hyper::header::{
    ACCEPT_ENCODING, ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, HeaderName, HeaderValue,
    IF_RANGE, RANGE,
};
use hyper::{HeaderMap, StatusCode};
use rustix::fs::OFlags;
use sandfleet_guest_protocol::{HttpError, RpcError};

use super::{CHUNK_BYTES, Target, cannot, threads};
use crate::answer::{Answer, json, typed, whole, with_status};
use crate::guard;
use crate::request::header;

const BYTES_TYPE: &str = "application/octet-stream";

/// The files of `/proc` and `/sys` misstate their sizes, so the start is read before a length is promised.
struct Opened {
    start: Vec<u8>,
    /// None if the start is all.
    rest: Option<File>,
    length: Option<u64>,
}

pub(crate) async fn download(headers: &HeaderMap, (user, query): Target) -> Result<Answer, RpcError> {
    let path = user.resolve(&query.path.ok_or_else(|| RpcError::invalid("path: name the file to read"))?);
    let opened = threads::run(move || Opened::at(&path).map_err(cannot("read", &path))).await?;
    // No validator is sent, so none can match.
    let asked = if headers.contains_key(IF_RANGE) { "" } else { header(headers, RANGE) };
    let mut answer = match opened.length.and_then(|length| Some((range(asked, length)?, length))) {
        Some((range, length)) if range.is_empty() => {
            let (status, message) =
                (StatusCode::RANGE_NOT_SATISFIABLE, format!("the file has only {length} bytes"));
            let refusal = with_status(status, json(&HttpError { code: status.as_u16(), message }));
            with_header(CONTENT_RANGE, &format!("bytes */{length}"), refusal)
        }
        Some((range, length)) => {
            let span = format!("bytes {}-{}/{length}", range.start, range.end - 1);
            with_header(
                CONTENT_RANGE,
                &span,
                with_status(StatusCode::PARTIAL_CONTENT, opened.send_part(range).await?),
            )
        }
        // Every client lists gzip among others by habit, and it costs the sandbox's CPU. One that wants it names it alone.
        None if header(headers, ACCEPT_ENCODING).eq_ignore_ascii_case("gzip") => {
            opened.send_compressed().await?
        }
        None => match opened.length {
            Some(length) => opened.send_part(0..length).await?,
            None => typed(BYTES_TYPE, threads::produce(|body| opened.copy_to(body)).await?),
        },
    };
    answer.headers_mut().insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    Ok(answer)
}

impl Opened {
    fn at(path: &Path) -> io::Result<Self> {
        guard::check(path)?;
        let (file, mut start) = (guard::open(path, OFlags::RDONLY)?, Vec::with_capacity(CHUNK_BYTES));
        let read = (&file).take(CHUNK_BYTES as u64).read_to_end(&mut start)? as u64;
        Ok(match start.len() < CHUNK_BYTES {
            true => Self { start, rest: None, length: Some(read) },
            false => Self {
                start,
                length: Some(file.metadata()?.len()).filter(|&size| size >= read),
                rest: Some(file),
            },
        })
    }

    async fn send_part(self, range: Range<u64>) -> Result<Answer, RpcError> {
        let length = range.end - range.start;
        let body = match self.rest {
            None => whole(self.start[range.start as usize..range.end as usize].to_vec()),
            Some(mut file) => {
                threads::produce(move |body| {
                    file.seek(SeekFrom::Start(range.start))?;
                    match copy(file.take(length), body)? == length {
                        true => Ok(()),
                        false => Err(io::Error::other("the file has shrunk")),
                    }
                })
                .await?
            }
        };
        Ok(with_header(CONTENT_LENGTH, &length.to_string(), typed(BYTES_TYPE, body)))
    }

    async fn send_compressed(self) -> Result<Answer, RpcError> {
        let compress = |body: &mut dyn Write| {
            let mut encoder = GzEncoder::new(body, Compression::fast());
            self.copy_to(&mut encoder).and_then(|()| encoder.try_finish())
        };
        Ok(with_header(CONTENT_ENCODING, "gzip", typed(BYTES_TYPE, threads::produce(compress).await?)))
    }

    fn copy_to(self, body: &mut dyn Write) -> io::Result<()> {
        body.write_all(&self.start)?;
        let left = self.length.map_or(u64::MAX, |length| length - self.start.len() as u64);
        self.rest.map_or(Ok(()), |file| copy(file.take(left), body).map(drop))
    }
}

fn copy(file: impl Read, body: &mut dyn Write) -> io::Result<u64> {
    io::copy(&mut io::BufReader::with_capacity(CHUNK_BYTES, file), body)
}

fn with_header(name: HeaderName, value: &str, mut answer: Answer) -> Answer {
    answer.headers_mut().extend(HeaderValue::from_str(value).map(|value| (name, value)));
    answer
}

/// None for anything but one well-formed range, which means the whole file. Empty if it lies past the end.
fn range(asked: &str, length: u64) -> Option<Range<u64>> {
    Some(match asked.strip_prefix("bytes=")?.split_once('-')? {
        ("", count) => length.saturating_sub(count.parse().ok()?)..length,
        (first, "") => first.parse().ok()?..length,
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..last.saturating_add(1).min(length))?
        }
    })
}

#[cfg(test)]
mod tests {
    use super::range;

    #[test]
    fn a_range_is_cut_to_the_file_and_a_malformed_one_is_ignored() {
        let spans = ["bytes=2-4", "bytes=2-", "bytes=-3", "bytes=-30", "bytes=9-18446744073709551615"];
        assert_eq!(spans.map(|asked| range(asked, 10)), [2..5, 2..10, 7..10, 0..10, 9..10].map(Some));
        assert!(
            ["bytes=10-", "bytes=11-12", "bytes=-0"].iter().all(|asked| range(asked, 10).unwrap().is_empty())
        );
        assert!(
            ["", "bytes=4-2", "bytes=0-1,3-4", "lines=1-2", "bytes=-"]
                .iter()
                .all(|asked| range(asked, 10).is_none())
        );
    }
}
