//! The examples for DNS, Modbus and HL7, with real programs on both sides.

use std::fs;
use std::net::UdpSocket;

use nix::sys::signal::{Signal, kill};

use crate::proxying::helpers::{Program, launch_example, run};
use crate::support::*;

/// Debian's, which has Debian's modules.
const PYTHON: &str = "/usr/bin/python3";

fn port_free_for_udp_too() -> Port {
    wait_for("a port", || {
        Some(Port::reserve()).filter(|port| UdpSocket::bind(port.address()).is_ok())
    })
}

fn dnsmasq(port: &Port) -> Program {
    let words = format!(
        "--keep-in-foreground --pid-file= --conf-file=/dev/null --no-resolv --no-hosts --bind-interfaces \
         --listen-address=127.0.0.1 --port={} --address=/test/192.0.2.5 --txt-record=big.example{}",
        port.number(),
        format!(",{}", "x".repeat(200)).repeat(4)
    );
    Program::serving("dnsmasq", &Vec::from_iter(words.split(' ')), &port.address())
}

#[test]
#[ignore = "needs dnsmasq, dig and dnsperf"]
fn dig_and_dnsperf_reach_dnsmasq_and_do_not_notice_a_dead_server() {
    let [front, first, second] = [(); 3].map(|()| port_free_for_udp_too());
    let (dying, _live) = (dnsmasq(&first), dnsmasq(&second));
    let variables = [
        ("DNS_BIND", &*front.address()),
        ("DNS_FIRST", &first.address()),
        ("DNS_SECOND", &second.address()),
    ];
    let daemon = launch_example(include_str!("../../config/examples/dns.toml"), &variables);
    let port = front.number().to_string();
    let dig = |words: &str| {
        let own = ["-r", "@127.0.0.1", "-p", &port, "+tries=1", "+timeout=30"];
        run("dig", &Vec::from_iter(own.into_iter().chain(words.split(' '))))
    };
    let queries = daemon.dir().join("queries");
    fs::write(
        &queries,
        String::from_iter((0..2000).map(|number| format!("host{number}.test A\n"))),
    )
    .unwrap();
    let dnsperf = |mode| {
        let words = [
            "-s",
            "127.0.0.1",
            "-p",
            &port,
            "-m",
            mode,
            "-d",
            queries.to_str().unwrap(),
            "-n",
            "1",
            "-t",
            "30",
        ];
        let output = run("dnsperf", &words);
        assert!(output.contains("NOERROR 2000 (100.00%)"), "{output}");
    };
    assert_eq!([dig("+short a.test"), dig("+short +tcp a.test")], ["192.0.2.5\n"; 2]);
    assert!(dig("+noedns +ignore big.example TXT").contains(" tc "));
    assert_eq!(dig("+noedns +short big.example TXT").matches('x').count(), 800);
    assert!(dig("+comments test AXFR").contains("REFUSED"));
    ["udp", "tcp"].into_iter().for_each(dnsperf);
    assert!(
        daemon
            .upstream("resolvers")
            .servers
            .iter()
            .all(|it| it.requests.as_ref().unwrap().replies > 100)
    );
    kill(dying.pid(), Signal::SIGSTOP).unwrap();
    dnsperf("udp");
    drop(dying);
    dnsperf("udp");
}

#[test]
#[ignore = "needs pymodbus"]
fn pymodbus_pollers_share_one_connection_to_a_pymodbus_device() {
    let port = Port::reserve();
    let device = format!(
        "from pymodbus.datastore import *\nfrom pymodbus.server import StartTcpServer\n\
         unit = ModbusSlaveContext(hr=ModbusSequentialDataBlock(0, [0] * 99))\n\
         StartTcpServer(context=ModbusServerContext(unit), address=('127.0.0.1', {}), allow_reuse_address=True)",
        port.number()
    );
    let device = Program::serving(PYTHON, &["-c", &device], &port.address());
    let config = include_str!("../../config/examples/modbus.toml").to_owned()
        + "[runtime]\nworker_threads = 4";
    let config = config.replace("timeout = \"1s\"", "timeout = \"20s\"");
    let daemon = launch_example(
        &config,
        &[("MODBUS_BIND", "127.0.0.1:0"), ("MODBUS_DEVICE", &port.address())],
    );
    let connect = format!(
        "from pymodbus.client import ModbusTcpClient\nconnect = lambda: ModbusTcpClient('127.0.0.1', {}, timeout=60)\n",
        daemon.socket_address("modbus").port()
    );
    let pollers = "
from concurrent.futures import ThreadPoolExecutor
def poll(register):
    client = connect()
    for value in range(register * 100, register * 100 + 20):
        assert not client.write_register(register, value, slave=1).isError()
        assert client.read_holding_registers(register, 1, slave=1).registers == [value]
list(ThreadPoolExecutor(8).map(poll, range(8)))";
    run(PYTHON, &["-c", &(connect.clone() + pollers)]);
    let server = || daemon.upstream("plc").servers.remove(0);
    assert_eq!((server().connections_total, server().requests.unwrap().replies), (1, 320));
    drop(device);
    wait_until("the connection to end", || server().connections_open == 0);
    run(
        PYTHON,
        &[
            "-c",
            &(connect
                + "assert connect().read_holding_registers(0, 1, slave=1).exception_code == 0x0a"),
        ],
    );
}

#[test]
#[ignore = "needs python-hl7"]
fn python_hl7_gets_each_acknowledgement_from_one_of_two_engines() {
    let ports = [(); 2].map(|()| Port::reserve());
    let _engines = ports.each_ref().map(|port| {
        let engine = "
import asyncio, contextlib, sys
from hl7.mllp import start_hl7_server
async def serve(reader, writer):
    with contextlib.suppress(asyncio.IncompleteReadError):
        while True:
            writer.writemessage((await reader.readmessage()).create_ack())
async def main():
    await (await start_hl7_server(serve, '127.0.0.1', int(sys.argv[1]))).serve_forever()
asyncio.run(main())";
        Program::serving(PYTHON, &["-c", engine, &port.number().to_string()], &port.address())
    });
    let variables = [
        ("HL7_BIND", "127.0.0.1:0"),
        ("HL7_FIRST", &ports[0].address()),
        ("HL7_SECOND", &ports[1].address()),
    ];
    let daemon = launch_example(include_str!("../../config/examples/hl7-engines.toml"), &variables);
    let sender = r"
import sys
from hl7.client import MLLPClient
with MLLPClient('127.0.0.1', int(sys.argv[1])) as client:
    for n in range(20):
        ack = client.send_message(f'MSH|^~\\&|a|b|c|d|20260102||ADT^A01|id{n}|P|2.5\rPID|1||{n}\r')
        assert f'MSA|AA|id{n}\r'.encode() in ack, ack";
    run(PYTHON, &["-c", sender, &daemon.socket_address("hl7").port().to_string()]);
    assert!(
        daemon
            .upstream("engines")
            .servers
            .iter()
            .all(|it| it.requests.as_ref().unwrap().replies == 10)
    );
}
