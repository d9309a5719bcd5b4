//! The PROXY protocol, against headers written out by hand from its specification.

use crate::site::*;
use maglev_testkit::{Nginx, greeting, wait_until};
use std::{
    collections::BTreeSet,
    io::Write,
    net::{Ipv6Addr, Shutdown, TcpStream},
};

const TRUSTING: &str = r#"accept_proxy = ["127.0.0.1"]"#;
const V1: &[u8] = b"PROXY TCP4 198.51.100.7 203.0.113.9 4660 443\r\n";

fn v2(command: u8, family: u8, body: &[u8]) -> Vec<u8> {
    let len = (body.len() as u16).to_be_bytes();
    [b"\r\n\r\n\0\r\nQUIT\n", &[0x20 | command, family][..], &len, body].concat()
}

/// The same addresses as [`V1`].
const V2_BODY: [u8; 12] = [198, 51, 100, 7, 203, 0, 113, 9, 0x12, 0x34, 1, 187];

fn own_v1(client: &TcpStream) -> Vec<u8> {
    let (from, to) = (client.local_addr().unwrap(), client.peer_addr().unwrap());
    format!("PROXY TCP4 {} {} {} {}\r\n", from.ip(), to.ip(), from.port(), to.port()).into()
}

/// Whether the proxy has read all that `client` sent, by its socket's line in the kernel's table.
fn is_read(client: &TcpStream) -> bool {
    let ports = [client.peer_addr(), client.local_addr()].map(|end| end.unwrap().port());
    let ends = format!(":{:04X} 0100007F:{:04X} 01 00000000:00000000", ports[0], ports[1]);
    std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&ends)
}

