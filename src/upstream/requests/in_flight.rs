//! What one connection has been given and has not answered.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasherDefault, Hasher};
use std::time::Instant;

use super::ids::{IdField, IdSource};
use super::message::Request;
use super::setup::Purpose;

/// With this many ids whose replies may still come, a connection is replaced.
const MOST_ABANDONED: u64 = 4096;

pub struct Sent {
    pub origin: Origin,
    pub at: Instant,
    /// Where it begins in the connection's output.
    pub position: u64,
}

pub enum Origin {
    Client(Request),
    Daemon(Purpose),
}

impl Sent {
    #[inline]
    pub fn request(&self) -> Option<&Request> {
        match &self.origin {
            Origin::Client(request) => Some(request),
            Origin::Daemon(_) => None,
        }
    }

    pub fn has_timeout(&self) -> bool {
        self.request().is_none_or(|request| !request.is_blocking)
    }
}

pub enum InFlight {
    InOrder(VecDeque<Sent>),
    ById(ById),
}

pub struct ById {
    sent: HashMap<u64, Sent, BuildHasherDefault<IdHasher>>,
    /// The ids of requests that have timed out. Each is free again once its reply has come.
    abandoned: HashSet<u64>,
    most_abandoned: usize,
    source: IdSource,
}

/// The daemon chooses the keys, so they need no defence against collisions.
#[derive(Default)]
struct IdHasher(u64);

impl Hasher for IdHasher {
    fn finish(&self) -> u64 {
        self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.0 = self.0.rotate_left(8) ^ u64::from(byte));
    }

    fn write_u64(&mut self, id: u64) {
        self.0 = id;
    }
}

impl ById {
    /// The request with this id, if `fits` accepts it.
    #[inline]
    pub fn take(&mut self, id: u64, fits: impl FnOnce(&Sent) -> bool) -> Option<Sent> {
        fits(self.sent.get(&id)?).then(|| self.sent.remove(&id))?
    }

    /// Returns whether the id was that of a request that has timed out.
    pub fn release(&mut self, id: u64) -> bool {
        self.abandoned.remove(&id)
    }
}

impl InFlight {
    pub fn new(id: Option<&IdField>) -> Self {
        id.map_or(Self::InOrder(VecDeque::new()), |field| {
            Self::ById(ById {
                sent: HashMap::default(),
                abandoned: HashSet::new(),
                most_abandoned: (field.space() / 2).min(MOST_ABANDONED) as usize,
                source: IdSource::new(field),
            })
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::InOrder(sent) => sent.len(),
            Self::ById(ids) => ids.sent.len(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn is_short_of_ids(&self) -> bool {
        matches!(self, Self::ById(ids) if ids.abandoned.len() >= ids.most_abandoned)
    }

    /// An id whose reply cannot come yet. At most half of them may be in flight, and there must be no
    /// shortage.
    #[inline]
    pub fn free_id(&mut self) -> Option<u64> {
        let Self::ById(ById { sent, abandoned, source, .. }) = self else { return None };
        Some(source.next(|id| sent.contains_key(&id) || abandoned.contains(&id)))
    }

    /// `id` is that from [`Self::free_id`].
    #[inline]
    pub fn push(&mut self, id: Option<u64>, sent: Sent) {
        match self {
            Self::InOrder(all) => all.push_back(sent),
            Self::ById(ids) => drop(ids.sent.insert(id.unwrap_or_default(), sent)),
        }
    }

    pub fn iter(&self) -> Box<dyn Iterator<Item = &Sent> + '_> {
        match self {
            Self::InOrder(sent) => Box::new(sent.iter()),
            Self::ById(ids) => Box::new(ids.sent.values()),
        }
    }

    /// Gives up on some requests, and returns them in the order in which they were written. No later
    /// reply can be paired by order after this.
    pub fn abandon(&mut self, is_given_up: impl Fn(&Sent) -> bool) -> Vec<Sent> {
        match self {
            Self::InOrder(all) => {
                let (given_up, kept): (VecDeque<_>, _) = all.drain(..).partition(is_given_up);
                *all = kept;
                given_up.into()
            }
            Self::ById(ById { sent, abandoned, .. }) => {
                let given_up = sent.extract_if(|_, sent| is_given_up(sent));
                let mut given_up: Vec<_> = given_up
                    .map(|(id, sent)| {
                        abandoned.insert(id);
                        sent
                    })
                    .collect();
                given_up.sort_unstable_by_key(|sent| sent.position);
                given_up
            }
        }
    }
}
