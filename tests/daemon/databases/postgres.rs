//! PostgreSQL with streaming replication, behind `config/examples/database.toml`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::{SIGQUIT, kill};
use pipewright::daemon::admin::report::ServerState;
use tempfile::TempDir;

use super::*;

const EXAMPLE: &str = include_str!("../../../config/examples/database.toml");
const ACCESS: &str = "host all scram 127.0.0.1/32 scram-sha-256\nhost all hashed 127.0.0.1/32 md5\n\
    host all plain 127.0.0.1/32 password\nhost all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust\n";

struct Postgres {
    program: Program,
    port: Port,
    _dir: TempDir,
}

fn program(name: &str) -> String {
    let versions = fs::read_dir("/usr/lib/postgresql")
        .unwrap()
        .map(|it| it.unwrap().path().join("bin").join(name));
    versions.filter(|path| path.exists()).max().unwrap().to_str().unwrap().into()
}

/// PostgreSQL refuses to run as root.
fn start_unprivileged(name: &str, arguments: &[&str]) -> Program {
    let as_nobody = ["--reuid=nobody", "--regid=nogroup", "--clear-groups"];
    let user = if nix::unistd::geteuid().is_root() { &as_nobody[..] } else { &[] };
    Program::start("setpriv", &[user, &[&program(name)], arguments].concat())
}

/// Whether it worked, and what it printed.
fn psql(address: &str, sql: &str) -> (bool, String) {
    let target =
        format!("postgresql://postgres@{address}/postgres?sslmode=disable&connect_timeout=60");
    let output =
        Command::new(program("psql")).env_clear().args(["-XAtc", sql, &target]).output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

impl Postgres {
    /// `tool` makes its data directory.
    fn start(tool: &str, arguments: &[&str]) -> Self {
        let (port, dir) = (Port::reserve(), TempDir::new().unwrap());
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o777)).unwrap();
        let data = format!("{}/data", dir.path().display());
        start_unprivileged(
            tool,
            &[arguments, &["-U", "postgres", "--no-sync", "-D", &data]].concat(),
        )
        .finish();
        fs::write(format!("{data}/pg_hba.conf"), ACCESS).unwrap();
        let number = port.number().to_string();
        let options = [
            "-D",
            &data,
            "-h",
            "127.0.0.1",
            "-p",
            &number,
            "-k",
            "",
            "-F",
            "-c",
            "log_min_messages=debug1",
        ];
        let mut program = start_unprivileged("postgres", &options);
        program.wait_until(|_| psql(&port.address(), "SELECT 1").0);
        Self { program, port, _dir: dir }
    }

    fn primary() -> Self {
        let primary = Self::start("initdb", &["--no-locale", "-E", "UTF8"]);
        primary.run("CREATE ROLE pipewright LOGIN; CREATE TABLE writes (at timestamptz)");
        primary
    }

    #[track_caller]
    fn run(&self, sql: &str) -> String {
        let (has_worked, output) = psql(&self.port.address(), sql);
        assert!(has_worked, "{output}");
        output
    }
}

/// It ends its own children only if it is asked.
impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = kill(self.program.pid(), SIGQUIT);
        wait_until("PostgreSQL to end", || self.program.has_exited());
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_writer_never_reaches_the_replica() {
    let (primary, front) = (Postgres::primary(), Port::reserve());
    let source = ["-h", "127.0.0.1", "-p", &primary.port.number().to_string(), "-R", "-c", "fast"]
        .map(String::from);
    let replica = Postgres::start("pg_basebackup", &source.each_ref().map(String::as_str));
    let [bind, one, two] = [&front, &replica.port, &primary.port].map(Port::address);
    let config = EXAMPLE
        .replace("interval = \"1s\"", "interval = \"50ms\"\ntimeout = \"1m\"")
        .replace("\"3s\"", "\"1m\"");
    let write = || {
        let (has_worked, output) = psql(&bind, "INSERT INTO writes VALUES (now())");
        assert!(!output.contains("read-only"), "{output}");
        has_worked
    };
    meanwhile(write, |more_writes| {
        let daemon = launch_example(
            &config,
            &[("DB_BIND", &bind), ("DB_PRIMARY", &one), ("DB_STANDBY", &two)],
        );
        let server = |index: usize| daemon.upstream("db").servers.remove(index);
        more_writes();
        assert_eq!(
            [0, 1].map(|it| server(it).last_check.unwrap()),
            ["role is replica", "role is primary"]
        );
        daemon.reload(&config.replace("50ms", "40ms")).unwrap();
        more_writes();
        wait_until("the writes to be replicated", || {
            replica.run("SELECT count(*) >= 10 FROM writes") == "t\n"
        });
        drop(primary);
        wait_until("the primary to be down", || server(1).state == ServerState::Down);
        assert!((0..3).all(|_| !write()));
        assert_eq!(server(0).connections_total, 0);
        replica.run("SELECT pg_promote()");
        more_writes();
    });
}

