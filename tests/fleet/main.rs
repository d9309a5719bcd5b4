//! Many balancers: second chance, peers and BGP, with real traffic.

mod bgp;
mod chains;
mod peers;
mod second_chance;
mod site;
