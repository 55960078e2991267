//! A Redis login, PING, and the server's role.

use std::collections::VecDeque;
use std::io;

use bytes::BytesMut;

use super::dialogue::{Dialogue, Progress, judge_role, not_in, refusal};
use super::options::{HealthOptions, Role};
use crate::protocol::redis::{self, Scanned, Scanner};
use crate::protocol::{Login, Protocol};

pub struct Redis {
    commands: Vec<u8>,
    /// The commands whose replies are still to come.
    asked: VecDeque<Asked>,
}

enum Asked {
    Login,
    Ping,
    Role(Role),
}

impl Redis {
    pub fn new(options: &HealthOptions) -> Self {
        let login =
            options.password.clone().map(|password| Login { user: options.user.clone(), password });
        let steps = [
            login
                .and_then(|login| redis::Redis.login_request(&login))
                .map(|command| (command, Asked::Login)),
            Some((redis::command(&[b"PING"]), Asked::Ping)),
            options
                .role
                .map(|role| (redis::command(&[b"INFO", b"replication"]), Asked::Role(role))),
        ];
        let (commands, asked): (Vec<_>, _) = steps.into_iter().flatten().unzip();
        Self { commands: commands.concat(), asked }
    }
}

impl Dialogue for Redis {
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        out.extend_from_slice(&std::mem::take(&mut self.commands));
        while let Some(asked) = self.asked.front() {
            let value = match Scanner::default().scan(reply) {
                Scanned::End(length) => reply.split_to(length),
                Scanned::More(_) => return Ok(Progress::Waiting),
                Scanned::Corrupt(_) => return Err(not_in("Redis's")),
            };
            if let Some(words) = redis::Redis.error_in(&value) {
                return Err(refusal(words.trim_ascii_end()));
            }
            match (asked, &value[..]) {
                (Asked::Login, b"+OK\r\n") | (Asked::Ping, b"+PONG\r\n") => self.asked.pop_front(),
                (Asked::Role(wanted), info) => return judge_role(role_in(info)?, *wanted),
                _ => return Err(not_in("Redis's")),
            };
        }
        Ok(Progress::Passed("PONG".into()))
    }
}

fn role_in(info: &[u8]) -> io::Result<Role> {
    let mut lines = info.split(|&byte| byte == b'\n');
    match lines.find_map(|line| line.trim_ascii_end().strip_prefix(b"role:")) {
        Some(b"master") => Ok(Role::Primary),
        Some(b"slave" | b"replica") => Ok(Role::Replica),
        _ => Err(io::Error::other("INFO names neither role")),
    }
}
