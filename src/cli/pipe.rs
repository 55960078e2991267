//! `pipewright pipe`

use std::net::{IpAddr, SocketAddr};

use super::failure::Failure;
use crate::config::{Source, error_on_stream};
use crate::daemon::{self, PipeOptions};
use crate::values::{Address, unknown_name};

#[derive(clap::Args)]
pub struct Args {
    /// The listener whose pipeline to run
    listener: String,
    /// Open no connections; print each frame with the server that it would go to
    #[arg(long)]
    dry_run: bool,
    /// The client address that the pipeline sees
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    client: IpAddr,
}

pub fn run(args: Args, source: &Source) -> Result<(), Failure> {
    let plan = source.load()?;
    let Some(listener) = plan.listeners.iter().find(|listener| listener.name == args.listener)
    else {
        let names: Vec<_> = plan.listeners.iter().map(|listener| listener.name.as_str()).collect();
        return Err(Failure::Usage(unknown_name("listener", &args.listener, &names)));
    };
    if listener.bind.iter().all(Address::is_datagram) && listener.pipeline.codec().is_none() {
        let name = &listener.name;
        return Err(Failure::Usage(format!(
            "listener `{name}` takes datagrams, and has no framer to cut them from standard input"
        )));
    }
    if let Some(error) = error_on_stream(listener, &plan.upstreams) {
        let name = &listener.name;
        return Err(Failure::Usage(format!(
            "listener `{name}` takes datagrams, and standard input is a stream: {error}"
        )));
    }
    let options = PipeOptions {
        listener: args.listener,
        client: SocketAddr::new(args.client, 0),
        is_dry_run: args.dry_run,
    };
    daemon::pipe(plan, &options).map_err(Failure::Runtime)
}