#[test]
#[cfg(feature = "tls")]
#[ignore = "needs PostgreSQL"]
fn a_check_negotiates_tls_and_clients_keep_their_own() {
    let (postgres, pki) = (Postgres::primary(), Pki::new());
    let start = |tls: &str| {
        let health = format!(
            "health = {{ protocol = 'postgres', interval = '20ms', timeout = '1m', user = 'scram', password = 'x', {tls} }}"
        );
        Daemon::start(
            &pki.fill(&pool(&format!("servers = '{}'\n{health}", postgres.port.address()))),
        )
    };
    let wait_for_check = |daemon: &Daemon, words: &str| {
        wait_until(words, || {
            server_status(daemon, 0).last_check.is_some_and(|it| it.contains(words))
        })
    };
    let daemon = start("tls.ca = '@/ca.pem'");
    wait_for_check(&daemon, "does not offer TLS");
    // The server writes the file itself, and so owns it.
    let file = format!("{}/data/server.key", postgres._dir.path().display());
    let lines =
        Vec::from_iter(pki.read("good.pem").lines().map(|line| format!("('{line}')"))).join(", ");
    postgres
        .run(&format!("CREATE ROLE scram LOGIN PASSWORD 'x'; COPY (VALUES {lines}) TO '{file}'"));
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    for setting in ["ssl_cert_file = 'server.key'", "ssl = on"] {
        postgres.run(&format!("ALTER SYSTEM SET {setting}"));
    }
    postgres.run("SELECT pg_reload_conf()");
    wait_for_check(&daemon, "logged in");
    wait_for_state(&daemon, 0, ServerState::Up);
    let target = format!(
        "postgresql://postgres@{}/postgres?sslmode=verify-full&sslrootcert={}",
        daemon.address("in"),
        pki.path("ca.pem")
    );
    assert_eq!(
        run(
            &program("psql"),
            &["-XAtc", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()", &target]
        ),
        "t\n"
    );
    wait_for_check(
        &start("tls = { ca = '@/ca.pem', server_name = 'other.test' }"),
        "is not for the name other.test",
    );
}

#[test]
#[ignore = "needs PostgreSQL"]
fn every_login_by_password_works_and_ends_cleanly() {
    let postgres = Postgres::primary();
    postgres.run(
        "CREATE ROLE scram LOGIN PASSWORD 'hünter2'; CREATE ROLE plain LOGIN PASSWORD 'hünter2'; \
         SET password_encryption = 'md5'; CREATE ROLE hashed LOGIN PASSWORD 'hünter2'",
    );
    for (keys, expected) in [
        ("user = 'scram', password = 'hünter2', database = 'template1'", "logged in"),
        ("user = 'hashed', password = 'hünter2'", "logged in"),
        ("user = 'plain', password = 'hünter2', role = 'replica'", "role is primary"),
        ("user = 'scram', password = 'wrong'", "password authentication failed for user \"scram\""),
        ("database = 'none'", "database \"none\" does not exist"),
    ] {
        let health = format!(
            "health = {{ protocol = 'postgres', interval = '1h', timeout = '1m', {keys} }}"
        );
        let daemon =
            Daemon::start(&pool(&format!("servers = '{}'\n{health}", postgres.port.address())));
        assert_eq!(wait_for("a check", || server_status(&daemon, 0).last_check), expected);
    }
    let unclean = "SELECT sum(sessions_abandoned) FROM pg_stat_database";
    assert_eq!(postgres.run(unclean), "0\n");
    assert!(!postgres.program.output().contains("unexpected EOF"));
}
