//! `check`: validates the config, and draws where each listener's traffic goes.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufWriter, Write};

use super::failure::Failure;
use crate::config::{ListenerPlan, Source, UpstreamPlan};
use crate::handlers::{Entries, Entry, Target};
use crate::upstream::{
    AllDown, Balance, Failback, OnDown, OnRemove, QueuePolicy, Ring, ServerOptions, Unavailable,
};

pub fn run(source: &Source) -> Result<(), Failure> {
    let plan = source.load()?;
    for warning in &plan.warnings {
        let _ = writeln!(io::stderr(), "warning: {warning}");
    }
    let upstreams = plan.upstreams.iter().map(|upstream| (&upstream.name, upstream)).collect();
    let mut out = BufWriter::new(io::stdout().lock());
    for listener in &plan.listeners {
        listener_tree(listener, &upstreams).draw("", &mut out)?;
        writeln!(out)?;
    }
    writeln!(out, "{source} is valid")?;
    Ok(out.flush()?)
}

type Upstreams<'a> = HashMap<&'a String, &'a UpstreamPlan>;

struct Tree {
    label: String,
    children: Vec<Tree>,
}

impl Tree {
    fn leaf(label: String) -> Self {
        Self { label, children: Vec::new() }
    }

    fn draw(&self, indent: &str, out: &mut impl Write) -> io::Result<()> {
        // A pattern or a path from the config may hold any character.
        let label: String =
            self.label.chars().map(|c| if c.is_control() { '?' } else { c }).collect();
        writeln!(out, "{label}")?;
        for (index, child) in self.children.iter().enumerate() {
            let is_last = index + 1 == self.children.len();
            let (branch, below) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            write!(out, "{indent}{branch}")?;
            child.draw(&format!("{indent}{below}"), out)?;
        }
        Ok(())
    }
}

fn listener_tree(listener: &ListenerPlan, upstreams: &Upstreams) -> Tree {
    let on_accept = listener.accept_pipeline.iter();
    let on_accept = on_accept.map(|entry| Tree::leaf(format!("on accept: {}", label(entry))));
    Tree {
        label: format!("listener {} on {}", listener.name, listener.bind),
        children: on_accept.chain(handler_trees(&listener.pipeline, upstreams)).collect(),
    }
}

fn handler_trees(entries: &Entries, upstreams: &Upstreams) -> Vec<Tree> {
    let tree = |entry: &Entry| {
        let children = match entry.spec.target() {
            Some((Target::Upstream(name), _)) => vec![upstream_tree(upstreams[name])],
            _ if entry.routes_frames() => frame_route_trees(entry, upstreams),
            _ => (entry.spec.branches().into_iter())
                .map(|(label, branch)| Tree { label, children: handler_trees(branch, upstreams) })
                .collect(),
        };
        Tree { label: label(entry), children }
    };
    entries.iter().map(tree).collect()
}

/// Each upstream is drawn once, after the routes, since thousands of them may name it.
fn frame_route_trees(router: &Entry, upstreams: &Upstreams) -> Vec<Tree> {
    let (mut named, mut seen) = (Vec::new(), HashSet::new());
    let mut step = |entry: &Entry| match entry.spec.target() {
        Some((target, _)) => {
            if let Target::Upstream(name) = target
                && seen.insert(name.clone())
            {
                named.push(upstream_tree(upstreams[name]));
            }
            Tree::leaf(format!("to {target}"))
        }
        None => Tree::leaf(if entry.is_last { "drop".into() } else { label(entry) }),
    };
    let routes = router.spec.branches().into_iter();
    let routes = routes
        .map(|(label, steps)| Tree { label, children: steps.iter().map(&mut step).collect() });
    let mut trees: Vec<_> = routes.collect();
    trees.append(&mut named);
    trees
}

/// The handler's name, with the options that were set and are not shown elsewhere in the tree.
fn label(entry: &Entry) -> String {
    let options = entry.options.iter().filter(|o| !["to", "per", "routes"].contains(&&*o.key));
    let options: Vec<_> = options.map(|o| format!("{} = {}", o.key, o.value)).collect();
    match entry.spec.target() {
        Some((target, per)) => format!("{} each {per} to {target}", entry.name),
        None if entry.routes_frames() => format!("{} each {}", entry.name, entry.spec.routes_per()),
        None if options.is_empty() => entry.name.into(),
        None => format!("{} ({})", entry.name, options.join(", ")),
    }
}

fn upstream_tree(UpstreamPlan { name, options, pipeline, .. }: &UpstreamPlan) -> Tree {
    let notes = [
        Some(match options.balance {
            Balance::Hash => format!("hash of {}", options.key),
            balance => balance.to_string(),
        }),
        (options.ring != Ring::Rendezvous).then(|| format!("ring {}", options.ring)),
        options.hash_tag.map(|tag| format!("hash tag {tag}")),
        (options.replicas > 1).then(|| format!("{} replicas", options.replicas)),
        options.health.as_ref().map(|health| {
            let protocol = health.protocol.map(|it| format!(" by {it}")).unwrap_or_default();
            let role = health.role.map(|it| format!(" for the role {it}")).unwrap_or_default();
            format!("checked every {}{protocol}{role}", health.interval)
        }),
        (options.unavailable == Unavailable::Queue).then(|| "queues for a down server".into()),
        (options.when_full != QueuePolicy::Pause)
            .then(|| format!("{} when full", options.when_full)),
        options.spool.as_ref().and_then(|spool| {
            Some(format!("spools up to {} in {}", spool.size, spool.dir.as_ref()?.display()))
        }),
        (options.on_down == OnDown::Close).then(|| "closes a down server's connections".into()),
        (options.on_remove == OnRemove::Close)
            .then(|| "closes a removed server's connections".into()),
        (options.all_down() == AllDown::Refuse)
            .then(|| "refuses clients while all are down".into()),
        (options.failback == Failback::Manual).then(|| "manual failback".into()),
        (options.failback == Failback::Never).then(|| "failback only on command".into()),
        options.requests.connections.map(|most| format!("connections = {most}")),
        options.requests.password.as_ref().map(|_| "logs in".into()),
        options.send_proxy.map(|version| format!("PROXY {version}")),
        options.via.as_ref().map(|proxy| format!("via http://{proxy}")),
        options
            .tls
            .options
            .as_ref()
            .map(|tls| if tls.insecure { "unverified TLS" } else { "TLS" }.into()),
        options.max_datagram.map(|size| format!("datagrams up to {size}")),
    ];
    let handlers = pipeline.iter().flat_map(|entries| entries.iter()).map(label);
    let servers = options.servers.iter().map(server_label);
    Tree {
        label: annotated(format!("upstream {name}"), notes),
        children: handlers.chain(servers).map(Tree::leaf).collect(),
    }
}

fn server_label(server: &ServerOptions) -> String {
    let notes = [
        server.name.as_ref().map(|name| format!("named {name}")),
        server.instance.as_ref().map(|instance| format!("instance {instance}")),
        (server.weight != 1).then(|| format!("weight {}", server.weight)),
        server.max_connections.map(|most| format!("at most {most} connections")),
        server.health_port.map(|port| format!("checked on port {port}")),
        server.backup.then(|| "backup".into()),
        server.expand.then(|| "each of its addresses".into()),
    ];
    annotated(format!("server {}", server.address), notes)
}

fn annotated(subject: String, notes: impl IntoIterator<Item = Option<String>>) -> String {
    let notes: Vec<_> = notes.into_iter().flatten().collect();
    if notes.is_empty() { subject } else { format!("{subject} ({})", notes.join(", ")) }
}
