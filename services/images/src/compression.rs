//! A layer is plain, gzip or zstd, and its first bytes say which.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};

use flate2::Compression;
use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};
use sandfleet_events::Layer;

use crate::hashing::Hashing;

const BUFFER_BYTES: usize = 128 << 10;
const EMPTY_ZSTD_FRAME: [u8; 9] = [0x28, 0xb5, 0x2f, 0xfd, 0x20, 0, 1, 0, 0];

#[derive(PartialEq)]
enum Format {
    Plain,
    Gzip,
    Zstd,
}

/// Also gives the bytes that it has read.
fn sniff(stored: impl Read) -> io::Result<(Format, Vec<u8>)> {
    let mut magic = Vec::new();
    stored.take(4).read_to_end(&mut magic)?;
    let format = match magic[..] {
        [0x1f, 0x8b, ..] => Format::Gzip,
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Format::Zstd,
        _ => Format::Plain,
    };
    Ok((format, magic))
}

pub(crate) fn is_compressed(stored: impl Read) -> io::Result<bool> {
    Ok(sniff(stored)?.0 != Format::Plain)
}

pub fn decompress<'a>(mut stored: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let (format, magic) = sniff(&mut stored)?;
    let source = BufReader::with_capacity(BUFFER_BYTES, io::Cursor::new(magic).chain(stored));
    Ok(match format {
        Format::Plain => Box::new(source),
        Format::Gzip => Box::new(BufReader::with_capacity(BUFFER_BYTES, MultiGzDecoder::new(source))),
        Format::Zstd => Box::new(Zstd::new(source)?),
    })
}

/// Fills `file` with the gzip of what `write` writes, and rewinds it. The same bytes always give the same layer.
pub fn compress(
    mut file: &File,
    write: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
) -> anyhow::Result<Layer> {
    let encoder = GzEncoder::new(Hashing::new(file), Compression::fast());
    let mut buffered = BufWriter::with_capacity(BUFFER_BYTES, encoder);
    write(&mut buffered)?;
    let written = buffered.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
    file.rewind()?;
    Ok(Layer::new(written.digest(), written.length()))
}

/// The library's own reader stops after one frame, and layers often have many.
struct Zstd<R> {
    source: R,
    decoder: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn new(source: R) -> io::Result<Self> {
        // The decoder bounds a frame's window, and so its own memory, only from its second frame on.
        let mut decoder = FrameDecoder::new();
        let mut first = &EMPTY_ZSTD_FRAME[..];
        decoder.reset(&mut first).map_err(io::Error::other)?;
        decoder.decode_blocks(&mut first, BlockDecodingStrategy::All).map_err(io::Error::other)?;
        Ok(Self { source, decoder })
    }

    fn begin_frame(&mut self) -> io::Result<()> {
        match self.decoder.reset(&mut self.source) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length, ..
            })) => io::copy(&mut self.source.by_ref().take(length.into()), &mut io::sink()).map(drop),
            outcome => outcome.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.decoder.can_collect() == 0 {
            if !self.decoder.is_finished() {
                let next = BlockDecodingStrategy::UptoBlocks(1);
                self.decoder.decode_blocks(&mut self.source, next).map_err(io::Error::other)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.begin_frame()?;
            }
        }
        self.decoder.read(buffer)
    }
}

#[cfg(test)]
mod tests {
    use ruzstd::encoding::{CompressionLevel, compress_to_vec};

    use super::*;

    fn read(stored: &[u8]) -> io::Result<String> {
        io::read_to_string(decompress(stored)?)
    }

    #[test]
    fn every_frame_of_zstd_is_read_and_skippable_ones_are_skipped() {
        let frame = |text: &str| compress_to_vec(text.as_bytes(), CompressionLevel::Fastest);
        let skippable = vec![0x50, 0x2a, 0x4d, 0x18, 2, 0, 0, 0, 7, 7];
        let stored = [skippable.clone(), frame("one "), skippable, frame("two")].concat();
        assert_eq!(read(&stored).unwrap(), "one two");
        assert!(read(&stored[..stored.len() - 6]).is_err());
        assert_eq!(read(b"ab").unwrap(), "ab");
    }

    #[test]
    fn a_zstd_window_of_a_terabyte_is_refused() {
        assert!(read(&[0x28, 0xb5, 0x2f, 0xfd, 0, 30 << 3, 1, 0, 0]).is_err());
    }
}
