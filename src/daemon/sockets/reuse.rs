//! Whether a socket that is bound already can serve an address, and which options it can still take.

use socket2::{Socket, Type};

use super::binding;
use super::systemd::Inherited;
use crate::values::{Address, Host, SocketOptions, UnixAddress};

/// Whether an inherited socket is bound to `address`. A socket unit may spell a wildcard either way.
pub fn serves(socket: &Socket, address: &Address, is_from_unit: bool) -> bool {
    let (Ok(local), Ok(kind)) = (socket.local_addr(), socket.r#type()) else { return false };
    if (kind == Type::DGRAM) != address.is_datagram() {
        return false;
    }
    match (address, local.as_socket()) {
        (Address::Tcp(endpoint) | Address::Udp(endpoint), Some(local)) => {
            let wanted = binding::socket_address(endpoint);
            let are_wildcards = endpoint.host == Host::Any && local.ip().is_unspecified();
            local == wanted || (is_from_unit && are_wildcards && local.port() == wanted.port())
        }
        (Address::Unix(UnixAddress::Path(path)), _) => local.as_pathname() == Some(path),
        (Address::Unix(UnixAddress::Abstract(name)), _) => {
            local.as_abstract_namespace() == Some(name.as_bytes())
        }
        _ => false,
    }
}

/// The options that are set and that a socket cannot unset. The kernel does not distinguish them
/// from its defaults, so they are stored with the socket as labels.
pub fn irreversible_options(options: &SocketOptions) -> Vec<&'static str> {
    let options = [
        ("recv_buffer", options.recv_buffer.is_some()),
        ("send_buffer", options.send_buffer.is_some()),
        ("mode", options.mode.is_some()),
        ("group", options.group.is_some()),
    ];
    options.into_iter().filter(|&(_, is_set)| is_set).map(|(option, _)| option).collect()
}

/// Whether a stored socket can be reconfigured to match a new bind with these options.
pub fn can_take(stored: &Inherited, options: &SocketOptions) -> bool {
    let socket = &stored.socket;
    let is_wildcard = socket
        .local_addr()
        .is_ok_and(|local| local.as_socket_ipv6().is_some_and(|local| local.ip().is_unspecified()));
    stored.labels().all(|label| irreversible_options(options).contains(&label))
        && (!is_wildcard || socket.only_v6().is_ok_and(|only| only == options.v6_only))
        && (socket.local_addr().is_ok_and(|local| local.is_unix())
            || socket.reuse_port().is_ok_and(|reuse| reuse == options.reuse_port))
}

/// The changed options that cannot be applied to a bound socket.
pub fn needs_restart(
    before: &SocketOptions,
    after: &SocketOptions,
) -> impl Iterator<Item = &'static str> {
    let changes = [
        ("reuse_port", before.reuse_port != after.reuse_port),
        ("v6_only", before.v6_only != after.v6_only),
    ];
    let changed = changes.into_iter().filter(|&(_, is_changed)| is_changed);
    let kept = irreversible_options(after);
    let unset =
        irreversible_options(before).into_iter().filter(move |option| !kept.contains(option));
    changed.map(|(option, _)| option).chain(unset)
}

/// The options in effect after `after` is applied to a socket that had `before`; see
/// [`needs_restart`].
pub fn in_effect(before: &SocketOptions, after: &SocketOptions) -> SocketOptions {
    SocketOptions {
        reuse_port: before.reuse_port,
        v6_only: before.v6_only,
        recv_buffer: after.recv_buffer.or(before.recv_buffer),
        send_buffer: after.send_buffer.or(before.send_buffer),
        mode: after.mode.or(before.mode),
        group: after.group.clone().or(before.group.clone()),
        ..after.clone()
    }
}
