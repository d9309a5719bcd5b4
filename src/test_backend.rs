//! A backend to try things on, which says who it is and whom it sees.

use crate::{config::Protocol, net};
use axum::{Router, extract::ConnectInfo, serve::ListenerExt};
use socket2::Socket;
use std::{io, net::SocketAddr};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream, UdpSocket},
};

/// The largest UDP payload over IPv4.
const MAX_DATAGRAM: usize = 65_507;

/// What a test backend speaks. In each, it says the line `NAME CLIENT_IP:PORT`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// Answers every request with its name and the client's address
    Http,
    /// TCP: says its name and the client's address, then sends back what it gets
    Echo,
    /// Answers each datagram with its name and the client's address, then the datagram
    Udp,
}

pub struct TestBackend {
    pub name: String,
    pub address: SocketAddr,
    mode: Mode,
    socket: Socket,
}

impl TestBackend {
    pub fn bind(address: SocketAddr, name: Option<String>, mode: Mode) -> io::Result<Self> {
        let protocol = if mode == Mode::Udp { Protocol::Udp } else { Protocol::Tcp };
        let socket = net::socket(address, protocol)?;
        socket.set_reuse_address(mode != Mode::Udp)?;
        socket.bind(&address.into())?;
        if mode != Mode::Udp {
            socket.listen(i32::MAX)?;
        }
        let address = socket.local_addr()?.as_socket().unwrap_or(address);
        Ok(Self { name: name.unwrap_or_else(|| address.to_string()), address, mode, socket })
    }

    pub async fn serve(self) -> io::Result<()> {
        let Self { name, mode, socket, .. } = self;
        let greet = move |client: SocketAddr| format!("{name} {client}\n");
        if mode == Mode::Udp {
            return answer_datagrams(UdpSocket::from_std(socket.into())?, greet).await;
        }
        let mut listener =
            TcpListener::from_std(socket.into())?.tap_io(|stream| drop(stream.set_nodelay(true)));
        if mode == Mode::Http {
            let app = Router::new().fallback(async move |ConnectInfo(client)| greet(client));
            let app = app.into_make_service_with_connect_info::<SocketAddr>();
            return axum::serve(listener, app).await;
        }
        loop {
            let (stream, client) = axum::serve::Listener::accept(&mut listener).await;
            tokio::spawn(echo(stream, greet(client)));
        }
    }
}

async fn echo(mut stream: TcpStream, greeting: String) -> io::Result<u64> {
    stream.write_all(greeting.as_bytes()).await?;
    let (mut reader, mut writer) = stream.split();
    tokio::io::copy(&mut reader, &mut writer).await
}

async fn answer_datagrams(
    socket: UdpSocket,
    greet: impl Fn(SocketAddr) -> String,
) -> io::Result<()> {
    let mut request = vec![0; MAX_DATAGRAM];
    loop {
        let (len, client) = socket.recv_from(&mut request).await?;
        let mut reply = [greet(client).as_bytes(), &request[..len]].concat();
        reply.truncate(MAX_DATAGRAM);
        // One client that cannot be reached is no reason to stop serving the others.
        drop(socket.send_to(&reply, client).await);
    }
}
