//! `maglev run`

use crate::{
    admin,
    config::{self, ConfigText, Keyword},
    daemon::Daemon,
    log, signals,
    upgrade::Predecessor,
};
use anyhow::anyhow;
use std::path::PathBuf;
use toml::{Table, Value};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).args(["config", "listen"]))]
pub struct Args {
    /// The config file
    #[arg(short, long, value_name = "FILE", conflicts_with = "OneService")]
    config: Option<PathBuf>,
    #[command(flatten)]
    one_service: OneService,
}

#[derive(clap::Args)]
#[command(next_help_heading = "One service, without a file")]
struct OneService {
    /// The service's address
    #[arg(long, value_name = "ADDR", requires = "backend")]
    listen: Option<String>,
    /// A backend's address or DNS name, with its port
    #[arg(long, value_name = "ADDR", num_args = 1..)]
    backend: Vec<String>,
    /// tcp or udp [default: tcp]
    #[arg(long)]
    protocol: Option<String>,
    /// proxy, nat, l2, ipip, gre or gue [default: proxy]
    #[arg(long, value_name = "MODE")]
    forward: Option<String>,
    /// The networks whose clients are served, or `everyone`. nat requires it.
    #[arg(long, value_name = "CIDR", num_args = 1..)]
    allow: Vec<String>,
    /// The read-only admin address [default: 127.0.0.1:9900]
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,
    /// The control socket
    #[arg(long, value_name = "PATH")]
    socket: Option<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    signals::block_unwanted()?;
    log::start()?;
    let predecessor = Predecessor::find()?;
    let file =
        args.config.map_or_else(|| args.one_service.config_text(), |path| ConfigText::read(&path));
    let started = file.and_then(|file| Daemon::start(file, predecessor.as_ref(), admin::ROUTES));
    if let Some(predecessor) = predecessor {
        predecessor.report_result(started.as_ref().err());
    }
    let daemon = started?;
    log_addresses(&daemon);
    daemon.run();
    Ok(())
}

fn log_addresses(daemon: &Daemon) {
    let handle = daemon.handle();
    let config = &handle.view().snapshot.config;
    if let [service] = &config.services[..] {
        let (listen, forward) = (service.listener.to_string(), service.mode().word());
        tracing::info!("service {:?} on {listen}, by {forward}", service.name);
    } else {
        tracing::info!("{} services", config.services.len());
    }
    tracing::info!("control socket {}", config.admin.socket.display());
    if let Some(address) = handle.http {
        tracing::info!("admin address http://{address}/");
    }
}

impl OneService {
    /// The file that these options stand for.
    fn config_text(self) -> anyhow::Result<ConfigText> {
        let table = |keys: &[(&str, Option<String>)]| -> Table {
            keys.iter().filter_map(|(key, v)| Some((key.to_string(), v.clone()?.into()))).collect()
        };
        let mut service = table(&[
            ("name", Some("default".into())),
            ("listen", self.listen),
            ("protocol", self.protocol),
            ("forward", self.forward),
        ]);
        service.insert("backends".into(), self.backend.into());
        if !self.allow.is_empty() {
            service.insert("allow".into(), self.allow.into());
        }
        let mut admin = table(&[("http", self.http), ("socket", self.socket)]);
        let file = |admin: &Table| {
            let parts =
                [("admin", Value::from(admin.clone())), ("service", vec![service.clone()].into())];
            ConfigText {
                path: None,
                text: Table::from_iter(parts.map(|(key, v)| (key.into(), v))).to_string(),
            }
        };
        // An error's line and column are left out, since the user has not seen this file.
        let config = file(&admin).check().map_err(|error| {
            match error.downcast::<config::ConfigError>() {
                Ok(error) => anyhow!(error.message),
                Err(other) => other,
            }
        })?;
        // Every such service has the same name, so its address names the folder for its overrides.
        let config::Listener { protocol, address: listen } = config.services[0].listener;
        let folder = config.admin.state_dir.join(format!("{}-{listen}", protocol.word()));
        admin.insert("state_dir".into(), folder.to_string_lossy().as_ref().into());
        Ok(file(&admin))
    }
}
