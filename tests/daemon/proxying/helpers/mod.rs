//! What the proxy's tests share.

mod datagrams;
mod handshakes;
mod namespace;
mod program;

use std::net::{IpAddr, SocketAddr};

use pipewright::daemon::admin::report::{ServerState, ServerStatus};

pub use datagrams::Udp;
pub use handshakes::{client_hello, proxy_v1, proxy_v2};
pub use namespace::{Hosts, in_namespace};
pub use program::{Program, run};

use crate::support::{Daemon, Launch, Server, Stream, connect_with, count, echo, wait_until};

/// A config whose listener `in` takes a free TCP port. `more` is appended to its table.
pub fn listener(pipeline: &str, more: &str) -> String {
    listener_on("127.0.0.1:0", pipeline, more)
}

pub fn listener_on(bind: &str, pipeline: &str, more: &str) -> String {
    format!(
        "[runtime]\nworker_threads = 2\n\
         [listener.in]\nbind = '{bind}'\npipeline = [{pipeline}]\n{more}\n"
    )
}

pub fn forward(to: &str) -> String {
    format!("{{ type = 'forward', to = '{to}' }}")
}

/// A config that forwards `in` to the upstream `pool`, which has these keys.
pub fn pool(keys: &str) -> String {
    listener(&forward("pool"), &format!("[upstream.pool]\n{keys}"))
}

/// A file of `config/examples`, with values for its variables.
pub fn launch_example(config: &str, variables: &[(&str, &str)]) -> Daemon {
    let launch = Launch::new(config);
    variables.iter().fold(launch, |launch, (name, value)| launch.env(name, value)).start()
}

/// The other program's config on a page of the manual, with the test's addresses in place of the
/// page's.
#[track_caller]
pub fn recipe_config(page: &str, addresses: &[(&str, &str)]) -> String {
    let block = page.split_once("```text\n").unwrap().1.split_once("```").unwrap().0;
    let config = addresses.iter().fold(block.to_owned(), |text, (old, new)| text.replace(old, new));
    // The program would look such a name up, or listen beyond loopback.
    assert!(!config.contains(".internal") && !config.contains("0.0.0.0"), "{config}");
    config
}

/// A server that sends its one-letter name, and then echoes.
pub fn named_server(name: char) -> Server {
    greeting(Server::tcp(), name)
}

pub fn greeting(server: Server, name: char) -> Server {
    server.serving(move |stream| {
        let _ = stream.send(&[name as u8]);
        echo(stream);
    })
}

/// Reads the name of the [`named_server`] at the other end, if there is one.
#[track_caller]
pub fn server_name(stream: &Stream) -> Option<char> {
    use std::io::{ErrorKind, Read};
    let mut name = [0];
    match { stream }.read(&mut name) {
        Ok(1) => Some(name[0].into()),
        Err(error) if error.kind() == ErrorKind::WouldBlock => panic!("neither a name nor an end"),
        _ => None,
    }
}

/// Connects `clients` times in a row, and returns the names of the servers reached, with `-` for
/// none.
#[track_caller]
pub fn servers_reached(address: &str, clients: usize) -> String {
    (0..clients).map(|_| server_name(&crate::support::connect(address)).unwrap_or('-')).collect()
}

/// `source` is any address of the loopback network.
#[track_caller]
pub fn connect_from(source: &str, address: &str) -> Stream {
    let source = SocketAddr::new(source.parse::<IpAddr>().unwrap(), 0);
    connect_with(address, |socket| socket.bind(&source.into()))
}

pub fn port_of(address: &str) -> &str {
    address.rsplit(':').next().unwrap()
}

pub fn own_address(stream: &Stream) -> SocketAddr {
    stream.local_addr().unwrap().as_socket().unwrap()
}

/// Expects an end, clean or not, with no byte before it.
#[track_caller]
pub fn expect_closed_without_data(stream: &Stream) {
    assert_eq!(stream.drain().0.escape_ascii().to_string(), "");
}

/// A server of the upstream `pool`.
#[track_caller]
pub fn server_status(daemon: &Daemon, index: usize) -> ServerStatus {
    daemon.upstream("pool").servers.remove(index)
}

#[track_caller]
pub fn wait_for_state(daemon: &Daemon, index: usize, state: ServerState) {
    let what = format!("server {index} to be {state:?}");
    wait_until(&what, || server_status(daemon, index).state == state);
}

/// Waits until the listener `in` has refused exactly `expected` clients for `reason`.
#[track_caller]
pub fn wait_for_refused(daemon: &Daemon, reason: &str, expected: u64) {
    let refused = || count(&daemon.listener("in").connections_refused, reason);
    wait_until(&format!("{expected} refused as {reason}"), || refused() >= expected);
    assert_eq!(refused(), expected, "refused as {reason}");
}

/// For each offset up to `last_split`, sends `bytes` to `in` on a new connection, in two parts that
/// the daemon reads separately. `check` then gets each connection. The daemon must have no other
/// clients meanwhile.
pub fn at_every_split(daemon: &Daemon, bytes: &[u8], last_split: usize, check: impl Fn(&Stream)) {
    let address = daemon.address("in");
    for splits in Vec::from_iter(0..=last_split).chunks(200) {
        let expected = daemon.listener("in").bytes_in + splits.iter().sum::<usize>() as u64;
        let clients: Vec<_> = splits.iter().map(|_| crate::support::connect(&address)).collect();
        clients.iter().zip(splits).for_each(|(client, &split)| client.put(&bytes[..split]));
        wait_until("the first parts to be read", || daemon.listener("in").bytes_in == expected);
        clients.iter().zip(splits).for_each(|(client, &split)| client.put(&bytes[split..]));
        clients.iter().for_each(&check);
    }
}

/// Sends 16 MiB through an echoing path, and expects the listener `in` to splice some of it.
#[track_caller]
pub fn expect_spliced_echo(daemon: &Daemon, client: &Stream) {
    use crate::support::{Digest, MIB, digest_to_end, random_bytes};
    let payload = random_bytes(1, 16 * MIB);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            client.put(&payload);
            client.finish();
        });
        assert_eq!(digest_to_end(client), Digest::of(&payload));
    });
    assert!(daemon.listener("in").bytes_spliced > 0);
}
