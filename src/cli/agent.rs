//! `maglev agent`

use crate::{
    kernel::agent::{Agent, Settings},
    log,
    signals::{self, StopSignals},
};
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    settings: Settings,
    /// On a signal, exit but go on unwrapping, so that a restart loses no packet
    #[arg(long)]
    stay_attached: bool,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    signals::block_unwanted()?;
    log::start()?;
    let mut stops = StopSignals::catch()?;
    let mut agent = Agent::start(args.settings)?;
    tracing::info!("ready");
    drop(sd_notify::notify(&[sd_notify::NotifyState::Ready]));
    let mut host_checks = tokio::time::interval(Duration::from_millis(200));
    let mut refusal_checks = tokio::time::interval(Duration::from_secs(2));
    loop {
        tokio::select! {
            _ = host_checks.tick() => {}
            _ = refusal_checks.tick() => if let Some(next) = agent.take_refused()? {
                tracing::warn!("a flow was not passed on to {next}: add the backends' networks to --allow");
            },
            () = stops.next() => break,
        }
        if agent.has_news()
            && let Err(error) = agent.follow_host()
        {
            tracing::warn!("{error:#}");
        }
    }
    if args.stay_attached { Ok(()) } else { agent.stop() }
}
