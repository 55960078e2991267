//! The JSON fields, metrics, HTTP routes and config keys of earlier releases are all still there.
//!
//! Each test describes the binary's output as a set of lines, which must include every line of a
//! file in `tests/compatibility/`. The README there explains the files.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use pipewright::daemon::admin::report::Stalled;
use regex::Regex;
use serde_json::Value;

use super::tap::Tap;
use super::tools::*;
use crate::support::*;

/// JSON fields whose values come from a fixed set, which scripts compare against.
const ENUM_FIELDS: [&str; 5] = ["state", "stalled", "event", "direction", "level"];

/// One line for each thing that a user can depend on.
#[derive(Default)]
struct Observed(BTreeSet<String>);

impl Observed {
    /// Adds the path and type of `value`, and of everything inside it.
    fn add_json(&mut self, source: &str, value: &Value) {
        self.add_json_at(&format!("{source}: $"), value);
    }

    fn add_json_at(&mut self, path: &str, value: &Value) {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(number) if number.is_f64() => "float",
            Value::Number(_) => "integer",
            Value::String(_) => "string",
            Value::Array(items) => {
                items.iter().for_each(|item| self.add_json_at(&format!("{path}[]"), item));
                "array"
            }
            Value::Object(fields) => {
                for (key, field) in fields {
                    self.add_json_at(&format!("{path}.{key}"), field);
                    if field.is_string() && ENUM_FIELDS.contains(&&**key) {
                        self.0.insert(format!("{path}.{key} = {field}"));
                    }
                }
                "object"
            }
        };
        self.0.insert(format!("{path} {kind}"));
    }

    /// Adds each key, type and choice that the JSON Schema `node` allows at `path`.
    fn add_schema(&mut self, path: &str, node: &Value, root: &Value) {
        let list = |value: &Value| match value {
            Value::Array(items) => items.clone(),
            Value::Null => Vec::new(),
            one => vec![one.clone()],
        };
        if let Some(reference) = node["$ref"].as_str() {
            // Handlers are the same in every pipeline, and `route` makes their schema recursive.
            if path.ends_with("pipeline") && path != "$.listener.*.pipeline" {
                self.0.insert(format!("{path} pipeline"));
            } else {
                self.add_schema(path, root.pointer(&reference[1..]).unwrap(), root);
            }
        }
        for form in [list(&node["anyOf"]), list(&node["oneOf"])].concat() {
            self.add_schema(path, &form, root);
        }
        // A single value may stand for a list, so both share a path.
        for item in list(&node["items"]) {
            self.add_schema(path, &item, root);
        }
        let path = match node["properties"]["type"]["const"].as_str() {
            Some(handler) => &format!("{path}({handler})"),
            None => path,
        };
        for kind in list(&node["type"]) {
            self.0.insert(format!("{path} {}", kind.as_str().unwrap()));
        }
        for choice in [list(&node["const"]), list(&node["enum"])].concat() {
            self.0.insert(format!("{path} = {choice}"));
        }
        for (key, property) in node["properties"].as_object().into_iter().flatten() {
            self.add_schema(&format!("{path}.{key}"), property, root);
        }
        if node["additionalProperties"].is_object() {
            self.add_schema(&format!("{path}.*"), &node["additionalProperties"], root);
        }
    }

    /// Also saves the lines under `target/tmp/compatibility/`, from where a release is frozen.
    #[track_caller]
    fn assert_includes(self, file: &str) {
        let saved = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compatibility").join(file);
        fs::create_dir_all(saved.parent().unwrap()).unwrap();
        fs::write(&saved, self.0.iter().flat_map(|line| [line, "\n"]).collect::<String>()).unwrap();

        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility/format-1");
        let frozen = fs::read_to_string(directory.join(file)).unwrap();
        assert!(!frozen.is_empty());
        let missing: Vec<_> = frozen.lines().filter(|&line| !self.0.contains(line)).collect();
        assert!(missing.is_empty(), "{} lacks:\n{}", saved.display(), missing.join("\n"));
    }
}

/// A daemon whose upstream has one server up and one down, so that optional fields take both forms.
fn start(server: &Server, closed: &Port, more_config: &str) -> Daemon {
    let upstream = format!(
        "[upstream.pool]\nhealth = {{ fall = 1, timeout = '60s' }}\nservers = ['{}', '{}']\n",
        server.address(),
        closed.address(),
    );
    let proxy = listener("proxy", "127.0.0.1:0", &forward("pool"));
    let daemon = Daemon::start(&[ECHO, &proxy, &upstream, more_config].concat());
    daemon.wait_for_log(&["server is down"]);
    daemon
}

