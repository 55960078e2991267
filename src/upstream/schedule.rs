//! The order of turns in weighted round robin.

/// A longer round is not written out, since that would stall a loop each time a server came or went.
const LONGEST_TABLE: usize = 4096;

/// One round, in which each server's turns are in proportion to its weight, and evenly spread.
pub enum Schedule {
    /// The server of each turn.
    Table(Vec<usize>),
    /// Each server has a range of positions as long as its weight. Turns step through all positions
    /// by a stride near the golden ratio of the round, which spreads any range's turns evenly.
    Ranges { ends: Vec<(usize, usize)>, stride: usize },
}

impl Schedule {
    /// Takes each server's index and weight.
    pub fn new(weighted: impl Iterator<Item = (usize, u32)> + Clone) -> Self {
        let divisor =
            weighted.clone().fold(0, |divisor, (_, weight)| gcd(divisor, weight as usize));
        let weighted = weighted.map(move |(index, weight)| (index, weight as usize / divisor));
        let round: usize = weighted.clone().map(|(_, weight)| weight).sum();
        if round > LONGEST_TABLE && weighted.clone().any(|(_, weight)| weight > 1) {
            let ends = weighted.scan(0, |end, (index, weight)| {
                *end += weight;
                Some((*end, index))
            });
            let stride = (round * 618 / 1000..round).find(|&stride| gcd(stride, round) == 1);
            return Self::Ranges { ends: ends.collect(), stride: stride.unwrap_or(1) };
        }
        // Turn k of w falls at (2k + 1) / 2w of the round.
        let turns_of = |(index, weight): (usize, usize)| {
            (0..weight as u64).map(move |k| (((2 * k + 1) << 32) / weight as u64, index))
        };
        let mut turns: Vec<(u64, usize)> = weighted.flat_map(turns_of).collect();
        turns.sort_unstable();
        Self::Table(turns.into_iter().map(|(_, index)| index).collect())
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        match self {
            Self::Table(table) => table.len(),
            Self::Ranges { ends, .. } => ends.last().map_or(0, |last| last.0),
        }
    }

    /// The server of a turn that is less than [`Self::len`].
    #[inline(always)]
    pub fn get(&self, turn: usize) -> Option<usize> {
        match self {
            Self::Table(table) => table.get(turn).copied(),
            Self::Ranges { ends, stride } => {
                let position = (turn as u64 * *stride as u64 % self.len() as u64) as usize;
                ends.get(ends.partition_point(|range| range.0 <= position)).map(|range| range.1)
            }
        }
    }
}

fn gcd(left: usize, right: usize) -> usize {
    if right == 0 { left } else { gcd(right, left % right) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round(weights: &[u32]) -> Vec<usize> {
        let schedule = Schedule::new(weights.iter().copied().enumerate());
        (0..schedule.len()).map(|turn| schedule.get(turn).unwrap()).collect()
    }

    #[test]
    fn heavy_servers_do_not_take_their_turns_in_a_row() {
        assert_eq!(round(&[4, 2, 1]), [0, 1, 0, 2, 0, 1, 0]);
        assert_eq!(round(&[1000, 500, 250]), [0, 1, 0, 2, 0, 1, 0]);
    }

    #[test]
    fn a_long_round_has_exact_shares_and_any_part_of_it_nearly_so() {
        let weights = [1000, 999, 998, 997, 996, 10];
        assert!(matches!(Schedule::new(weights.into_iter().enumerate()), Schedule::Ranges { .. }));
        let round = round(&weights);
        for (index, weight) in weights.into_iter().enumerate() {
            let turns = |part: &[usize]| part.iter().filter(|&&server| server == index).count();
            assert_eq!(turns(&round), weight as usize);
            let expected = weight as usize / 50;
            assert!(round.chunks(100).all(|part| turns(part).abs_diff(expected) <= 4));
        }
    }
}
