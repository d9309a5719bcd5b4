//! The packet path: frame by frame, natively and in the kernel, and then with real traffic.

mod access;
mod agent;
mod bench;
mod differential;
mod endings;
mod fixtures;
mod flow_table;
mod host;
mod nat_sessions;
mod networks;
mod operating;
mod site;
mod traffic;
