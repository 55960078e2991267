//! One client's `WATCH` and `MULTI`. A `MULTI` is sent only with the first command that says which
//! server it is for.

use super::resp::{self, OK};
use crate::protocol::{Action, Continuity, Outgoing, Place, Target};

const ELSEWHERE: &str = "ERR the keys of a transaction must be on one server";
const ABORTED: &str = "EXECABORT Transaction discarded because of previous errors.";

/// What is sent first without the client's knowledge, and what follows.
pub type Planned = (Option<Outgoing>, Action);

#[derive(Default)]
pub struct Transaction {
    /// Counts the client's transactions.
    number: u32,
    /// Known once anything of it has been sent.
    place: Option<Place>,
    multi: Multi,
    has_failed: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Multi {
    #[default]
    None,
    Unsent,
    Sent,
}

impl Transaction {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.multi != Multi::None
    }

    pub fn place(&self) -> Option<Place> {
        self.place
    }

    /// A command that was refused makes `EXEC` fail, as it does in Redis.
    pub fn note_error(&mut self) {
        self.has_failed |= self.is_open();
    }

    pub fn multi(&mut self) -> Action {
        if self.is_open() {
            return Action::Answer(resp::error("ERR MULTI calls can not be nested"));
        }
        self.multi = Multi::Unsent;
        Action::Answer(OK.into())
    }

    pub fn watch(&mut self, place: Place) -> Result<Action, String> {
        match self.is_open() {
            true => Ok(Action::Answer(resp::error("ERR WATCH inside MULTI is not allowed"))),
            false => self.next(place).map(Action::Send),
        }
    }

    /// Only outside `MULTI`.
    pub fn unwatch(&mut self) -> Planned {
        (self.cancel(), Action::Answer(OK.into()))
    }

    /// A command between `MULTI` and `EXEC`.
    pub fn queue(&mut self, place: Place) -> Result<(Option<Outgoing>, Outgoing), String> {
        let multi = (self.multi == Multi::Unsent).then(|| self.next(place)).transpose()?;
        let command = self.next(place)?;
        self.multi = Multi::Sent;
        Ok((multi.map(|multi| with_word(multi, "MULTI")), command))
    }

    pub fn exec(&mut self) -> Result<Planned, String> {
        let planned = match self.place {
            _ if !self.is_open() => return Err("ERR EXEC without MULTI".into()),
            _ if self.has_failed => (self.cancel(), Action::Answer(resp::error(ABORTED))),
            Some(place) => self.queue(place).map(|(multi, exec)| (multi, Action::Send(exec)))?,
            None => (None, Action::Answer(b"*0\r\n".into())),
        };
        self.end();
        Ok(planned)
    }

    pub fn discard(&mut self) -> Result<Planned, String> {
        match self.is_open() {
            true => Ok((self.cancel(), Action::Answer(OK.into()))),
            false => Err("ERR DISCARD without MULTI".into()),
        }
    }

    /// Ends it, and returns what tells the server so.
    fn cancel(&mut self) -> Option<Outgoing> {
        let word = if self.multi == Multi::Sent { "DISCARD" } else { "UNWATCH" };
        let last = self.place.and_then(|place| self.next(place).ok());
        self.end();
        last.map(|last| with_word(last, word))
    }

    fn end(&mut self) {
        *self = Self { number: self.number.wrapping_add(1), ..Self::default() };
    }

    fn next(&mut self, place: Place) -> Result<Outgoing, String> {
        let continuity = match self.place {
            None => Continuity::Begins(self.number),
            Some(known) if known == place => Continuity::Continues(self.number),
            Some(_) => return Err(ELSEWHERE.into()),
        };
        self.place = Some(place);
        Ok(Outgoing { continuity, ..Outgoing::to(Target::Place(place)) })
    }
}

fn with_word(outgoing: Outgoing, word: &str) -> Outgoing {
    Outgoing { payload: Some(resp::command(&[word.as_bytes()])), ..outgoing }
}
