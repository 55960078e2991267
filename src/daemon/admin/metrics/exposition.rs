//! A [`Status`] as Prometheus text. Dashboards depend on these names: add, but never rename.
//!
//! This is the classic format, which every scraper reads. OpenMetrics names a counter's family
//! without `_total`, which `promtool check metrics` takes for a metric with no help.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::daemon::admin::report::{
    Reasons, ServerRequests, ServerState, ServerStatus, Status, UpstreamStatus,
};
use crate::upstream::Mode;

pub(super) fn render(status: Status) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("pipewright");
    registry.register_collector(Box::new(Snapshot(status)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

#[derive(Debug)]
struct Snapshot(Status);

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        process(&mut encoder, &self.0)?;
        loops(&mut encoder, &self.0)?;
        listeners(&mut encoder, &self.0)?;
        routes(&mut encoder, &self.0)?;
        upstreams(&mut encoder, &self.0)?;
        spools(&mut encoder, &self.0)?;
        servers(&mut encoder, &self.0)?;
        certificates(&mut encoder, &self.0)?;
        requests(&mut encoder, &self.0)
    }
}

fn process(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let version = [(vec![("version", &*status.version)], ConstGauge::new(1))];
    family(encoder, "build_info", "Always 1, with the version as a label.", version)?;
    let reloads = [("ok", status.reloads_ok), ("failed", status.reloads_failed)]
        .map(|(result, count)| (vec![("result", result)], ConstCounter::new(count)));
    family(encoder, "reloads", "Reloads, by result.", reloads)?;

    let mut all = LabelledItems { encoder, subjects: vec![(vec![], status)] };
    all.seconds("uptime_seconds", "Time since the daemon started.", |s| s.uptime_seconds)?;
    all.gauge("stopping", "1 while the daemon shuts down.", |s| s.stopping.into())?;
    all.gauge("buffered_bytes", "Payload held in memory.", |s| s.bytes_buffered)?;
    all.gauge("buffer_limit_bytes", "The limit on payload held.", |s| s.buffer_limit)?;
    all.counter("log_lines_lost", "Log lines that could not be written.", |s| s.log_lines_lost)?;
    all.counter("log_lines_suppressed", "Repeated warnings left out.", |s| s.log_lines_suppressed)
}

fn loops(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.loops.iter().map(|l| (vec![("loop", &*l.name)], l)).collect();
    let mut all = LabelledItems { encoder, subjects };
    all.seconds("loop_lag_seconds", "How long a task waits for the loop.", |l| l.lag_seconds)?;
    all.gauge("loop_channels", "Channels on the loop.", |l| l.channels)
}

#[rustfmt::skip]
fn listeners(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.listeners.iter().map(|l| (vec![("listener", &*l.name)], l)).collect();
    let mut all = LabelledItems { encoder, subjects };
    all.gauge("listener_connections_open", "Open connections and UDP sessions.", |l| l.connections_open)?;
    all.counter("listener_connections", "Connections and UDP sessions accepted.", |l| l.connections_total)?;
    all.reasons("listener_connections_refused", "Connections refused.", |l| &l.connections_refused)?;
    all.reasons("listener_connections_closed", "Connections closed.", |l| &l.connections_closed)?;
    all.counter("listener_received_bytes", "Bytes from clients.", |l| l.bytes_in)?;
    all.counter("listener_sent_bytes", "Bytes to clients.", |l| l.bytes_out)?;
    all.counter("listener_spliced_bytes", "The bytes, of both ways, that moved by splice.", |l| l.bytes_spliced)?;
    all.counter("listener_lost_bytes", "Bytes never delivered, because their connection ended.", |l| l.bytes_lost)?;
    all.counter("listener_frames_received", "Frames from clients.", |l| l.frames_in)?;
    all.counter("listener_frames_sent", "Frames to clients.", |l| l.frames_out)?;
    all.reasons("listener_frames_dropped", "Frames dropped in the listener's pipeline.", |l| &l.frames_dropped)
}

fn routes(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.listeners.iter().flat_map(|l| {
        l.routes.iter().map(|r| (vec![("listener", &*l.name), ("route", &*r.name)], r))
    });
    let mut all = LabelledItems { encoder, subjects: subjects.collect() };
    all.counter("route_frames", "Frames that the route has matched.", |r| r.frames)
}

