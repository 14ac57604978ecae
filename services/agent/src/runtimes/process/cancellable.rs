//! Lets a thread that writes a file learn that nobody waits for it any more.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::sync::{Arc, Weak};

const BUFFER_BYTES: usize = 128 << 10;

/// Dropping it makes the writes fail.
#[derive(Default)]
pub(super) struct Interest(Arc<()>);

pub(super) struct Cancellable {
    file: File,
    interest: Weak<()>,
}

impl Interest {
    pub fn in_writes_to(&self, file: File) -> BufWriter<Cancellable> {
        BufWriter::with_capacity(BUFFER_BYTES, Cancellable { file, interest: Arc::downgrade(&self.0) })
    }
}

impl Write for Cancellable {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.interest.upgrade().ok_or_else(|| io::Error::other("the save was cancelled"))?;
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
