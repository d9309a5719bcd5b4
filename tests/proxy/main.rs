//! The proxy, `maglev upgrade` and the demo, seen from outside.

mod behaviour;
mod changes;
mod choice;
mod demo;
mod limits;
mod logging;
mod proxy_protocol;
mod site;
mod tcp;
mod udp;
mod unchecked;
mod upgrade;