#[rustfmt::skip]
fn upstreams(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.upstreams.iter().map(|u| (vec![("upstream", &*u.name)], u)).collect();
    let mut all = LabelledItems { encoder, subjects };
    all.counter("upstream_frames_received", "Frames handed to the upstream.", |u| u.frames_received)?;
    all.counter("upstream_frames_written", "Frames written to its servers.", |u| u.frames_written)?;
    all.gauge("upstream_frames_queued", "Frames waiting to be written or acknowledged.", |u| u.frames_queued)?;
    all.reasons("upstream_frames_dropped", "Frames that will never be written.", |u| &u.frames_dropped)?;
    all.gauge("upstream_on_backups", "1 while traffic goes to the backups.", |u| u.on_backups.into())?;
    all.gauge("upstream_failed_over", "1 while traffic goes to the backups or to a standby.", |u| (!u.failed_over_to.is_empty()).into())?;
    all.gauge("upstream_queued_bytes", "Bytes waiting to be written.", |u| u.bytes_queued)?;
    all.counter("upstream_mirror_copies_ended", "Mirrored streams given up.", |u| u.mirror_copies_ended)?;
    all.counter("upstream_discarded_reply_bytes", "Replies read and dropped.", |u| u.reply_bytes_discarded)
}

#[rustfmt::skip]
fn spools(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.upstreams.iter().filter_map(|u| Some((vec![("upstream", &*u.name)], u.spool.as_ref()?)));
    let mut all = LabelledItems { encoder, subjects: subjects.collect() };
    all.gauge("spool_frames", "Frames in the spool's files.", |s| s.frames)?;
    all.gauge("spool_bytes", "The size of the spool's files.", |s| s.bytes)?;
    all.gauge("spool_limit_bytes", "The limit on the size of the spool's files.", |s| s.size)?;
    all.seconds("spool_oldest_age_seconds", "How long the oldest frame has been spooled.", |s| s.oldest_age_seconds)?;
    all.gauge("spool_full", "1 while frames find no room in the spool.", |s| s.full.into())?;
    all.counter("spool_frames_recovered", "Frames found in the spool when it was opened.", |s| s.frames_recovered)?;
    all.counter("spool_damaged_bytes", "Bytes of the spool's files that could not be read.", |s| s.bytes_damaged)
}

#[rustfmt::skip]
fn servers(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.upstreams.iter().flat_map(|u| u.servers.iter().map(move |s| (server_labels(u, s), s)));
    let mut all = LabelledItems { encoder, subjects: subjects.collect() };
    all.gauge("server_up", "0 while the server is ejected or has yet to pass a check, else 1.", |s| (s.state == ServerState::Up).into())?;
    all.gauge("server_enabled", "0 while the server is drained or disabled, else 1.", |s| (s.mode == Mode::Enabled).into())?;
    all.gauge("server_backup", "1 for a backup server.", |s| s.backup.into())?;
    all.gauge("server_weight", "The server's weight.", |s| s.weight.into())?;
    all.gauge("server_connections_open", "Open connections to the server.", |s| s.connections_open)?;
    all.counter("server_connections", "Connections made to the server.", |s| s.connections_total)?;
    all.counter("server_connect_failures", "Connects that failed.", |s| s.connect_failures)?;
    all.counter("server_sent_bytes", "Bytes to the server.", |s| s.bytes_sent)?;
    all.counter("server_received_bytes", "Bytes from the server.", |s| s.bytes_received)?;
    all.counter("server_frames_written", "Frames written to the server.", |s| s.frames_written)?;
    all.gauge("server_frames_queued", "Frames waiting for the server.", |s| s.frames_queued)?;
    all.gauge("server_queued_bytes", "Bytes waiting for the server.", |s| s.bytes_queued)
}

#[rustfmt::skip]
fn requests(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status.upstreams.iter().filter_map(|u| Some((vec![("upstream", &*u.name)], u.requests.as_ref()?)));
    let mut all = LabelledItems { encoder, subjects: subjects.collect() };
    all.counter("upstream_requests", "Requests handed to the upstream.", |r| r.total)?;
    all.reasons("upstream_requests_failed", "Requests that got no reply from a server.", |r| &r.failed)?;
    let subjects = status.upstreams.iter().flat_map(|u| {
        u.servers.iter().filter_map(|s| Some((server_labels(u, s), s.requests.as_ref()?)))
    });
    let mut all = LabelledItems { encoder, subjects: subjects.collect() };
    all.gauge("server_requests_in_flight", "Requests written to the server and not answered yet.", |r| r.in_flight)?;
    all.gauge("server_requests_waiting", "Requests waiting to be written to the server.", |r| r.waiting)?;
    all.counter("server_request_timeouts", "Requests that the server did not answer in time.", |r| r.timeouts)?;
    all.counter("server_request_retries", "Requests written to the server and then tried again.", |r| r.retries)?;
    all.counter("server_stray_replies", "Replies that came late, twice or unasked.", |r| r.stray_replies)?;
    all.each("server_request_duration_seconds", "Time from writing a request to its reply.", Latencies::of)
}

