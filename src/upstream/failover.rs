//! Which tier of an upstream has the traffic. The primary servers are one tier and the backups the
//! next, except that under `balance = "first"` each server is a tier.

use std::ops::RangeInclusive;

use super::health::State;
use super::options::Failback;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub tier: usize,
    /// A failback has been asked for, and an earlier tier may still pass its first check.
    pub is_returning: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub position: Position,
    /// A member on whose checks all traffic waits.
    pub awaited: Option<usize>,
    /// The tiers that may be tried although they are down.
    pub last_resort: Option<RangeInclusive<usize>>,
}

/// `members` has the tier and state of each. One that is drained or disabled counts as down.
pub fn decide(members: &[(usize, State)], failback: Failback, from: Position) -> Decision {
    let first = |floor: usize, is_wanted: fn(State) -> bool| {
        let wanted = members.iter().enumerate().filter(|(_, it)| it.0 >= floor && is_wanted(it.1));
        wanted.min_by_key(|(_, it)| it.0).map(|(index, it)| (index, it.0))
    };
    let first_up = |floor| first(floor, |state| state == State::Up).map(|(_, tier)| tier);
    let at = |tier, awaited, last_resort| {
        let may_pass = first(0, State::is_undecided).is_some_and(|(_, earliest)| earliest < tier);
        let position = Position { tier, is_returning: from.is_returning && may_pass };
        Decision { position, awaited, last_resort }
    };
    if first_up(from.tier) == Some(from.tier) {
        let returns = failback == Failback::Auto || from.is_returning;
        return at(first_up(0).filter(|_| returns).unwrap_or(from.tier), None, None);
    }
    let floor = if failback == Failback::Never && !from.is_returning { from.tier } else { 0 };
    let is_result_due = first(floor, |state| state == State::Unchecked).is_some();
    match (first_up(floor), first(floor, State::is_undecided)) {
        (Some(up), undecided) if undecided.is_none_or(|(_, tier)| up <= tier) => at(up, None, None),
        (None, Some((_, tier))) if !is_result_due => {
            at(from.tier, None, Some(floor..=tier.max(from.tier)))
        }
        (_, Some((member, _))) => at(from.tier, Some(member), None),
        (_, None) => at(from.tier, None, Some(floor..=usize::MAX)),
    }
}

#[cfg(test)]
mod tests {
    use super::Failback::{Auto, Manual, Never};
    use super::*;

    /// A letter is a member, and a space begins the next tier. `?` has had no check, and `-` has failed
    /// its first.
    fn decided(tiers: &str, failback: Failback, tier: usize, is_returning: bool) -> String {
        let state = |letter| match letter {
            'U' => State::Up,
            'D' => State::Down,
            '?' => State::Unchecked,
            _ => State::Unproven,
        };
        let members = tiers
            .split(' ')
            .enumerate()
            .flat_map(|(tier, all)| all.chars().map(move |it| (tier, state(it))));
        let Decision { position, awaited, last_resort } =
            decide(&Vec::from_iter(members), failback, Position { tier, is_returning });
        let returning = if position.is_returning { ", returning" } else { "" };
        match (awaited, last_resort) {
            (Some(member), _) => format!("wait for {member}"),
            (_, Some(tiers)) => format!("try {}-{}", tiers.start(), tiers.end().min(&9)),
            _ => format!("tier {}{returning}", position.tier),
        }
    }

    #[test]
    fn a_later_tier_waits_until_the_earlier_ones_are_down() {
        for (tiers, expected) in [
            ("?? ?", "wait for 0"),
            ("?U ?", "tier 0"),
            ("?D U", "wait for 0"),
            ("D- U", "wait for 1"),
            ("-- ?", "wait for 0"),
            ("-- -", "try 0-0"),
            ("D - U", "wait for 1"),
            ("DD U", "tier 1"),
            ("DD D", "try 0-9"),
        ] {
            assert_eq!(decided(tiers, Auto, 0, false), expected, "{tiers}");
        }
    }

    #[test]
    fn each_failback_returns_when_it_says() {
        let each = |tiers, is_returning| {
            [Auto, Manual, Never].map(|it| decided(tiers, it, 1, is_returning))
        };
        assert_eq!(each("U U U", false), ["tier 0", "tier 1", "tier 1"]);
        assert_eq!(each("U D U", false), ["tier 0", "tier 0", "tier 2"]);
        assert_eq!(each("U D D", false), ["tier 0", "tier 0", "try 1-9"]);
        assert_eq!(each("U ? U", false), ["tier 0", "tier 0", "wait for 1"]);
        assert_eq!(each("U U U", true), ["tier 0"; 3]);
        assert_eq!(each("D U U", true), ["tier 1"; 3]);
        assert_eq!(each("? U U", true), ["tier 1, returning"; 3]);
    }
}
