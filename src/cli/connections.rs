//! `connections`: every open connection and UDP session.

use std::io::{self, BufWriter, Write};

use super::failure::Failure;
use super::remote::{self, Remote};
use super::table::Column::{Left, Right};
use super::table::{Cell, Table, WARNING};
use super::units::{age, bytes, count};
use crate::config::Source;
use crate::daemon::admin::report::{Connection, Stalled};

pub fn run(remote: &Remote, source: &Source) -> Result<(), Failure> {
    remote.with_daemon(source, |daemon| {
        let mut connections = daemon.connections()?;
        connections.sort_by(|a, b| b.age_seconds.total_cmp(&a.age_seconds));
        if remote.json {
            return remote::print_json(&connections);
        }
        let mut out = BufWriter::new(io::stdout());
        table(&connections).write(&mut out, remote::colour())?;
        Ok(out.flush()?)
    })
}

fn table(connections: &[Connection]) -> Table<15> {
    #[rustfmt::skip]
    let columns = [
        Right("ID"), Left("LISTENER"), Left("PEER"), Left("SERVER"), Right("AGE"),
        Right("IN"), Right("OUT"), Right("FRAMES IN"), Right("FRAMES OUT"),
        Right("QUEUED IN"), Right("QUEUED OUT"), Left("STALLED"),
        Left("TLS"), Left("SNI"), Left("SUBJECT"),
    ];
    let rows = connections.iter().map(|connection| {
        let tls = connection.tls.as_ref();
        [
            connection.id.to_string().into(),
            (&connection.listener).into(),
            (&connection.peer).into(),
            connection.server.as_deref().unwrap_or("-").into(),
            age(connection.age_seconds).into(),
            bytes(connection.bytes_in).into(),
            bytes(connection.bytes_out).into(),
            count(connection.frames_in).into(),
            count(connection.frames_out).into(),
            bytes(connection.bytes_queued_to_server).into(),
            bytes(connection.bytes_queued_to_client).into(),
            match connection.stalled {
                None => "-".into(),
                Some(Stalled::Client) => Cell::styled("client", WARNING),
                Some(Stalled::Server) => Cell::styled("server", WARNING),
                Some(Stalled::Both) => Cell::styled("both", WARNING),
            },
            tls.map_or("-", |tls| &tls.version).into(),
            tls.and_then(|tls| tls.sni.as_deref()).unwrap_or("-").into(),
            tls.and_then(|tls| tls.subject.as_deref()).unwrap_or("-").into(),
        ]
    });
    let has_tls = connections.iter().any(|connection| connection.tls.is_some());
    Table::new(columns, rows).without_last(if has_tls { 0 } else { 3 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::admin::operations::Operations;
    use crate::daemon::admin::operations::fake::Fake;

    #[test]
    fn a_row_shows_units_and_the_stalled_side() {
        let mut out = Vec::new();
        table(&Fake::default().connections()).write(&mut out, false).unwrap();
        let text = String::from_utf8(out).unwrap();
        let row: Vec<_> = text.lines().nth(1).unwrap().split_whitespace().collect();
        assert_eq!(
            row.join(" "),
            "7 web 127.0.0.1:50000 - 1m 1s 2.0 KiB 0 B 0 0 0 B 64.0 KiB client"
        );
    }
}
