//! pipewright on its defaults, with metrics counting.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{CONFIG_FILE, Kind, Server, first_line};
use crate::Result;
use crate::framing::Framing;
use crate::scenario::{Addresses, Choice, FrameJob, Job, Threads, route_name};
use crate::tls::CERTIFICATE_FILE;

pub fn find(binaries: &[PathBuf]) -> Result<Vec<Server>> {
    let build = |name: String, binary: &PathBuf, origin: String| {
        let path = std::path::absolute(binary)?;
        let version = first_line(Command::new(&path).arg("--version"))?;
        let version = version.trim_start_matches("pipewright ").to_owned() + &origin;
        Ok(Server { kind: Kind::Pipewright, name, version, path })
    };
    if binaries.is_empty() {
        let origin = if cfg!(debug_assertions) { ", an unoptimized build" } else { "" };
        let built = PathBuf::from(env!("CARGO_BIN_EXE_pipewright"));
        return Ok(vec![build("pipewright".to_owned(), &built, origin.to_owned())?]);
    }
    let name = |number| {
        if binaries.len() > 1 { format!("pipewright {number}") } else { "pipewright".to_owned() }
    };
    (1..)
        .zip(binaries)
        .map(|(number, binary)| build(name(number), binary, format!(", {}", binary.display())))
        .collect()
}

pub fn spooled_frames(program: &Path, directory: &Path) -> Result<usize> {
    let mut status = Command::new(program);
    status.args(["status", "--json", "-c", CONFIG_FILE]).current_dir(directory);
    let status: serde_json::Value = serde_json::from_str(&first_line(&mut status)?)?;
    let frames = status["upstreams"][0]["spool"]["frames"].as_u64();
    Ok(frames.ok_or("the status shows no spool")?.try_into()?)
}

pub fn config(job: Job, threads: Threads, addresses: &Addresses) -> String {
    let mut config = format!("[runtime]\nworker_threads = {}\n", threads.workers);
    if let Some(boss) = threads.boss {
        config += &format!("boss_threads = {boss}\n");
    }
    config += &format!("\n[admin]\nmetrics = \"{}\"\n", addresses.metrics);
    if let Job::Spool = job {
        config += "control = \"control.sock\"\n";
    }
    let scheme = if matches!(job, Job::Udp | Job::Dns) { "udp://" } else { "" };
    let mut pipeline = pipeline(job, addresses, scheme);
    if addresses.is_tls {
        pipeline.insert_str(0, &format!("{{ type = 'tls', cert = '{CERTIFICATE_FILE}' }}, "));
    }
    for (index, address) in addresses.listeners.iter().enumerate() {
        config += &format!(
            "\n[listener.l{index}]\nbind = \"{scheme}{address}\"\npipeline = [{pipeline}]\n"
        );
    }
    let has_rules = matches!(job, Job::Frames(FrameJob { choice: Choice::Rules(_), .. }));
    if (addresses.backends.len() > 1 && !has_rules) || job.has_spool() {
        config += &upstream(job, addresses, scheme);
    }
    config
}

fn pipeline(job: Job, addresses: &Addresses, scheme: &str) -> String {
    let to = match addresses.backends[..] {
        [only] if !job.has_spool() => format!(r#"to = "{scheme}{only}""#),
        _ => r#"to = "backends""#.to_owned(),
    };
    match job {
        Job::Echo => r#""echo""#.to_owned(),
        Job::Frames(FrameJob { choice: Choice::Rules(rules), .. }) => {
            let route = |(pattern, backend): (String, usize)| {
                format!("  {{ regex = '{pattern}', to = '{}' }},\n", addresses.backends[backend])
            };
            let routes: String = rules.patterns().map(route).collect();
            format!("'line', {{ type = 'route', per = 'frame', routes = [\n{routes}] }}")
        }
        Job::Frames(frames) => {
            let framer = framer(frames.input, frames.payload_length);
            format!(r#"{framer}, {{ type = "forward", {to}, per = "frame" }}"#)
        }
        Job::Spool => format!(r#""line", {{ type = "forward", {to}, per = "frame" }}"#),
        Job::Redis { .. } => format!(r#""redis", {{ type = "forward", {to}, per = "request" }}"#),
        Job::Dns => format!(r#""dns", {{ type = "forward", {to}, per = "request" }}"#),
        Job::Routes { routes } => {
            // A wrong match fails the run, since only the last route leads anywhere.
            let nowhere = format!(r#"to = "{}""#, addresses.closed_port);
            let route = |index| {
                let to = if index == routes { &to } else { &nowhere };
                format!("  {{ sni = \"{}\", {to} }},\n", route_name(index))
            };
            format!(
                "{{ type = \"route\", routes = [\n{}] }}",
                (1..=routes).map(route).collect::<String>()
            )
        }
        _ => format!(r#"{{ type = "forward", {to} }}"#),
    }
}

fn upstream(job: Job, addresses: &Addresses, scheme: &str) -> String {
    let servers: Vec<_> =
        addresses.backends.iter().map(|address| format!("{scheme}{address}")).collect();
    let mut table = format!("\n[upstream.backends]\nservers = {servers:?}\n");
    if job.has_spool() {
        table += "spool = { size = \"10GiB\", dir = \"spool\" }\n";
    }
    if let Job::Redis { .. } = job {
        table += "balance = \"hash\"\nkey = \"redis_key\"\nring = \"ketama\"\n";
    }
    if let Job::Frames(frames) = job {
        if frames.choice != Choice::RoundRobin {
            let key_end = if frames.graphite { ' ' } else { ':' };
            table += &format!("balance = \"hash\"\nkey = {{ until = \"{key_end}\" }}\n");
        }
        if frames.choice == Choice::CarbonRing {
            table += "ring = \"carbon_ch\"\n";
        }
        if frames.resend {
            table += "resend = true\n";
        }
        if frames.output != frames.input {
            table += &format!("pipeline = [{}]\n", framer(frames.output, frames.payload_length));
        }
    }
    table
}

fn framer(framing: Framing, payload_length: usize) -> String {
    match framing {
        Framing::Delimiter => {
            format!(r#"{{ type = "delimiter", delimiters = ["{}"] }}"#, Framing::DELIMITER)
        }
        Framing::FixedLength => {
            format!(r#"{{ type = "fixed_length", length = {payload_length} }}"#)
        }
        Framing::SyslogCounted => r#""syslog""#.to_owned(),
        Framing::SyslogLine => r#"{ type = "syslog", output = "line" }"#.to_owned(),
        _ => format!(r#""{}""#, framing.name()),
    }
}
