//! Puts a framer into a pipeline.

use std::sync::Arc;

use super::datagram::DatagramReader;
use super::reader::StreamReader;
use super::writer::StreamWriter;
use crate::engine::{HandlerRole, Pipeline};
use crate::framing::Codec;

const NAME: &str = "framer";

/// Adds a framer at the tail, for a client's channel or a server's. Datagrams are sent with no
/// framing, so only a stream gets an outbound half.
pub fn install(codec: &Arc<dyn Codec>, pipeline: &mut Pipeline, datagram: bool) {
    if datagram {
        pipeline.add(NAME, DatagramReader(codec.clone()));
    } else {
        pipeline.add_duplex(
            NAME,
            StreamReader::new(codec.clone()),
            StreamWriter::new(codec.clone()),
        );
    }
    pipeline.with_role(HandlerRole::Framer);
}
