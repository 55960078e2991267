//! Puts a framer into a pipeline.

use std::sync::Arc;

use super::datagram::DatagramReader;
use super::reader::StreamReader;
use super::writer::StreamWriter;
use crate::engine::{FRAMER, Pipeline};
use crate::framing::Codec;

/// Adds a framer at the tail, for a client's channel or a server's. Datagrams are sent with no
/// framing, so only a stream gets an outbound half.
pub fn install(codec: &Arc<dyn Codec>, pipeline: &mut Pipeline, datagram: bool) {
    if datagram {
        pipeline.add(FRAMER, DatagramReader(codec.clone()));
    } else {
        pipeline.add_duplex(FRAMER, StreamReader::new(codec.clone()), StreamWriter(codec.clone()));
    }
}
