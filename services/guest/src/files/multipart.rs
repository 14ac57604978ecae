//! Reads the files of a `multipart/form-data` body, one chunk in memory at a time.
//!
//! The parser takes all that it can get, so it is given a chunk only when it cannot go on without one.

use std::convert::Infallible;
use std::io::{self, Read};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use bytes::{Buf, Bytes};
use futures::channel::mpsc;
use multer::{Field, Multipart};
use sandfleet_guest_protocol::RpcError;

use super::CHUNK_BYTES;

/// How many chunks the parser may take for one step, such as a part's headers.
const MAX_CHUNKS: usize = 4;

pub(super) struct Form<'a> {
    parser: Multipart<'static>,
    feeder: Feeder<'a>,
}

pub(super) struct Part<'a, 'b> {
    field: Field<'static>,
    chunk: Bytes,
    feeder: &'b mut Feeder<'a>,
}

struct Feeder<'a> {
    body: &'a mut dyn Read,
    chunks: mpsc::UnboundedSender<Result<Vec<u8>, Infallible>>,
}

fn malformed(error: impl std::fmt::Display) -> RpcError {
    RpcError::invalid(format!("the multipart form cannot be read: {error}"))
}

impl<'a> Form<'a> {
    pub fn new(body: &'a mut dyn Read, content_type: &str) -> Result<Self, RpcError> {
        let (chunks, stream) = mpsc::unbounded();
        let parser = Multipart::new(stream, multer::parse_boundary(content_type).map_err(malformed)?);
        Ok(Self { parser, feeder: Feeder { body, chunks } })
    }

    /// The next part that is named `file`. Read it to its end.
    pub fn next_file(&mut self) -> Result<Option<Part<'a, '_>>, RpcError> {
        while let Some(mut field) = self.feeder.finish(self.parser.next_field()).map_err(malformed)? {
            if field.name() == Some("file") {
                return Ok(Some(Part { field, chunk: Bytes::new(), feeder: &mut self.feeder }));
            }
            while self.feeder.finish(field.chunk()).map_err(malformed)?.is_some() {}
        }
        Ok(None)
    }
}

impl Part<'_, '_> {
    pub fn file_name(&self) -> Option<String> {
        // The parser leaves a quoted backslash doubled.
        self.field.file_name().filter(|name| !name.is_empty()).map(|name| name.replace(r"\\", r"\"))
    }
}

impl Read for Part<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let Some(chunk) = self.feeder.finish(self.field.chunk())? else { return Ok(0) };
            self.chunk = chunk;
        }
        let length = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..length]);
        Ok(length)
    }
}

impl Feeder<'_> {
    fn finish<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> io::Result<T> {
        let mut step = pin!(step);
        for _ in 0..=MAX_CHUNKS {
            if let Poll::Ready(outcome) = step.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                return outcome.map_err(io::Error::other);
            }
            let mut chunk = Vec::with_capacity(CHUNK_BYTES);
            match self.body.take(CHUNK_BYTES as u64).read_to_end(&mut chunk)? {
                0 => self.chunks.close_channel(),
                _ => drop(self.chunks.unbounded_send(Ok(chunk))),
            }
        }
        Err(io::Error::other(format!("no part begins within {} KiB", (MAX_CHUNKS * CHUNK_BYTES) >> 10)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TYPE: &str = "multipart/form-data; boundary=edge";

    #[test]
    fn parts_come_whole_wherever_a_chunk_ends() {
        let part = |name: &str, content: &str| {
            format!(
                "--edge\r\ncontent-disposition: form-data; name=\"{name}\"; filename=\"a/b\"\r\n\r\n{content}\r\n"
            )
        };
        for length in CHUNK_BYTES - 250..CHUNK_BYTES {
            let first = "x".repeat(length);
            let body =
                [part("file", &first), part("note", "no"), part("file", "\r\n--edg"), "--edge--".into()]
                    .concat();
            let (mut body, mut contents) = (body.as_bytes(), Vec::new());
            let mut form = Form::new(&mut body, TYPE).unwrap();
            while let Some(part) = form.next_file().unwrap() {
                assert_eq!(part.file_name().unwrap(), "a/b");
                contents.push(io::read_to_string(part).unwrap());
            }
            assert!(contents == [first, "\r\n--edg".into()], "at {length}");
        }
    }

    #[test]
    fn endless_headers_are_refused() {
        let mut body = Read::chain(&b"--edge\r\nname: "[..], io::repeat(b'x'));
        let refusal = Form::new(&mut body, TYPE).unwrap().next_file().err().unwrap();
        assert!(refusal.message.contains("no part begins"), "{refusal:?}");
    }
}
