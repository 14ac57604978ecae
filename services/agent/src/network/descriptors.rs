//! Hands descriptors from one process to another.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Context, anyhow};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use rustix::process::{Pid, WaitOptions, waitpid};

/// A descriptor travels only with some bytes.
const FILLER: &[u8] = b"\n";

/// Gives the child's pid, and None in the child. The caller must have only one thread.
#[expect(unsafe_code, reason = "the standard library has no fork")]
pub(super) fn fork() -> anyhow::Result<Option<Pid>> {
    // SAFETY: this process has one thread, so the child finds no lock held.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()).context("cannot fork"),
        pid => Ok(Pid::from_raw(pid)),
    }
}

/// Has a child run `make`, which may enter a user namespace: from there is no way back. The caller must have only one
/// thread.
pub(super) fn make_in_child(make: impl FnOnce() -> anyhow::Result<OwnedFd>) -> anyhow::Result<OwnedFd> {
    let (ours, theirs) = UnixStream::pair()?;
    let Some(child) = fork()? else {
        let sent = match make() {
            Ok(made) => send(&theirs, made.as_fd()),
            Err(error) => send_message(theirs.as_fd(), format!("{error:#}").as_bytes(), &[]),
        };
        std::process::exit(sent.is_err().into());
    };
    drop(theirs);
    let made = receive(&ours);
    retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()))?;
    made
}

pub(super) fn send(socket: impl AsFd, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    send_message(socket.as_fd(), FILLER, &[descriptor])
}

fn send_message(socket: BorrowedFd<'_>, text: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    sendmsg(socket, &[IoSlice::new(text)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// A message with no descriptor is the sender's error.
pub(super) fn receive(socket: &UnixStream) -> anyhow::Result<OwnedFd> {
    let (mut text, mut space) = ([0; 1024], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let length =
        recvmsg(socket, &mut [IoSliceMut::new(&mut text)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    descriptor.ok_or_else(|| match length {
        0 => anyhow!("the process that was to send a descriptor was killed"),
        _ => anyhow!("{}", String::from_utf8_lossy(&text[..length])),
    })
}
