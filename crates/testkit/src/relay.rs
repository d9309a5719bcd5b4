//! A link between two hosts that can delay, reorder and lose frames, on a kernel without netem.
//!
//! Each end is a tap device, and tasks in this process copy frames between them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use pnet::packet::ethernet::{EtherTypes, EthernetPacket};
use pnet::packet::{Packet, ipv4::Ipv4Packet};
use tokio::io::{Interest, unix::AsyncFd};

use crate::reactor::Reactor;
use crate::{Host, wait_until};

/// After a flow has lost a frame, it loses no other in that direction for this long. TCP doubles
/// its wait at each loss in a row, so without a limit the link alone could stall a connection.
const TIME_BETWEEN_LOSSES: Duration = Duration::from_secs(30);

/// What a [`Relay`] does to frames. The default is a perfect link.
#[derive(Clone, Debug, Default)]
pub struct LinkFaults {
    /// Each frame has its own delay from this range, so frames overtake each other.
    pub delay: Range<Duration>,
    /// The share of IPv4 frames that are lost, from 0 to 1.
    pub loss: f64,
    pub seed: u64,
}

/// The link. Both devices disappear on drop.
pub struct Relay {
    _reactor: Reactor,
}

impl Relay {
    /// Makes a device with the given name on each host, and joins them.
    #[track_caller]
    pub fn start(ends: [(&Host, &str); 2], faults: &LinkFaults) -> Self {
        let reactor = Reactor::start(&Host::local());
        let [a, b] = ends.map(|(host, device)| {
            assert!(host.is_namespace(), "tests leave the machine's network alone");
            let tap = host.run(|| {
                let _context = reactor.handle.enter();
                open_tap(device).expect("a tap device")
            });
            host.ip(&format!("link set {device} up"));
            wait_until("the link is up", || {
                !host.ip(&format!("link show {device}")).contains("state DOWN")
            });
            Arc::new(tap)
        });
        let mut rng = Rng::with_seed(faults.seed);
        reactor.handle.spawn(carry(a.clone(), b.clone(), faults.clone(), rng.fork()));
        reactor.handle.spawn(carry(b, a, faults.clone(), rng.fork()));
        Self { _reactor: reactor }
    }
}

type Tap = Arc<AsyncFd<File>>;

async fn carry(from: Tap, to: Tap, faults: LinkFaults, mut rng: Rng) {
    let mut buffer = vec![0; 1 << 16];
    let mut last_losses = HashMap::new();
    while let Ok(len) = from.async_io(Interest::READABLE, |mut tap| tap.read(&mut buffer)).await {
        let frame = buffer[..len].to_vec();
        if rng.f64() < faults.loss
            && let Some(ports) = ports(&frame)
            && last_losses.get(&ports).is_none_or(|at: &Instant| at.elapsed() > TIME_BETWEEN_LOSSES)
        {
            last_losses.insert(ports, Instant::now());
            continue;
        }
        let delay = faults.delay.start + (faults.delay.end - faults.delay.start).mul_f64(rng.f64());
        let to = to.clone();
        // A device that is down refuses the frame, which is then lost as on a real link.
        let deliver = move || drop(to.get_ref().write(&frame));
        if delay.is_zero() {
            deliver();
        } else {
            tokio::spawn(async move {
                tokio::time::sleep(delay).await;
                deliver();
            });
        }
    }
}

/// The first four bytes after the IPv4 header, which hold the ports of TCP and UDP.
fn ports(frame: &[u8]) -> Option<[u8; 4]> {
    let frame = EthernetPacket::new(frame).filter(|f| f.get_ethertype() == EtherTypes::Ipv4)?;
    Ipv4Packet::new(frame.payload())?.payload().first_chunk().copied()
}

#[expect(unsafe_code, reason = "only an ioctl makes a tap device")]
fn open_tap(name: &str) -> io::Result<AsyncFd<File>> {
    let mut options = File::options();
    let tap = options.read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|n| name.as_bytes().get(n).map_or(0, |&byte| byte as _)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags },
    };
    // SAFETY: this request reads and writes one `ifreq`, and is given one.
    if unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: a `File` owns its descriptor, and keeps it open and the same until it is dropped.
    Ok(unsafe { AsyncFd::register(tap) }?)
}
