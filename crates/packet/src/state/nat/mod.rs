//! NAT's flows. The destination becomes the backend's, and the source the balancer's.
//!
//! A flow is a [`NatSession`]. Its *home row* is fixed by a hash of the tuple that its replies
//! carry. So a reply finds it in one step, and claiming a row claims a source port. Packets from
//! the client find it through an index. Either way the whole tuple is compared.

pub(crate) mod index;
mod reset;
pub(crate) mod session;
mod tcp_record;
pub(crate) mod tcp_state;
mod transfer;
pub(crate) mod udp_state;

pub use index::rows_for as index_rows_for;
pub use reset::{Reset, end};
pub use session::{NatSession, SessionPhase, SessionState, Side};
pub use tcp_record::{TcpSide, TcpState};
pub use transfer::{FlowProgress, ImportError, NatFlow, export, forget, import, rebuild_index};