#[test]
fn control_commands_keep_their_json_fields() {
    let (server, closed) = (Server::start(echo), Port::reserve());
    let daemon = start(&server, &closed, "[runtime]\nworker_threads = 1\n");
    let mut observed = Observed::default();
    let mut observe = |source: &str, words: &[&str]| {
        let printed = run(&daemon, &[words, &["--json"]].concat()).json();
        observed.add_json(source, &printed);
        printed
    };
    observe("status", &["status"]);
    observe("health", &["health"]);

    let proxied = daemon.connect("proxy");
    proxied.round_trip("hello");
    wait_until("`connections` to show the stall", || {
        write_until_stalled(&daemon, &proxied, Stalled::Both);
        observe("connections", &["connections"])[0]["stalled"] == "both"
    });
    observe("kill", &["kill", "1"]);
    let echoed = daemon.connect("echo");
    echoed.round_trip("hello\n");
    observe("connections", &["connections"]);
    observe("failure", &["kill", "0"]);

    // A changed thread count needs a restart, so the reload has a note.
    daemon.write_config(&format!("{ECHO}[runtime]\nworker_threads = 2\n"));
    observe("reload", &["reload"]);
    observed.assert_includes("commands.txt");
}

#[test]
fn tap_keeps_its_json_fields() {
    let daemon = Daemon::start(ECHO);
    let (mut tap, client) = (Tap::start(&daemon, &["echo", "--json"]), daemon.connect("echo"));
    let mut observed = Observed::default();
    client.round_trip(b"text\n\xff\n");
    (0..4).for_each(|_| observed.add_json("tap", &tap.event()));

    // More than the tap's queue and sockets hold, so that it misses frames.
    bulk_round_trip(&client, format!("{:99}\n", "").repeat(50_000).as_bytes());
    let missed = std::iter::repeat_with(|| tap.event()).find(|event| event["event"] != "frame");
    observed.add_json("tap", &missed.unwrap());
    observed.assert_includes("tap.txt");
}

#[test]
fn json_logs_keep_their_fields() {
    let (server, closed) = (Server::start(echo), Port::reserve());
    let pipeline = format!(
        "{{ type = 'line', max_frame = 9, on_oversize = 'skip' }}, 'logging', {}",
        forward("pool")
    );
    let logged = listener("logged", "127.0.0.1:0", &pipeline)
        + "accept_pipeline = 'logging'\naccess_log = true\n[log]\nformat = 'json'\n";
    let mut daemon = start(&server, &closed, &logged);
    let client = daemon.connect("logged");
    client.put("far too long\n");
    client.round_trip("hello\n");
    client.finish();
    client.rest();
    daemon.wait_for_closed("logged", "client_closed", 1);
    daemon.control().reload().unwrap();
    daemon.reload("[listener.").unwrap_err();
    daemon.stop();

    let mut observed = Observed::default();
    for line in daemon.log().lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        // Other targets are module paths, which change when code moves.
        let target = record["target"].as_str().unwrap().split("::").next().unwrap();
        // A path or an error's text may follow the fixed words.
        let message = record["message"].as_str().unwrap().split(['/', ':']).next().unwrap();
        observed.add_json(&format!("{target} {:?}", message.trim_end()), &record);
    }
    observed.assert_includes("logs.txt");
}

#[test]
fn metrics_keep_their_names_types_and_labels() {
    let (server, closed) = (Server::start(echo), Port::reserve());
    let daemon = start(&server, &closed, METRICS);
    let (_, text) = http_get(&metrics_address(&daemon), "/metrics");
    let types: HashMap<_, _> =
        text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect();
    let label = Regex::new(r#"(\w+)="[^"]*""#).unwrap();

    let mut observed = Observed::default();
    for sample in text.lines().filter(|line| !line.starts_with('#')) {
        let name = sample.split(['{', ' ']).next().unwrap();
        let labels = label.captures_iter(sample).map(|found| match found.extract() {
            (with_value, ["reason" | "result"]) => with_value,
            (_, [key]) => key,
        });
        let kind = types.get(name).unwrap_or(&"untyped");
        observed.0.insert(format!("{name} {kind}"));
        for label in labels {
            observed.0.insert(format!("{name} label {label}"));
        }
    }
    observed.assert_includes("metrics.txt");
}

#[test]
fn http_routes_keep_their_status_and_content_type() {
    let daemon = Daemon::start(&format!("{ECHO}{METRICS}"));
    let mut observed = Observed::default();
    for request in ["GET /metrics", "HEAD /metrics", "GET /healthz", "HEAD /healthz"] {
        let client = connect(&metrics_address(&daemon));
        client.put(format!("{request} HTTP/1.1\r\nHost: localhost\r\n\r\n"));
        let response = String::from_utf8(client.rest()).unwrap();
        let content_type = response.lines().find_map(|line| line.strip_prefix("Content-Type: "));
        observed.0.insert(format!("{request} {} {}", &response[9..12], content_type.unwrap()));
    }
    observed.assert_includes("http.txt");
}

#[test]
fn the_schema_keeps_every_config_key_and_choice() {
    let schema = CommandOutput::of(program().arg("schema")).json();
    let mut observed = Observed::default();
    observed.add_schema("$", &schema, &schema);
    observed.assert_includes("schema.txt");
}