fn certificates(encoder: &mut DescriptorEncoder, status: &Status) -> fmt::Result {
    let subjects = status
        .certificates
        .iter()
        .map(|c| (vec![("file", &*c.file), ("subject", &*c.subject), ("serial", &*c.serial)], c));
    let mut all = LabelledItems { encoder, subjects: subjects.collect() };
    let help = "When the certificate expires, in seconds since 1970.";
    all.gauge("certificate_expiry_timestamp_seconds", help, |c| c.expiry_timestamp_seconds)
}

fn server_labels<'a>(upstream: &'a UpstreamStatus, server: &'a ServerStatus) -> Labels<'a> {
    vec![("upstream", &upstream.name), ("server", &server.name), ("address", &server.address)]
}

struct Latencies {
    sum: f64,
    count: u64,
    buckets: Vec<(f64, u64)>,
}

impl Latencies {
    fn of(requests: &ServerRequests) -> Self {
        // The encoder adds the bucket that has no bound.
        let buckets =
            requests.latency_buckets.iter().filter_map(|it| Some((it.up_to_seconds?, it.replies)));
        let count = requests.latency_buckets.iter().map(|it| it.replies).sum();
        Self { sum: requests.latency_seconds_sum, count, buckets: buckets.collect() }
    }
}

impl EncodeMetric for Latencies {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        encoder.encode_histogram::<NoLabelSet>(self.sum, self.count, &self.buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

type Labels<'a> = Vec<(&'static str, &'a str)>;

/// Items of one kind, each with its labels. Each method writes one metric for all of them.
struct LabelledItems<'a, 'e, T> {
    encoder: &'a mut DescriptorEncoder<'e>,
    subjects: Vec<(Labels<'a>, &'a T)>,
}

impl<T> LabelledItems<'_, '_, T> {
    /// The encoder adds `_total` to the name.
    fn counter(&mut self, name: &str, help: &str, read: fn(&T) -> u64) -> fmt::Result {
        self.each(name, help, |subject| ConstCounter::new(read(subject)))
    }

    fn gauge(&mut self, name: &str, help: &str, read: fn(&T) -> u64) -> fmt::Result {
        self.each(name, help, |subject| ConstGauge::new(read(subject)))
    }

    fn seconds(&mut self, name: &str, help: &str, read: fn(&T) -> f64) -> fmt::Result {
        self.each(name, help, |subject| ConstGauge::new(read(subject)))
    }

    fn reasons(&mut self, name: &str, help: &str, read: fn(&T) -> &Reasons) -> fmt::Result {
        let samples = self.subjects.iter().flat_map(|(labels, subject)| {
            read(subject).iter().map(move |(reason, &count)| {
                ([labels, &[("reason", &**reason)][..]].concat(), ConstCounter::new(count))
            })
        });
        family(self.encoder, name, help, samples)
    }

    fn each<M: EncodeMetric>(
        &mut self,
        name: &str,
        help: &str,
        read: impl Fn(&T) -> M,
    ) -> fmt::Result {
        let samples = self.subjects.iter().map(|(labels, subject)| (labels.clone(), read(subject)));
        family(self.encoder, name, help, samples)
    }
}

fn family<'a, M: EncodeMetric>(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    samples: impl IntoIterator<Item = (Labels<'a>, M)>,
) -> fmt::Result {
    let mut samples = samples.into_iter().peekable();
    let Some((_, first)) = samples.peek() else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, first.metric_type())?;
    samples.try_for_each(|(labels, metric)| metric.encode(family.encode_family(&labels)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::admin::operations::Operations;
    use crate::daemon::admin::operations::fake::Fake;

    #[test]
    fn samples_carry_their_names_labels_and_values() {
        let mut status = Fake::default().status();
        status.loops[0].name = "a\"b\n".into();
        let text = render(status).unwrap();
        for expected in [
            r#"pipewright_build_info{version="1.2.3"} 1"#,
            r#"pipewright_reloads_total{result="failed"} 1"#,
            r#"pipewright_buffer_limit_bytes 536870912"#,
            r#"pipewright_loop_lag_seconds{loop="a\"b\n"} 0.25"#,
            r#"# TYPE pipewright_listener_received_bytes_total counter"#,
            r#"pipewright_listener_received_bytes_total{listener="web"} 2048"#,
            r#"pipewright_route_frames_total{listener="web",route="noise"} 7"#,
            r#"pipewright_upstream_frames_dropped_total{upstream="pool",reason="queue_full"} 5"#,
            r#"pipewright_server_up{upstream="pool",server="a",address="127.0.0.1:9000"} 0"#,
        ] {
            assert!(text.lines().any(|line| line == expected), "no {expected} in\n{text}");
        }
    }
}
