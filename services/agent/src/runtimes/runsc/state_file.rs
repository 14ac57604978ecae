//! The file with a kernel's state: a header, and then a body in chunks that each begin with their length.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Take, Write};
use std::path::Path;

/// A magic word, and the length of the metadata that follow.
const PREFIX_BYTES: usize = 16;
const MAX_METADATA_BYTES: u64 = 1 << 20;
/// It covers only the header.
const HASH_BYTES: u64 = 32;
const CHUNK_BYTES: usize = 64 << 10;

/// Reads the body as one stream.
pub(super) struct StateFile {
    header: Vec<u8>,
    /// Limited to the rest of the chunk.
    input: Take<BufReader<File>>,
}

impl StateFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (mut input, mut prefix) =
            (BufReader::with_capacity(CHUNK_BYTES, File::open(path)?), [0; PREFIX_BYTES]);
        input.read_exact(&mut prefix)?;
        let metadata_bytes = u128::from_be_bytes(prefix) as u64;
        let mut header = prefix.to_vec();
        (&mut input).take(metadata_bytes.min(MAX_METADATA_BYTES) + HASH_BYTES).read_to_end(&mut header)?;
        Ok(Self { header, input: input.take(0) })
    }
}

impl Read for StateFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.input.limit() == 0 && !self.input.get_mut().fill_buf()?.is_empty() {
            let mut length = [0; 4];
            self.input.get_mut().read_exact(&mut length)?;
            self.input.set_limit(u32::from_be_bytes(length).into());
        }
        self.input.read(buffer)
    }
}

struct Chunks(File);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.0.write_all(&(chunk.len() as u32).to_be_bytes())?;
        self.0.write_all(chunk).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Puts `replacement` in place of the body's byte at each of `offsets`, which ascend.
pub(super) fn replace_bytes(path: &Path, offsets: &[u64], replacement: &[u8]) -> io::Result<()> {
    let (mut input, draft) = (StateFile::open(path)?, path.with_extension("draft"));
    let mut file = File::create(&draft)?;
    file.write_all(&input.header)?;
    let (mut output, mut position) = (BufWriter::with_capacity(CHUNK_BYTES, Chunks(file)), 0);
    for offset in offsets {
        io::copy(&mut (&mut input).take(offset - position), &mut output)?;
        input.read_exact(&mut [0])?;
        output.write_all(replacement)?;
        position = offset + 1;
    }
    io::copy(&mut input, &mut output)?;
    output.flush()?;
    fs::rename(draft, path)
}
