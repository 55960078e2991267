//! Finds the networks that contain an address, at a cost that does not grow with their number.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;

use crate::values::Cidr;

#[derive(Default)]
pub struct Networks<T> {
    values: HashMap<IpNet, T>,
    /// The prefix lengths in use: a search makes one look-up for each.
    lengths: Vec<u8>,
}

impl<T: Default> Networks<T> {
    pub fn entry(&mut self, network: Cidr) -> &mut T {
        let network = IpNet::from(network);
        if !self.lengths.contains(&network.prefix_len()) {
            self.lengths.push(network.prefix_len());
        }
        self.values.entry(network).or_default()
    }

    /// The values of the networks that contain `ip`. A peer without an address is in none.
    pub fn containing(&self, ip: Option<IpAddr>) -> impl Iterator<Item = &T> {
        self.lengths.iter().filter_map(move |&length| {
            self.values.get(&IpNet::new(ip?.to_canonical(), length).ok()?.trunc())
        })
    }

    pub fn contains(&self, ip: Option<IpAddr>) -> bool {
        self.containing(ip).next().is_some()
    }
}

impl Networks<()> {
    pub fn of(list: &[Cidr]) -> Self {
        let mut networks = Self::default();
        list.iter().for_each(|&network| *networks.entry(network) = ());
        networks
    }
}
