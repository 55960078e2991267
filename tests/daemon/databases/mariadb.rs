//! MariaDB, which blocks a host that leaves its handshakes unfinished. It spares loopback.

use std::fs;

use super::*;

const ADDRESS: &str = "192.0.2.1:3306";
const ACCOUNTS: &str = "CREATE USER probe; CREATE USER guarded IDENTIFIED BY 'hunter2'; CREATE USER private IDENTIFIED BY 'hunter2' REQUIRE SSL;";

#[test]
#[ignore = "needs MariaDB, user namespaces and iproute2"]
fn a_hundred_checks_do_not_get_the_host_blocked_as_bare_connects_do() {
    in_namespace(|| {
        run("ip", &["address", "add", "192.0.2.1/32", "dev", "lo"]);
        let (_hosts, dir) = (Hosts::new("192.0.2.1 proxy.test\n"), tempfile::tempdir().unwrap());
        let at =
            |option: &str, name: &str| format!("--{option}={}", dir.path().join(name).display());
        let (data, socket) = (at("datadir", "data"), at("socket", "socket"));
        let common = ["--no-defaults", &data, "--innodb-log-file-size=8M"];
        run(
            "mariadb-install-db",
            &[
                &common[..],
                &["--skip-test-db", "--force", "--auth-root-authentication-method=normal"],
            ]
            .concat(),
        );
        fs::write(dir.path().join("init.sql"), ACCOUNTS.replace("; ", ";\n")).unwrap();
        let pki = Pki::new();
        pki.issue("good", &["192.0.2.1"]);
        let tls = ["cert", "key"].map(|option| pki.fill(&format!("--ssl-{option}=@/good.pem")));
        let options = [
            &tls[0],
            &tls[1],
            "--user=root",
            "--bind-address=192.0.2.1",
            "--max-connect-errors=5",
            &socket,
            &at("init-file", "init.sql"),
        ];
        let mut server = Program::start("mariadbd", &[&common[..], &options].concat());
        server.wait_until(|server| server.output().contains("ready for connections"));
        let connections = || {
            let output = run(
                "mariadb",
                &["--no-defaults", &socket, "-uroot", "-Nse", "SHOW STATUS LIKE 'Connections'"],
            );
            output.split_whitespace().last().unwrap().parse::<u64>().unwrap()
        };
        let start = |keys: &str| {
            Daemon::start(&pki.fill(&pool(&format!(
                "servers = '{ADDRESS}'\nhealth = {{ interval = '2ms', timeout = '1m', {keys} }}"
            ))))
        };

        for (login, expected) in [
            ("user = 'probe'", "logged in"),
            ("user = 'guarded', password = 'hunter2'", "logged in"),
            ("user = 'guarded', password = 'wrong'", "Access denied"),
            ("user = 'unknown'", "Access denied"),
            ("user = 'private', password = 'hunter2'", "Access denied"),
            #[cfg(feature = "tls")]
            ("user = 'private', password = 'hunter2', tls.ca = '@/ca.pem'", "logged in"),
            #[cfg(feature = "tls")]
            (
                "user = 'probe', tls.ca = '@/misnamed.pem'",
                "TLS handshake failed: its certificate is not from",
            ),
        ] {
            let mut wanted = connections() + 100;
            let daemon = start(&format!("protocol = 'mysql', {login}"));
            wait_until("100 checks", || {
                // Asking is a connection too.
                wanted += 1;
                connections() >= wanted
            });
            let last_check = server_status(&daemon, 0).last_check.unwrap();
            assert!(last_check.starts_with(expected), "{last_check}");
        }
        let _bare = start("");
        wait_until("the block", || {
            String::from_utf8_lossy(&connect(ADDRESS).get(60)).contains("is blocked")
        });
    });
}
