//! Sends frames that the daemon has built. That takes CAP_NET_RAW.

use pnet::datalink::{self, Channel, DataLinkSender};
use std::{
    collections::{HashMap, hash_map::Entry},
    io,
};

/// Holds a socket for each interface that it has sent by. They receive too, so drop it soon.
#[derive(Default)]
pub struct Sender(HashMap<u32, Box<dyn DataLinkSender>>);

impl Sender {
    /// Sends `frame` by an interface, with a VLAN tag unless `vlan` is 0.
    pub fn send(&mut self, interface: u32, vlan: u16, frame: &[u8]) -> io::Result<()> {
        let socket = match self.0.entry(interface) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(open(interface)?),
        };
        let tag = [[0x81, 0], vlan.to_be_bytes()];
        let (macs, rest) = frame.split_at(12);
        let frame = [macs, if vlan == 0 { &[] } else { tag.as_flattened() }, rest].concat();
        socket.send_to(&frame, None).unwrap_or(Ok(()))
    }
}

fn open(interface: u32) -> io::Result<Box<dyn DataLinkSender>> {
    let link = datalink::interfaces().into_iter().find(|link| link.index == interface);
    let write_timeout = Some(std::time::Duration::from_secs(1));
    let options = datalink::Config { promiscuous: false, write_timeout, ..Default::default() };
    match datalink::channel(&link.ok_or(io::ErrorKind::NotFound)?, options)? {
        Channel::Ethernet(sender, _) => Ok(sender),
        _ => Err(io::ErrorKind::Unsupported.into()),
    }
}
