//! HL7 messages, each of which gets one acknowledgement.

use std::collections::VecDeque;

use twox_hash::XxHash3_64;

use super::{FrameKind, Protocol, ReplySorter};

/// How many acknowledged messages a connection remembers.
const REMEMBERED: usize = 64;

pub struct Mllp;

impl Protocol for Mllp {
    fn name(&self) -> &'static str {
        "mllp"
    }

    fn reply_sorter(&self) -> Option<Box<dyn ReplySorter>> {
        Some(Box::<Acknowledged>::default())
    }
}

/// In HL7's enhanced mode a message gets a second acknowledgement, which must not answer the next one.
/// Any other is taken as it comes, since some engines do not repeat the control id faithfully.
#[derive(Default)]
struct Acknowledged(VecDeque<u64>);

impl ReplySorter for Acknowledged {
    fn sort(&mut self, request: Option<&[u8]>, frame: &[u8]) -> FrameKind {
        let asked = request.and_then(|request| field(request, b"MSH", 9));
        let Some(named) = field(frame, b"MSA", 2) else { return FrameKind::Reply };
        let hash = XxHash3_64::oneshot(named);
        if asked == Some(named) {
            self.0.truncate(REMEMBERED - 1);
            self.0.push_front(hash);
        } else if self.0.contains(&hash) {
            return FrameKind::Repeat;
        }
        FrameKind::Reply
    }
}

/// A field of the first segment with this name, unless it is empty. The name is field 0.
fn field<'a>(message: &'a [u8], name: &[u8], index: usize) -> Option<&'a [u8]> {
    let mut segments = message.split(|&byte| matches!(byte, b'\r' | b'\n'));
    let segment = segments.find(|segment| segment.starts_with(name))?;
    let separator = *segment.get(name.len())?;
    segment.split(|&byte| byte == separator).nth(index).filter(|field| !field.is_empty())
}
