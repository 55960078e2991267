//! Binding one socket, and setting its options.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use nix::unistd::Group;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::engine::StreamOptions;
use crate::values::{Address, Endpoint, Host, Size, SocketOptions, UnixAddress};

/// The file of a Unix socket that this process serves. Dropping this removes it.
pub struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl SocketFile {
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self { path: path.into(), inode: path.symlink_metadata()?.ino() })
    }

    /// Leaves the file in place, for a socket that outlives the process.
    pub fn keep(mut self) {
        self.path.clear();
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // Check the inode, because another process may have replaced the file.
        if self.path.symlink_metadata().is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

pub fn has_ipv6() -> bool {
    !Socket::new(Domain::IPV6, Type::DGRAM, None)
        .is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT))
}

/// The address at which an endpoint binds. Its host name must have been resolved.
pub fn socket_address(endpoint: &Endpoint) -> SocketAddr {
    let ip = match endpoint.host {
        Host::Ip(ip) => ip,
        _ if has_ipv6() => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(ip, endpoint.port)
}

/// Binds any address but a `local:` one, and listens on it.
pub fn bind(
    address: &Address,
    options: &SocketOptions,
) -> io::Result<(Socket, Option<SocketFile>)> {
    let kind = if address.is_datagram() { Type::DGRAM } else { Type::STREAM };
    let (socket, file) = match address {
        Address::Tcp(endpoint) | Address::Udp(endpoint) => {
            (bind_ip(socket_address(endpoint), kind, options)?, None)
        }
        Address::Unix(unix) => bind_unix(unix)?,
        Address::Local(_) => return Err(ErrorKind::Unsupported.into()),
    };
    configure(&socket, address, options)?;
    Ok((socket, file))
}

fn bind_ip(address: SocketAddr, kind: Type, options: &SocketOptions) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), kind, None)?;
    // For TCP this only ignores TIME_WAIT. For UDP it would let two daemons share a port without an
    // error.
    socket.set_reuse_address(kind == Type::STREAM)?;
    socket.set_reuse_port(options.reuse_port)?;
    if address.is_ipv6() {
        socket.set_only_v6(options.v6_only)?;
    }
    socket.bind(&address.into())?;
    Ok(socket)
}

fn bind_unix(address: &UnixAddress) -> io::Result<(Socket, Option<SocketFile>)> {
    let (socket, name) =
        (Socket::new(Domain::UNIX, Type::STREAM, None)?, address.to_socket_address()?);
    let UnixAddress::Path(path) = address else {
        return socket.bind(&name).map(|()| (socket, None));
    };
    match path.symlink_metadata() {
        Ok(file) if !file.file_type().is_socket() => {
            return Err(io::Error::other("a file that is not a socket is in the way"));
        }
        Ok(_) if is_stale(&name) => fs::remove_file(path)?,
        _ => {}
    }
    socket.bind(&name)?;
    Ok((socket, Some(SocketFile::at(path)?)))
}

fn is_stale(name: &SockAddr) -> bool {
    let probe = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
        .and_then(|probe| probe.connect(name));
    probe.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

/// The kernel does not autotune a UDP buffer, and its default holds fewer than 300 small datagrams.
const UDP_RECV_BUFFER: usize = 4 << 20;

/// Sets every option that a bound socket can take. Accepted TCP sockets inherit them.
pub fn configure(socket: &Socket, address: &Address, options: &SocketOptions) -> io::Result<()> {
    let stream = StreamOptions::from(options);
    socket.set_nonblocking(true)?;
    stream.apply_buffers(socket)?;
    warn_if_clamped(socket, options, &format!("address {address}"))?;
    match address {
        Address::Tcp(_) => {
            socket.set_tcp_nodelay(stream.nodelay)?;
            socket.set_keepalive(stream.keepalive.is_some())?;
            stream.apply_tcp(socket)?;
        }
        // Only raise the size, because an inherited socket may have a larger buffer.
        Address::Udp(_)
            if options.recv_buffer.is_none() && socket.recv_buffer_size()? < UDP_RECV_BUFFER =>
        {
            socket.set_recv_buffer_size(UDP_RECV_BUFFER)?
        }
        // Do this before `listen`, so that no client connects under the old permissions.
        Address::Unix(UnixAddress::Path(path)) => {
            if let Some(group) = group_id(options)? {
                chown(path, None, Some(group))?;
            }
            options
                .mode
                .map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode.0)))?;
        }
        _ => {}
    }
    if address.is_datagram() { Ok(()) } else { socket.listen(options.backlog as i32) }
}

pub fn group_id(options: &SocketOptions) -> io::Result<Option<u32>> {
    let Some(group) = &options.group else { return Ok(None) };
    match group.parse() {
        Ok(id) => Ok(Some(id)),
        Err(_) => match Group::from_name(group)? {
            Some(group) => Ok(Some(group.gid.as_raw())),
            None => Err(io::Error::other(format!("there is no group `{group}`"))),
        },
    }
}

pub fn warn_if_clamped(socket: &Socket, options: &SocketOptions, whose: &str) -> io::Result<()> {
    // The kernel reports twice what it grants, the other half being for its bookkeeping.
    let sizes = [
        ("recv_buffer", "net.core.rmem_max", options.recv_buffer, socket.recv_buffer_size()? / 2),
        ("send_buffer", "net.core.wmem_max", options.send_buffer, socket.send_buffer_size()? / 2),
    ];
    for (key, sysctl, wanted, granted) in sizes {
        if let Some(wanted) = wanted.filter(|wanted| wanted.0 > granted) {
            tracing::warn!(
                "{whose}: the kernel clamps {key} from {wanted} to {}; raise {sysctl}",
                Size(granted)
            );
        }
    }
    Ok(())
}
