//! The server side of the admin API, whose types are in `maglev_api`, and the dashboard.

mod dashboard;
mod explain;
mod listeners;
mod reports;
mod routes;
mod socket;
mod status;

pub use listeners::{Inherited, Listeners, SavedListeners};
pub use status::status;
