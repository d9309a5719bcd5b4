//! The server side of the admin API, whose types are in `maglev_api`, and the dashboard.

mod dashboard;
mod explain;
mod reports;
mod routes;
mod status;

pub use status::status;

use crate::daemon::AdminRoutes;

pub const ROUTES: AdminRoutes =
    AdminRoutes { control: routes::control, read_only: routes::read_only };
