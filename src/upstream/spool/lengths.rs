//! A frame's entry in a record's index. The bytes are postcard's, but its general code is slow for
//! something that every frame needs, so frames under 16 KiB take a short cut.

/// Of what precedes the payload, of the payload, and of what follows.
type Lengths = [u32; 3];

#[inline(always)]
pub fn put(lengths: Lengths, index: &mut Vec<u8>) -> postcard::Result<()> {
    let [before, low, after] = lengths.map(|length| length as u8);
    match lengths {
        [..128, ..128, ..128] => index.extend_from_slice(&[before, low, after]),
        [..128, payload @ ..16384, ..128] => {
            index.extend_from_slice(&[before, low | 128, (payload >> 7) as u8, after])
        }
        _ => *index = postcard::to_extend(&lengths, std::mem::take(index))?,
    }
    Ok(())
}

/// Returns the rest of the index too.
#[inline(always)]
pub fn take(index: &[u8]) -> Option<(Lengths, &[u8])> {
    match *index {
        [before @ ..128, payload @ ..128, after @ ..128, ref rest @ ..] => {
            Some(([before, payload, after].map(u32::from), rest))
        }
        [before @ ..128, low @ 128..=255, high @ ..128, after @ ..128, ref rest @ ..] => {
            let payload = u32::from(high) << 7 | u32::from(low & 127);
            Some(([before.into(), payload, after.into()], rest))
        }
        _ => postcard::take_from_bytes(index).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_cuts_agree_with_postcard() {
        const EDGES: [u32; 8] = [0, 1, 127, 128, 300, 16383, 16384, u32::MAX];
        for at in 0..8 * 8 * 8 {
            let lengths = [at / 64, at / 8 % 8, at % 8].map(|edge| EDGES[edge]);
            let mut index = Vec::new();
            put(lengths, &mut index).unwrap();
            assert_eq!(index, postcard::to_stdvec(&lengths).unwrap());
            assert_eq!(take(&index[..index.len() - 1]), None);
            index.push(1);
            assert_eq!(take(&index), Some((lengths, &[1][..])));
        }
    }
}
