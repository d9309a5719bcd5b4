//! The socket between the old process and the new, which carries values, bytes and descriptors.

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    io::{self, IoSlice, IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    sync::{Arc, Mutex},
    time::Duration,
};

/// The most descriptors that Linux passes in one message.
const PER_MESSAGE: usize = 253;
const CONTROL_ROOM: usize = rustix::cmsg_space!(ScmRights(PER_MESSAGE));

/// One end of the socket. Clones share it, and may send from several threads.
///
/// On the wire, a parcel is three big-endian 64-bit counts (descriptors, JSON bytes, other bytes),
/// one byte for each group of descriptors, the JSON, and the other bytes.
#[derive(Clone)]
pub struct Channel(Arc<Mutex<UnixStream>>);

pub struct Parcel<T> {
    pub value: T,
    pub bytes: Vec<u8>,
    pub descriptors: Vec<OwnedFd>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self(Arc::new(Mutex::new(stream)))
    }

    fn stream(&self) -> std::sync::MutexGuard<'_, UnixStream> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// How long the other process may keep us waiting at any one step.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        let stream = self.stream();
        stream.set_read_timeout(Some(timeout))?;
        stream.set_write_timeout(Some(timeout))
    }

    pub fn send(
        &self,
        value: &impl Serialize,
        bytes: &[u8],
        descriptors: &[BorrowedFd],
    ) -> io::Result<()> {
        let json = serde_json::to_vec(value)?;
        let counts = [descriptors.len(), json.len(), bytes.len()].map(|n| (n as u64).to_be_bytes());
        let mut stream = self.stream();
        stream.write_all(counts.as_flattened())?;
        for group in descriptors.chunks(PER_MESSAGE) {
            let mut room = [MaybeUninit::uninit(); CONTROL_ROOM];
            let mut control = SendAncillaryBuffer::new(&mut room);
            control.push(SendAncillaryMessage::ScmRights(group));
            rustix::io::retry_on_intr(|| {
                sendmsg(&*stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)
            })?;
        }
        stream.write_all(&json)?;
        stream.write_all(bytes)
    }

    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Parcel<T>> {
        let mut stream = self.stream();
        let mut counts = [[0; 8]; 3];
        stream.read_exact(counts.as_flattened_mut())?;
        let [expected, json, bytes] = counts.map(u64::from_be_bytes);
        let mut descriptors = Vec::new();
        for _ in 0..expected.div_ceil(PER_MESSAGE as u64) {
            descriptors.extend(receive_group(&stream)?);
        }
        if descriptors.len() as u64 != expected {
            return Err(io::Error::other("descriptors were lost: raise the limit on open files"));
        }
        let value = serde_json::from_slice(&read(&stream, json)?)?;
        Ok(Parcel { value, bytes: read(&stream, bytes)?, descriptors })
    }
}

fn receive_group(stream: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut room = [MaybeUninit::uninit(); CONTROL_ROOM];
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let message = rustix::io::retry_on_intr(|| {
        recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    if message.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let groups = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok(groups.flatten().collect())
}

/// Allocates as the bytes arrive, so that a wrong `len` cannot use up memory.
fn read(stream: &UnixStream, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match stream.take(len).read_to_end(&mut bytes)? as u64 == len {
        true => Ok(bytes),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
