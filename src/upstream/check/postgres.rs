//! A login to PostgreSQL, and the server's role.

use std::io;

use bytes::{Buf, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::{ErrorResponseBody, Header, Message};
use postgres_protocol::message::frontend;

use super::dialogue::{Dialogue, Progress, judge_role, no_tls, not_in, refusal};
use super::options::{HealthOptions, Role};
use crate::values::Secret;

/// Far more than any message of a login. What other protocols send reads as a longer length.
const LONGEST_MESSAGE: i32 = 1 << 20;

pub struct Postgres {
    user: String,
    database: String,
    password: Option<Secret>,
    role: Option<Role>,
    stage: Stage,
}

enum Stage {
    BeforeTls,
    AskedForTls,
    Start,
    LoggingIn,
    /// Until the server has proved that it knows the password too. It holds the server's challenge
    /// for as long as that is to be answered.
    Scram(Box<ScramSha256>, Option<Vec<u8>>),
    LoggedIn,
    AskedRole(Option<Role>),
}

impl Postgres {
    pub fn new(options: &HealthOptions) -> Self {
        let or_default = |name: &Option<String>| name.as_deref().unwrap_or("postgres").into();
        Self {
            user: or_default(&options.user),
            database: or_default(&options.database),
            password: options.password.clone(),
            role: options.role,
            stage: if options.negotiated_tls().is_some() { Stage::BeforeTls } else { Stage::Start },
        }
    }

    fn password(&self) -> io::Result<&[u8]> {
        let password = self.password.as_ref().map(Secret::reveal);
        password.ok_or_else(|| {
            io::Error::other("the server asks for a password, and `health` has none")
        })
    }

    fn ask_for_tls(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        if let Stage::BeforeTls = std::mem::replace(&mut self.stage, Stage::AskedForTls) {
            frontend::ssl_request(out);
        }
        match reply.try_get_u8() {
            Ok(b'S') => {
                self.stage = Stage::Start;
                Ok(Progress::StartTls)
            }
            Ok(b'N') => Err(no_tls()),
            // Its words are not shown, since nothing has proved yet whose they are.
            Ok(b'E') => {
                Err(io::Error::other("the server answered the request for TLS with an error"))
            }
            Ok(_) => Err(not_in("PostgreSQL's")),
            Err(_) => Ok(Progress::Waiting),
        }
    }

    fn handle(&mut self, message: Message, out: &mut BytesMut) -> io::Result<Progress> {
        match (message, &mut self.stage) {
            (Message::ErrorResponse(error), _) => return Err(refusal(&words_of(&error)?)),
            (Message::NoticeResponse(_), _) => {}
            (Message::AuthenticationOk, Stage::LoggingIn) => self.stage = Stage::LoggedIn,
            (Message::AuthenticationCleartextPassword, Stage::LoggingIn) => {
                frontend::password_message(self.password()?, out)?;
            }
            (Message::AuthenticationMd5Password(request), Stage::LoggingIn) => {
                let hash = md5_hash(self.user.as_bytes(), self.password()?, request.salt());
                frontend::password_message(hash.as_bytes(), out)?;
            }
            (Message::AuthenticationSasl(_), Stage::LoggingIn) => {
                let scram = ScramSha256::new(self.password()?, ChannelBinding::unsupported());
                frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)?;
                self.stage = Stage::Scram(scram.into(), None);
            }
            (Message::AuthenticationSaslContinue(body), Stage::Scram(_, challenge)) => {
                *challenge = Some(body.data().into());
                return Ok(Progress::Slow);
            }
            (Message::AuthenticationSaslFinal(body), Stage::Scram(scram, _)) => {
                scram.finish(body.data()).map_err(|error| refusal(error.to_string().as_bytes()))?;
                self.stage = Stage::LoggingIn;
            }
            (_, Stage::Start | Stage::LoggingIn | Stage::Scram(..)) => {
                return Err(io::Error::other("the login is not by password, MD5, SCRAM or trust"));
            }
            (Message::ReadyForQuery(_), Stage::LoggedIn) if self.role.is_some() => {
                frontend::query("SELECT pg_catalog.pg_is_in_recovery()", out)?;
                self.stage = Stage::AskedRole(None);
            }
            (Message::DataRow(row), Stage::AskedRole(found)) => {
                *found = match row
                    .ranges()
                    .next()?
                    .flatten()
                    .and_then(|range| row.buffer().get(range))
                {
                    Some(b"t") => Some(Role::Replica),
                    Some(b"f") => Some(Role::Primary),
                    _ => None,
                };
            }
            (Message::ReadyForQuery(_), Stage::AskedRole(found)) => {
                let (found, wanted) = found.zip(self.role).ok_or_else(|| not_in("PostgreSQL's"))?;
                return judge_role(found, wanted);
            }
            (Message::ReadyForQuery(_), _) => return Ok(Progress::Passed("logged in".into())),
            _ => {}
        }
        Ok(Progress::Waiting)
    }

    fn read(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        let foreign = |_| not_in("PostgreSQL's");
        // The parser would set aside memory for any length that it is told.
        while let Some(header) = Header::parse(reply).map_err(foreign)? {
            if header.len() > LONGEST_MESSAGE {
                return Err(not_in("PostgreSQL's"));
            }
            let Some(message) = Message::parse(reply).map_err(foreign)? else { break };
            match self.handle(message, out)? {
                Progress::Waiting => {}
                progress => return Ok(progress),
            }
        }
        Ok(Progress::Waiting)
    }
}

impl Dialogue for Postgres {
    fn advance(&mut self, reply: &mut BytesMut, out: &mut BytesMut) -> io::Result<Progress> {
        if let Stage::BeforeTls | Stage::AskedForTls = self.stage {
            return self.ask_for_tls(reply, out);
        } else if let Stage::Start = self.stage {
            let parameters = [
                ("user", &*self.user),
                ("database", &self.database),
                ("application_name", "pipewright"),
            ];
            frontend::startup_message(parameters, out)?;
            self.stage = Stage::LoggingIn;
        } else if let Stage::Scram(scram, challenge) = &mut self.stage
            && let Some(challenge) = challenge.take()
        {
            scram.update(&challenge).map_err(|error| refusal(error.to_string().as_bytes()))?;
            frontend::sasl_response(scram.message(), out)?;
        }
        let progress = self.read(reply, out);
        // Without a goodbye the server logs every check as a lost connection.
        if matches!(self.stage, Stage::LoggedIn | Stage::AskedRole(_))
            && !matches!(progress, Ok(Progress::Waiting))
        {
            frontend::terminate(out);
        }
        progress
    }
}

fn words_of(error: &ErrorResponseBody) -> io::Result<Vec<u8>> {
    let message = error.fields().find(|field| Ok(field.type_() == b'M'))?;
    Ok(message.ok_or_else(|| not_in("PostgreSQL's"))?.value_bytes().into())
}
