//! The process: how it starts and stops, and its threads, descriptors, sockets and log.

mod blocked_log;
mod capacity;
mod log_filter;
mod shutdown;
mod signals;
mod socket_options;
mod start;

const ECHO: &str = "[listener.front]\nbind = '127.0.0.1:0'\npipeline = ['echo']\n";

fn forward_to(server: &crate::support::Server) -> String {
    ECHO.replace("'echo'", &format!("{{ type = 'forward', to = '{}' }}", server.address()))
}
