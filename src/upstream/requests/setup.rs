//! What the daemon tells a connection on its own account: its login, and the state that a client expects.

use std::sync::Arc;

use crate::protocol::Setup;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// It must succeed before a client's request is written.
    Required,
    /// It is sent ahead of clients' requests without waiting, and can be undone.
    Switch,
    Undo,
}

/// What a refusal of one of the daemon's requests means for the connection.
pub enum Refusal {
    /// It cannot be used.
    Fatal,
    /// It is as it was before, and is best replaced.
    Harmless,
}

#[derive(Default)]
pub struct SetupState {
    current: Option<Arc<Setup>>,
    /// How many required requests have no reply yet.
    required: usize,
    has_refused_switch: bool,
}

impl SetupState {
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.required > 0
    }

    #[inline]
    pub fn is(&self, wanted: Option<&Arc<Setup>>) -> bool {
        self.current.as_ref() == wanted
    }

    pub fn note_sent(&mut self, purpose: Purpose) {
        self.required += usize::from(purpose == Purpose::Required);
    }

    /// The requests that must be written to get to `wanted`.
    pub fn change_to(&mut self, wanted: Option<&Arc<Setup>>) -> Vec<(Purpose, Vec<u8>)> {
        let undo =
            std::mem::replace(&mut self.current, wanted.cloned()).and_then(|it| it.undo.clone());
        let requests = wanted.into_iter().flat_map(|setup| {
            let purpose = if setup.undo.is_some() { Purpose::Switch } else { Purpose::Required };
            setup.requests.iter().map(move |request| (purpose, request.clone()))
        });
        undo.map(|undo| (Purpose::Undo, undo)).into_iter().chain(requests).collect()
    }

    pub fn note_accepted(&mut self, purpose: Purpose) {
        self.required -= usize::from(purpose == Purpose::Required);
        self.has_refused_switch &= purpose != Purpose::Switch;
    }

    pub fn note_refused(&mut self, purpose: Purpose) -> Refusal {
        self.has_refused_switch |= purpose == Purpose::Switch;
        match purpose {
            Purpose::Switch | Purpose::Undo if self.has_refused_switch => Refusal::Harmless,
            _ => Refusal::Fatal,
        }
    }
}
