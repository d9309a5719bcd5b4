//! The state of one run of a probe, and how it closes its connection so that the server logs no
//! error.

use crate::{config::limits::CHECK_BYTES, control::ProbeResult, kernel::Steered, net::Shortage};
use anyhow::bail;
use std::{io, time::Duration};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy, sink},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::client::TlsStream;

/// How long, and for how many bytes, a probe waits for the server to finish and close.
const LINGER: Duration = Duration::from_millis(500);
const LINGER_BYTES: u64 = 4 << 20;

/// It is kept outside the future that times out, so that the result can say how far the probe got.
#[derive(Default)]
pub struct Exchange {
    /// The host has accepted a connection.
    pub connected: bool,
    /// The reply or the HTTP body so far, once the probe waits for it.
    pub reply: Option<ProbeReply>,
    pub connection: Option<ProbeConnection>,
    pub steered: Option<Steered>,
}

pub enum ProbeConnection {
    Tcp(TcpStream),
    Http(TcpStream),
    Https(Box<TlsStream<TcpStream>>),
}

impl Exchange {
    pub fn outcome(&self, result: anyhow::Result<()>) -> ProbeResult {
        use io::ErrorKind::{HostUnreachable, NetworkUnreachable, TimedOut};
        let Err(error) = result else { return ProbeResult::Passed };
        let why = format!("{error:#}");
        match error.downcast_ref::<io::Error>() {
            Some(error) if Shortage::of(error).is_some() => ProbeResult::NotRun(why),
            Some(error)
                if !self.connected
                    && matches!(error.kind(), HostUnreachable | NetworkUnreachable | TimedOut) =>
            {
                ProbeResult::Silent(why)
            }
            _ => ProbeResult::Failed(why),
        }
    }

    pub fn timed_out(&self, limit: Duration) -> ProbeResult {
        let limit = humantime::format_duration(limit);
        match self.reply.as_ref().filter(|reply| !reply.bytes.is_empty()) {
            Some(reply) => ProbeResult::Failed(reply.mismatch()),
            None if self.connected => {
                ProbeResult::Failed(format!("connected, but got no complete answer within {limit}"))
            }
            None => ProbeResult::Silent(format!("no answer within {limit}")),
        }
    }

    /// Closes the connection as a normal client does. Closing a socket with unread bytes sends a
    /// reset. Servers log that as an error, and also a missing TLS close_notify.
    pub async fn close(mut self) {
        // If the client sends its FIN early, an HTTP server thinks that it has given up. So read
        // first.
        let mut stream = match self.connection.take() {
            None => return,
            Some(ProbeConnection::Tcp(stream)) => stream,
            Some(ProbeConnection::Http(mut stream)) => {
                read_to_end(&mut stream).await;
                stream
            }
            Some(ProbeConnection::Https(mut stream)) => {
                read_to_end(&mut stream).await;
                drop(timeout(LINGER, stream.shutdown()).await);
                stream.into_inner().0
            }
        };
        drop(stream.shutdown().await);
        read_to_end(&mut stream).await;
    }
}

async fn read_to_end(stream: impl AsyncRead + Unpin) {
    drop(timeout(LINGER, copy(&mut stream.take(LINGER_BYTES), &mut sink())).await);
}

/// A reply so far, and what it must contain within its first [`CHECK_BYTES`].
pub struct ProbeReply {
    expect: Vec<u8>,
    pub bytes: Vec<u8>,
}

impl ProbeReply {
    pub fn new(expect: &[u8]) -> Self {
        Self { expect: expect.into(), bytes: Vec::new() }
    }

    /// Whether the reply contains what is expected. Fails if it does not, and the search limit is
    /// reached.
    pub fn is_satisfied(&self) -> anyhow::Result<bool> {
        let searched = &self.bytes[..self.bytes.len().min(CHECK_BYTES)];
        match memchr::memmem::find(searched, &self.expect) {
            None if searched.len() == CHECK_BYTES => bail!(self.mismatch()),
            found => Ok(found.is_some()),
        }
    }

    pub fn mismatch(&self) -> String {
        let start = |bytes: &[u8]| bytes[..bytes.len().min(48)].escape_ascii().to_string();
        format!("expected \"{}\", got \"{}\"", start(&self.expect), start(&self.bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::Context;
    use rustix::io::Errno;

    #[test]
    fn an_error_is_attributed_to_this_host_the_backends_host_or_the_server() {
        let outcome =
            |errno| Exchange::default().outcome(Err(io::Error::from(errno)).context("cannot send"));
        for shortage in [Errno::MFILE, Errno::ADDRNOTAVAIL, Errno::AGAIN] {
            assert!(matches!(outcome(shortage), ProbeResult::NotRun(_)));
        }
        assert!(matches!(outcome(Errno::HOSTUNREACH), ProbeResult::Silent(_)));
        assert!(matches!(outcome(Errno::CONNREFUSED), ProbeResult::Failed(_)));
    }
}