#[test]
fn a_header_is_sent_before_a_silent_client_says_anything() {
    let site = Site::loopback();
    let (balancer, listener) = site.start_bare(r#"send_proxy = "v1""#);
    let (mut client, server) = site.pair(&listener);
    assert_receives(&server, &own_v1(&client));
    client.write_all(b"hello").unwrap();
    assert_receives(&server, b"hello");
    wait_until("only the payload is counted", || service(&balancer)["traffic"]["bytes_in"] == 5);
}

#[test]
fn a_header_may_be_split_at_any_byte_and_joined_to_the_payload() {
    let site = Site::loopback();
    // Reading the kernel's table takes a while on a machine with many sockets.
    let keys = format!("{TRUSTING}\nsend_proxy = \"v2\"\nconnect_timeout = \"1m\"");
    let (_balancer, listener) = site.start_bare(&keys);
    let with_tlv = v2(1, 0x11, &[&V2_BODY[..], b"\x04\x00\x03pad"].concat());
    for header in [V1, &with_tlv] {
        for cut in 0..=header.len() {
            let mut client = site.connect();
            client.write_all(&header[..cut]).unwrap();
            wait_until("the first part is read", || is_read(&client));
            client.write_all(&[&header[cut..], b"payload"].concat()).unwrap();
            let server = listener.accept().unwrap().0;
            assert_receives(&server, &[&v2(1, 0x11, &V2_BODY)[..], b"payload"].concat());
        }
    }
}

#[test]
fn each_kind_of_header_names_the_right_client() {
    let site = Site::loopback();
    let (_balancer, listener) = site.start_bare(&format!("{TRUSTING}\nsend_proxy = \"v1\""));
    let six = |from: &str, to: &str| {
        let [from, to] = [from, to].map(|ip| ip.parse::<Ipv6Addr>().unwrap().octets());
        v2(1, 0x21, &[&from[..], &to, &[0, 1, 0, 2]].concat())
    };
    let cases: [(Vec<u8>, Option<&[u8]>); 8] = [
        (six("2001:db8::1", "2001:db8::2"), Some(b"PROXY TCP6 2001:db8::1 2001:db8::2 1 2\r\n")),
        (
            six("::ffff:198.51.100.7", "2001:db8::2"),
            Some(b"PROXY TCP6 ::ffff:198.51.100.7 2001:db8::2 1 2\r\n"),
        ),
        (v2(1, 0x11, &[&V2_BODY[..], b"\x04\xff\xf0", &[0; 0xfff0]].concat()), Some(V1)),
        // These say to use the connection's own addresses.
        (v2(0, 0x00, &[]), None),
        (v2(0, 0x11, &V2_BODY), None),
        (v2(0, 0x11, &[]), None),
        (v2(1, 0x31, &[0; 216]), None),
        (b"PROXY UNKNOWN anything at all\r\n".into(), None),
    ];
    for (header, passed_on) in cases {
        let mut client = site.connect();
        client.write_all(&[&header[..], b"payload"].concat()).unwrap();
        let expected = passed_on.map_or_else(|| own_v1(&client), Vec::from);
        assert_receives(&listener.accept().unwrap().0, &[&expected[..], b"payload"].concat());
    }
}

#[test]
fn a_bad_or_missing_header_never_reaches_a_backend() {
    let site = Site::loopback();
    let backends = site.backends(1);
    let balancer =
        site.start(&backends, &format!("{TRUSTING}\nconnect_timeout = \"300ms\"\n{UNCHECKED}"));
    let bad: [&[u8]; 9] = [
        b"GET / HTTP/1.0\r\n\r\n",
        b"PROXY TCP4 198.51.100.7 2001:db8::2 1 2\r\n",
        b"PROXY TCP4 198.51.100.7 203.0.113.9 1 65536\r\n",
        b"PROXYxTCP4 198.51.100.7 203.0.113.9 1 2\r\n",
        &[&b"PROXY UNKNOWN "[..], &[b'x'; 100], b"\r\n"].concat(),
        &v2(1, 0x11, &V2_BODY[..8]),
        &v2(2, 0x11, &V2_BODY),
        &V1[..20],
        b"",
    ];
    for header in bad {
        let mut client = site.connect();
        client.write_all(header).unwrap();
        assert_reset(&client);
    }
    let probe = site.connect();
    probe.shutdown(Shutdown::Write).unwrap();
    assert_ends(&probe);
    assert_eq!(service(&balancer)["drops"]["bad_proxy_header"], bad.len());
    assert_eq!(backends[0].accepted(), 0);
}

#[test]
fn a_header_from_an_unlisted_network_is_only_payload() {
    let site = Site::loopback();
    let (_balancer, listener) = site.start_bare(&format!("{TRUSTING}\nsend_proxy = \"v1\""));
    let mut stranger = site.connect_from(([127, 4, 0, 1], 0).into()).unwrap();
    stranger.write_all(V1).unwrap();
    assert_receives(&listener.accept().unwrap().0, &[&own_v1(&stranger), V1].concat());
}

#[test]
fn the_real_client_is_hashed_and_checked_against_allow() {
    let site = Site::loopback();
    let backends = site.backends(4);
    let options = format!("{TRUSTING}\nhash_on = \"source\"\nallow = [\"127.5.0.0/24\"]");
    let _balancer = site.start(&backends, &options);
    let relayed = |ip: &str| {
        let mut stream = site.connect();
        stream.write_all(format!("PROXY TCP4 {ip} 203.0.113.9 1 2\r\n").as_bytes()).unwrap();
        stream
    };
    let met = (1..30).map(|n| {
        let direct = greeting(site.connect_from(([127, 5, 0, n], 0).into()).unwrap()).unwrap();
        assert_eq!(greeting(relayed(&format!("127.5.0.{n}"))).unwrap().name, direct.name);
        direct.name
    });
    assert!(met.collect::<BTreeSet<_>>().len() > 1);
    assert_reset(&relayed("127.6.0.1"));
}

#[test]
#[ignore = "needs nginx"]
fn nginx_reads_both_versions() {
    for version in ["v1", "v2"] {
        let site = Site::loopback();
        let address = site.server_address();
        let config = format!(
            r#"stream {{ server {{
                listen {address} proxy_protocol;
                return "nginx $proxy_protocol_addr:$proxy_protocol_port\n";
            }} }}"#
        );
        let _nginx = Nginx::start(&site.servers, 1, &config);
        let _balancer = site.start([address], &format!("send_proxy = {version:?}"));
        let stream = site.connect_from(([127, 7, 0, 1], 0).into()).unwrap();
        assert_eq!(greeting(&stream).unwrap().client, stream.local_addr().unwrap());
    }
}
