//! What a link is given by its dispatcher, for the length of one call.

use std::sync::Arc;

use super::lane::Lane;
use super::load_meter::LoadMeter;
use super::message::Caller;
use super::outcomes::Outcomes;
use super::settings::Settings;
use crate::upstream::pool::Pool;

pub struct Context<'a, I> {
    pub io: &'a mut I,
    pub lane: Lane,
    pub pool: &'a Arc<Pool>,
    pub settings: &'a Arc<Settings>,
    /// The client that has the lane to itself.
    pub owner: Option<Caller>,
    /// Its `returned` is empty when the call begins, except during a change of the settings.
    pub outcomes: &'a mut Outcomes,
    pub meter: &'a mut LoadMeter,
}
